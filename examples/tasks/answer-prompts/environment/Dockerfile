FROM geode-sandbox/base
WORKDIR /app
COPY enrol.py /usr/local/bin/enrol
RUN chmod +x /usr/local/bin/enrol
