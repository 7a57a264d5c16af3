"""What every contestant is asked to do. It imports nothing but the standard library.

An order comes as a line of JSON on stdin: a `Referee`'s method, and its arguments. The answer is a
line with the seconds that each try took. It has none where the contestant cannot do the job.
"""

import asyncio
import hashlib
import json
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

LABEL = "geode-sandbox.benchmark"
WORKSPACE = "/workspace"
"""A volume for everyone, as it is for us, so that the engine's storage driver favours nobody."""


class Unable(Exception):
    """The contestant has no way to do this."""


class Contestant(ABC):
    """Files hold text, since some peers carry nothing else."""

    def __init__(self) -> None:
        self.image, self.mark, scratch = sys.argv[1:4]
        self.scratch = Path(scratch)

    @property
    def docker_options(self) -> list[str]:
        return [f"--label={LABEL}={self.mark}", f"--volume={WORKSPACE}"]

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def stop(self) -> None:
        """Returns once the container has ended."""

    @abstractmethod
    async def run(self, command: str) -> str: ...

    async def print_all(self, path: str) -> list[bytes] | list[str]:
        """All that `cat` prints, in whatever form it comes."""
        return [await self.run(f"cat {path}")]

    async def write(self, path: str, text: str, data: bytes) -> None:
        """The content is given in both forms, so that nobody pays for converting it."""
        raise Unable

    async def read(self, path: str) -> str | bytes:
        raise Unable

    async def upload(self, folder: Path, path: str) -> None:
        raise Unable


class Referee:
    """Each method gives the seconds of one try. A try whose result is wrong raises."""

    def __init__(self, contestant: Contestant) -> None:
        self._it = contestant
        self._unchecked: dict[str, bytes] = {}

    async def start(self) -> float:
        seconds, _ = await _timed(self._it.start)
        return seconds + await self.echo()

    async def stop(self) -> float:
        return (await _timed(self._it.stop))[0]

    async def echo(self) -> float:
        seconds, output = await _timed(lambda: self._it.run("echo hello"))
        assert output.strip() == "hello", output
        return seconds

    async def write(self, path: str, size: int) -> float:
        data = (text := os.urandom(size // 2).hex()).encode()
        seconds, _ = await _timed(lambda: self._it.write(path, text, data))
        self._unchecked[path] = data
        return seconds

    async def check_files(self) -> None:
        """That the container holds what was last written or read."""
        while self._unchecked:
            path, data = self._unchecked.popitem()
            await self._check(f"cat {path}", data)

    async def fill(self, path: str, size: int) -> None:
        await self._it.run(f"base64 /dev/urandom | head -c {size} >{path}")

    async def read(self, path: str) -> float:
        seconds, content = await _timed(lambda: self._it.read(path))
        assert _encoded(content) == self._unchecked.setdefault(path, _encoded(content))
        return seconds

    async def print_all(self, path: str) -> float:
        seconds, pieces = await _timed(lambda: self._it.print_all(path))
        await self._check(f"cat {path}", b"".join(map(_encoded, pieces)))
        return seconds

    async def upload(self, folder: str) -> float:
        path = f"{WORKSPACE}/{os.urandom(4).hex()}"
        seconds, _ = await _timed(lambda: self._it.upload(Path(folder), path))
        files = sorted(map(str, Path(folder).glob("*/*")))
        listing = f"find {path} -type f | LC_ALL=C sort | xargs cat"
        await self._check(listing, b"".join(Path(each).read_bytes() for each in files))
        return seconds

    async def _check(self, command: str, data: bytes) -> None:
        printed = await self._it.run(f"{command} | sha256sum")
        assert data and printed.split()[0] == hashlib.sha256(data).hexdigest(), command


def compete(contestant: Contestant) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some peers log to stdout.
    referee = Referee(contestant)
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            name, seconds, *arguments = json.loads(line)
            try:
                times = runner.run(_turn(referee, name, seconds, arguments))
            except Unable:
                times = []
            print(json.dumps(times), file=answers)


async def _turn(referee: Referee, name: str, seconds: float, arguments: list[str]) -> list[float]:
    """As many tries as fit in the time, and at least one."""
    method, deadline = getattr(referee, name), time.monotonic() + seconds
    times = [await method(*arguments)]
    while time.monotonic() < deadline:
        times.append(await method(*arguments))
    await referee.check_files()
    return times


async def _timed(work: Callable[[], Awaitable[T]]) -> tuple[float, T]:
    began = time.perf_counter()
    result = await work()
    return time.perf_counter() - began, result


def _encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content
