"""Which paths may have changed since the last look.

Events only say where to look. What is reported is each path's state now, and the host compares
that with its index. Where events may have been missed, the whole folder is listed instead.
"""

import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from . import linux, loop, pack, scan
from .hard_links import HardLinks
from .look import Inode, Look
from .places import ENGINE_FILES, UNRECORDED, WORKSPACE, within

_WRITES = linux.IN_MODIFY | linux.IN_CREATE | linux.IN_MOVED_TO
_NAMING = linux.IN_CREATE | linux.IN_MOVED_TO | linux.IN_DELETE | linux.IN_MOVED_FROM
# A write to a file that has been removed says nothing of a new one with its name.
_OPTIONS = linux.IN_DONT_FOLLOW | linux.IN_EXCL_UNLINK
_EVENTS = _WRITES | _NAMING | linux.IN_ATTRIB | linux.IN_CLOSE_WRITE | _OPTIONS

# Unread events merge in the kernel, so reading less often costs a busy workload less.
_DRAIN_SECONDS = 0.01
# File times come from a clock that can be one scheduler tick behind.
_TICK_NS = 20_000_000
# Past this, a listing of the whole scope takes less memory than the paths do.
_MAX_PENDING = 100_000
_MAX_MAPPED_FILE = 100 * 2**20
# The engine makes this anew for each container.
_ENGINE_MARK = "/.dockerenv"


class Watcher:
    def __init__(
        self, scope: list[str], epoch: int, limit: int, mapped_files: Callable[[], set[str]]
    ) -> None:
        """`scope` holds the topmost paths that the workload can change."""
        self._scope, self._epoch, self._limit = scope, epoch, limit
        self._mapped_files = mapped_files
        self._watches: dict[int, str] = {}
        self._unwatched: set[str] = set()
        self._paths: dict[str, int] = {}
        self._trees: set[str] = set()
        self._checksums: dict[str, int] = {}
        self._homes: dict[Inode, str] = {}
        self._links = HardLinks(scope)
        self._since = time.time_ns() - _TICK_NS
        self._events: int | None = None
        try:
            self._events = linux.inotify_open()
        except OSError:
            return  # The host user has no instance left, so every look is a scan.
        loop.start(self._keep_draining(self._events))

    def watch(self, path: str) -> None:
        if self._events is None or len(self._watches) >= self._limit:
            self._unwatched.add(path)
            return
        try:
            self._watches[linux.inotify_watch(self._events, path, _EVENTS)] = path
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError:
            self._unwatched.add(path)

    def covers(self, path: str) -> bool:
        return any(within(path, top) for top in self._scope)

    def relist_own(self, paths: Iterable[str]) -> None:
        """These, and all else that the image's survey cannot speak for."""
        files = (path for path in self._scope if not os.path.isdir(path))
        self._relist([*paths, *files, WORKSPACE, *ENGINE_FILES, _ENGINE_MARK])

    def relist_all(self) -> None:
        self._relist([*self._scope, *ENGINE_FILES])

    def _relist(self, paths: Iterable[str]) -> None:
        self._trees.update(filter(self.covers, paths))

    def pending(self) -> bool:
        self._drain()
        self._check_mapped_files()
        return bool(self._paths or self._trees or self._unwatched)

    @contextmanager
    def trusting(self, is_trusted: bool) -> Iterator[None]:
        """What happens meanwhile raises no doubt about hard links."""
        if not is_trusted:
            yield
            return
        self._drain()
        doubts = dict(self._links.unswept)
        yield
        self._drain()
        self._links.unswept = doubts

    def look(self, thorough: bool = False) -> bytes:
        """A listing of all that may have changed."""
        began = time.time_ns() - _TICK_NS
        if not self.pending() and not (thorough and self._links.unswept):
            self._since = began
            return b""
        if self._trees and len(self._watches) >= self._limit:
            self._release(self._trees)
        for path in self._unwatched.difference(ENGINE_FILES):
            self._links.doubt(path, self._since)
        look = Look(self._epoch, self._since, self._paths, self._trees | self._unwatched)
        self._paths, self._trees, self._unwatched = {}, set(), set()
        for path in look.trees.intersection([*self._scope, *ENGINE_FILES]):
            if not os.path.isdir(path):
                self.watch(path)
        look.gather(self.watch, self._homes)
        # No event comes from inside one, so each later look must say again that it is unseen.
        self._unwatched |= look.unseen
        self._links.follow(look, thorough)
        self._since = began
        return b"".join(look.records)

    def _release(self, trees: set[str]) -> None:
        """These folders are about to be watched anew, and must not count against themselves."""
        leads = tuple(top.rstrip("/") + "/" for top in trees)
        kept = (each for each in self._watches.items() if not f"{each[1]}/".startswith(leads))
        self._watches = dict(kept)

    async def _keep_draining(self, events: int) -> None:
        while True:
            await loop.wait(read=[events])
            await loop.sleep(_DRAIN_SECONDS)
            self._drain()

    def _drain(self) -> None:
        if self._events is None:
            return
        for watch, mask, name in linux.inotify_events(self._events):
            if mask & linux.IN_Q_OVERFLOW or len(self._paths) + len(self._trees) > _MAX_PENDING:
                self._paths, self._trees = {}, set()
                self.relist_all()
            if mask & linux.IN_IGNORED:
                self._watches.pop(watch, None)
            elif folder := self._watches.get(watch):
                self._note(os.path.join(folder, name) if name else folder, mask)

    def _note(self, path: str, mask: int) -> None:
        if path in UNRECORDED:
            return
        if mask & linux.IN_ISDIR and mask & _NAMING:
            self._trees.add(path)
            self._links.doubt(path, self._since)
        else:
            flags = pack.WRITTEN if mask & _WRITES else pack.SUSPECT
            if mask & (linux.IN_DELETE | linux.IN_MOVED_TO) and path in self._paths:
                self._links.doubt(path, self._since)
            self._paths[path] = self._paths.get(path, 0) | flags

    def _check_mapped_files(self) -> None:
        mapped = self._mapped_files()
        for path in mapped | self._checksums.keys():
            recorded = self.covers(path) and not any(within(path, top) for top in UNRECORDED)
            opened = scan.open_exactly(path) if recorded else None
            checksum = 0
            for data in scan.content(opened[0], _MAX_MAPPED_FILE) if opened else ():
                checksum = zlib.crc32(data, checksum)
            before = self._checksums.pop(path, None)
            if opened and before != checksum:
                flags = pack.SUSPECT if before is None else pack.WRITTEN
                self._paths[path] = self._paths.get(path, 0) | flags
            if opened and path in mapped:
                self._checksums[path] = checksum
