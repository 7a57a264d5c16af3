"""Many turns through one daemon, to see that it gives back all that it takes."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks.measuring import Row, at_most
from benchmarks.served import Served, serving
from geode_sandbox.sandbox.engine import connect
from geode_sandbox.sandbox.leftovers import housed_sessions
from geode_sandbox.store.state import open_state

TURNS = 2000

_AT_ONCE = 4
_EACH = 20
# A leak of one for each session would be 100. Connections that are kept for reuse come and go.
_SPARE_DESCRIPTORS = 4


async def measure(scratch: Path) -> AsyncIterator[Row]:
    async with serving(scratch) as served:
        await _work(served, TURNS)  # These fill SQLite's caches, and start the threads.
        before = await _held(served)
        await _work(served, TURNS)
        memory, descriptors, containers = (
            b - a for a, b in zip(before, await _held(served), strict=True)
        )
    after = f"in a second {TURNS:,} turns"
    yield at_most(f"daemon memory gained {after}", memory, 8 * 2**20)
    counts = ("descriptors", descriptors, _SPARE_DESCRIPTORS), ("containers", containers, 0)
    for name, left, most in counts:
        yield Row(f"{name} gained {after}", str(left), target=f"at most {most}", met=left <= most)


async def _work(served: Served, turns: int) -> None:
    async def lane(sessions: int) -> None:
        for _ in range(sessions):
            await _one_life(served)

    await asyncio.gather(*(lane(turns // _EACH // _AT_ONCE) for _ in range(_AT_ONCE)))


async def _one_life(served: Served) -> None:
    """A session is watched, stopped, woken and removed."""
    session = await served.new()
    async with served.http.get(f"{session}/events") as events:
        reading = asyncio.create_task(events.read())
        for number in range(_EACH):
            if number == _EACH // 2:
                await served.call("POST", f"{session}/stop")
            answer = await served.turn(session, "echo >> count; wc -l < count")
            assert answer.startswith(f"{number + 1}\n"), answer
        await served.call("GET", f"{session}/diff")
        await served.call("DELETE", session)
        assert (await reading).count(b"event: turn_ended") == _EACH


async def _held(served: Served) -> tuple[int, int, int]:
    containers = housed_sessions(connect(), open_state().owner)
    return served.resident(), served.descriptors(), len(containers)
