"""Starting, ending and resuming."""

import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from statistics import median

from benchmarks import peer
from benchmarks.measuring import Row, within
from geode_sandbox import Session
from geode_sandbox.supervisor.stored.housekeeping import remove

_STEPS = 1000


async def measure(scratch: Path) -> AsyncIterator[Row]:
    pairs = [(await _ours(Session.open()), _theirs()) for _ in range(12)][1:]
    for part, name, target in ((0, "start to first command", 1.3), (1, "teardown", 1.2)):
        ours, theirs = (median(pair[side][part] for pair in pairs) for side in (0, 1))
        yield within(name, ours, theirs, peer.NAME, target)
    yield await _resume(scratch)


async def _ours(opening: AbstractAsyncContextManager[Session]) -> tuple[float, float]:
    began = time.perf_counter()
    async with opening as session:
        assert await peer.our_echo(session) == "hello\n"
        ready = time.perf_counter()
    return ready - began, time.perf_counter() - ready


def _theirs() -> tuple[float, float]:
    began = time.perf_counter()
    with peer.plain_container() as plain:
        assert peer.their_echo(plain) == "hello\n"
        ready = time.perf_counter()
    return ready - began, time.perf_counter() - ready


async def _resume(scratch: Path) -> Row:
    """Each is timed to the end of a turn of one reply, so that the conversation is loaded too."""
    commands = ({"command": f"echo {step} > file{step % 100}"} for step in range(_STEPS))
    steps = [{"calls": [{"name": "bash", "arguments": command}]} for command in commands]
    long, short = _replay(scratch / "long.jsonl", steps), _replay(scratch / "short.jsonl", [])
    async with Session.open(model=long, keep=True) as session:
        assert (await session.run("Count")).rounds == _STEPS + 1
    try:
        pairs = [
            (await _turn(Session.resume(session.id)), await _turn(Session.open(model=short)))
            for _ in range(7)
        ]
    finally:
        remove([session.id])
    resumed, cold = (median(pair[side] for pair in pairs) for side in (0, 1))
    return within(f"resume after {_STEPS:,} steps", resumed, cold, "our cold start", 2)


async def _turn(opening: AbstractAsyncContextManager[Session]) -> float:
    began = time.perf_counter()
    async with opening as session:
        assert (await session.run("Go on")).answer == "Done."
        return time.perf_counter() - began


def _replay(path: Path, steps: Sequence[object]) -> str:
    path.write_text("".join(json.dumps(line) + "\n" for line in [*steps, *[{"text": "Done."}] * 9]))
    return f"replay/{path}"
