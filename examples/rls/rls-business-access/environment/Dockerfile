# The MCP server needs Python 3.12 or newer.
FROM debian:trixie-slim

RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates postgresql-17 python3-venv \
    && rm -rf /var/lib/apt/lists/*

# We name its libraries: it needs version 1 of the SDK, and pins a pglast that some mirrors lack.
RUN python3 -m venv /opt/postgres-mcp \
    && /opt/postgres-mcp/bin/pip install --no-cache-dir --no-deps postgres-mcp==0.3.0 \
    && /opt/postgres-mcp/bin/pip install --no-cache-dir \
        attrs humanize instructor "mcp<2" "pglast<8" "psycopg[binary]" psycopg-pool

COPY fixture.sql /tmp/
RUN echo "host all all 127.0.0.1/32 trust" >/etc/postgresql/17/main/pg_hba.conf \
    && pg_conftool set log_statement all \
    && pg_conftool set ssl off \
    && pg_ctlcluster 17 main start \
    && createdb --host=127.0.0.1 --username=postgres social \
    && psql --host=127.0.0.1 --username=postgres --set=ON_ERROR_STOP=1 --file=/tmp/fixture.sql social \
    && pg_ctlcluster 17 main stop \
    && rm /tmp/fixture.sql

WORKDIR /root
ENTRYPOINT ["sh", "-c", "pg_ctlcluster 17 main start && exec \"$@\"", "start"]
