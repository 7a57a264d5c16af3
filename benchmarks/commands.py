"""The command as a person runs it, on a short session and on a long one."""

import subprocess
import sys
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.measuring import Row, interleaved, ms, timed
from geode_sandbox import Session
from geode_sandbox.sandbox.docker.engine import connect
from geode_sandbox.sandbox.images.recipe import BASE
from geode_sandbox.supervisor.stored.housekeeping import remove

_COMMAND = str(Path(sys.executable).with_name("geode-sandbox"))
_SHORT, _LONG = 10, 5000


async def measure(scratch: Path) -> AsyncIterator[Row]:
    yield Row("`--help`", ms(await _median("--help")))
    ours, theirs = await interleaved(
        partial(_output, _COMMAND, "exec", "--rm", "--", "echo", "hello"),
        partial(_output, *connect().command("run", "--rm", BASE.tag, "echo", "hello")),
        rounds=7,
        expected="hello\n",
    )
    result = f"{median(ours) / median(theirs):.2f}x as long"
    yield Row("`exec --rm`", ms(median(ours)), f"{ms(median(theirs))} (docker run --rm)", result)
    short, long = await session_of(_SHORT), await session_of(_LONG)
    try:
        export = ("audit", "export", "--out", str(scratch / "chain.jsonl"))
        for command in (("log",), ("diff",), export, ("undo",)):
            few, many = await _median(*command, short), await _median(*command, long)
            name = f"`{' '.join(command[:2])}`, {_LONG:,} receipts"
            yield Row(name, ms(many), f"{ms(few)} ({_SHORT} receipts)")
    finally:
        remove([short, long])


async def session_of(calls: int) -> str:
    async with Session.open(keep=True) as session:
        for number in range(calls):
            await session.call("write_file", path=f"file{number % 100}", content=f"{number}\n")
    return session.id


async def _median(*arguments: str) -> float:
    return median([await timed(partial(_output, _COMMAND, *arguments)) for _ in range(5)])


def _output(*command: str) -> str:
    # Away from the checkout, which would otherwise be copied in as the workspace.
    return subprocess.run(command, cwd="/", check=True, capture_output=True, text=True).stdout
