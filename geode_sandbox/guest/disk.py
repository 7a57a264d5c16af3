"""The limit on disk use, for engines that have no quota.

Free space is cheap to read but is shared with others, so a fall in it only says when to count.
"""

import math
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager

from . import loop, scan, wire
from .link import Stream
from .places import WORKSPACE
from .processes import Processes

_TICK_SECONDS = 0.05
_SECOND_STRIKE_SECONDS = 1
_KILLED, _FILE_TOO_BIG = 128 + 9, 128 + 25
# Once over the limit, a call may still need a little room in order to clean up.
_SLACK = 16 * 2**20
# The workload is stopped short of filling the engine's disk, whatever its own limit.
_RESERVE = 256 * 2**20


class DiskWatch:
    def __init__(self, limit: int, scope: list[str], epoch: int, processes: Processes) -> None:
        self._limit, self._scope, self._epoch, self._processes = limit, scope, epoch, processes
        self._calls: list[Stream] = []
        self._used = 0
        self._called = self._unreported = False
        self._struck_at = -math.inf
        loop.start(self._watch(_free()))

    @contextmanager
    def watching(self, call: Stream) -> Iterator[None]:
        self._called = True
        self._calls.append(call)
        try:
            yield
        finally:
            self._calls.remove(call)

    def verdict(self, fields: wire.Fields) -> wire.Fields:
        """What to add to a command's outcome."""
        struck, self._unreported = self._unreported, False
        if struck and fields.get("status") == "cancelled":
            return {"out_of_disk": True, "status": "failed", "exit_code": _KILLED}
        return {"out_of_disk": True} if struck or fields.get("exit_code") == _FILE_TOO_BIG else {}

    async def _watch(self, free: list[int]) -> None:
        fallen = 0
        while True:
            await loop.wait(lambda: self._called)
            while self._called or self._calls or self._processes.running():
                self._called = False
                await loop.wait(deadline=time.monotonic() + _TICK_SECONDS)
                before, free = free, _free()
                fallen += max(0, *(old - new for old, new in zip(before, free, strict=True)))
                room = min(self._limit - self._used - fallen, min(free) - _RESERVE)
                if room < 0 and fallen > _SLACK:
                    await self._count(min(free))
                    fallen, free = 0, _free()

    async def _count(self, free: int) -> None:
        before, self._used = self._used, self._usage()
        if self._used <= before or (self._used <= self._limit and free >= _RESERVE):
            return
        self._unreported = True
        for call in self._calls:
            call.cancelled = True
        # If ending a call did not help, the writer is something that an earlier one left running.
        if not self._calls or time.monotonic() < self._struck_at + _SECOND_STRIKE_SECONDS:
            await self._processes.end(None)
        await loop.wait(lambda: not any(call.cancelled for call in self._calls))
        self._used, self._struck_at = self._usage(), time.monotonic()

    def _usage(self) -> int:
        """The space of what has changed since the container was made, removed open files too."""
        found = [status for top in self._scope for _, status in scan.walk(top) if status]
        found += self._processes.nameless_files()
        fresh = (each for each in found if each.st_ctime_ns >= self._epoch)
        sizes = {(s.st_dev, s.st_ino): s.st_blocks for s in fresh if not stat.S_ISSOCK(s.st_mode)}
        return 512 * sum(sizes.values())


def _free() -> list[int]:
    return [each.f_bavail * each.f_frsize for each in map(os.statvfs, ("/", WORKSPACE))]
