"""One command: its latency, its bulk output, and the memory that it takes on each side."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks import peer
from benchmarks.measuring import Row, at_most, faster, interleaved, ms, p99, timed
from benchmarks.memory import growth_during
from geode_sandbox import Session

PRINTED = 50_000_000
PRINT = ["head", "-c", str(PRINTED), "/dev/zero"]


async def measure(scratch: Path) -> AsyncIterator[Row]:
    async with Session.open() as session:
        with peer.plain_container() as plain:
            ours, theirs = await interleaved(
                lambda: peer.our_echo(session),
                lambda: peer.their_echo(plain),
                rounds=20,
                each=(100, 5),
                expected="hello\n",
            )
            yield faster("echo", median(ours), median(theirs), peer.NAME, 30)
            yield faster("echo, 99th percentile", p99(ours), p99(theirs), peer.NAME, 2)
            yield Row("one durable commit (a call has two)", ms(await _commit_time(scratch)))
            yield at_most("memory in the container", _container_memory(session), 15 * 2**20)
            flood = session.call("bash", command="yes", timeout=3)
            yield at_most("host memory growth under `yes`", await growth_during(flood), 2**20)
            ours, theirs = await interleaved(
                lambda: printed(session),
                lambda: len(plain.exec_run(PRINT).output),  # type: ignore[arg-type]
                rounds=7,
                expected=PRINTED,
            )
            yield faster("a command that prints 50 MB", median(ours), median(theirs), peer.NAME, 2)


async def printed(session: Session) -> int:
    sizes = []

    async def count(data: bytes) -> None:
        sizes.append(len(data))

    await session.exec(*PRINT, stdout=count)
    return sum(sizes)


async def _commit_time(scratch: Path) -> float:
    with closing(sqlite3.connect(scratch / "commits.db", isolation_level=None)) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (text)"
        )
        insert = "INSERT INTO rows VALUES (zeroblob(600))"
        return median([await timed(lambda: database.execute(insert)) for _ in range(2000)])


def _container_memory(session: Session) -> int:
    """As `docker stats` counts it: the guest, its file worker and the shell together."""
    label = f"geode-sandbox.session={session.id}"
    (container,) = peer.client().containers.list(filters={"label": label})
    memory = container.stats(stream=False)["memory_stats"]  # type: ignore[index]
    counters = memory["stats"]
    return int(memory["usage"] - counters.get("total_inactive_file", counters["inactive_file"]))
