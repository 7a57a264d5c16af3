"""Which paths may have changed since the last look.

Events only say where to look. What is reported is each path's state now, and the host compares
that with its index. Where events may have been missed, the whole folder is listed instead.
"""

import os
import stat
import time
import zlib
from collections.abc import Callable, Iterable

from . import linux, loop, pack, scan
from .places import ENGINE_FILES, UNRECORDED, WORKSPACE, parent, within

_WRITES = linux.IN_MODIFY | linux.IN_CREATE | linux.IN_MOVED_TO
_NAMING = linux.IN_CREATE | linux.IN_MOVED_TO | linux.IN_DELETE | linux.IN_MOVED_FROM
_EVENTS = _WRITES | _NAMING | linux.IN_ATTRIB | linux.IN_CLOSE_WRITE | linux.IN_DONT_FOLLOW

# Unread events merge in the kernel, so reading less often costs a busy workload less.
_DRAIN_SECONDS = 0.01
# File times come from a clock that can be one scheduler tick behind.
_TICK_NS = 20_000_000
# Past this, a listing of the whole scope takes less memory than the paths do.
_MAX_PENDING = 100_000
_QUICK_SWEEP_PATHS = 5_000
_MAX_MAPPED_FILE = 100 * 2**20
# Beside a listing's flags: something was done to the file of this name, and then it lost the name.
_REMOVED = 256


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
        self._looked = time.time_ns()
        self._workspace_paths = 0
        self._sweep_due = 0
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

    def relist(self, paths: Iterable[str]) -> None:
        self._trees.update(filter(self.covers, paths))

    def relist_all(self) -> None:
        self.relist([*self._scope, *ENGINE_FILES])

    def pending(self) -> bool:
        self._drain()
        self._check_mapped_files()
        return bool(self._paths or self._trees or self._unwatched)

    def look(self, thorough: bool = False) -> bytes:
        """A listing of all that may have changed."""
        began = time.time_ns()
        if not self.pending() and not (thorough and self._sweep_due):
            self._looked = began
            return b""
        paths, trees = self._paths, self._trees | self._unwatched
        self._paths, self._trees, self._unwatched = {}, set(), set()
        look = _Look(self._epoch, self._looked - _TICK_NS, paths)
        for path in sorted(trees):
            if not _below(path, trees):
                look.tree(path, self.watch)
            if (path in self._scope or path in ENGINE_FILES) and not os.path.isdir(path):
                self.watch(path)
        for path, flags in paths.items():
            if path not in trees and not _below(path, trees):
                look.path(path, flags)
        self._follow_hard_links(look, trees, thorough)
        self._looked = began
        return b"".join(look.records)

    def _follow_hard_links(self, look: "_Look", trees: set[str], thorough: bool) -> None:
        """A write raises events under one of a file's names. Change times give away the others."""
        if any(not within(path, WORKSPACE) for path in look.linked):
            for top in set(self._scope) - trees - {WORKSPACE}:
                look.sweep(top, look.since, skip=trees)
        if WORKSPACE in trees or "/" in trees:
            self._workspace_paths, self._sweep_due = look.workspace_paths, 0
            return
        self._workspace_paths += look.workspace_paths
        if look.blind_spot:
            self._sweep_due = self._sweep_due or look.since
        quick = self._workspace_paths <= _QUICK_SWEEP_PATHS
        linked = any(within(path, WORKSPACE) for path in look.linked)
        if linked or (self._sweep_due and (quick or thorough)):
            self._workspace_paths = look.sweep(WORKSPACE, self._sweep_due or look.since, skip=trees)
            self._sweep_due = 0

    async def _keep_draining(self, events: int) -> None:
        while True:
            await loop.wait(read=[events])
            await loop.sleep(_DRAIN_SECONDS)
            self._drain()

    def _drain(self) -> None:
        if self._events is None:
            return
        for watch, mask, name in linux.inotify_events(self._events):
            if mask & linux.IN_Q_OVERFLOW or len(self._paths) > _MAX_PENDING:
                self._paths.clear()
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
        else:
            flags = pack.WRITTEN if mask & _WRITES else pack.SUSPECT
            if mask & (linux.IN_DELETE | linux.IN_MOVED_TO) and path in self._paths:
                flags |= _REMOVED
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


class _Look:
    """One listing, as it is gathered."""

    def __init__(self, epoch: int, since: int, flags: dict[str, int]) -> None:
        self.records: list[bytes] = []
        self.since = since
        self.linked: list[str] = []
        self.workspace_paths = 0
        self.blind_spot = False
        """A hard link in the workspace could have been made, written through and removed."""
        self._epoch, self._flags = epoch, flags

    def path(self, path: str, flags: int) -> os.stat_result | None:
        status = scan.look(path)
        self.blind_spot |= bool(flags & (_REMOVED | pack.TREE)) and _is_work(path)
        if status is None:
            self.records.append(pack.encode(path))
        else:
            self._add(path, status, flags)
        return status

    def tree(self, top: str, watch: Callable[[str], None]) -> None:
        status = self.path(top, pack.TREE | self._flags.get(top, 0))
        if status is None or not stat.S_ISDIR(status.st_mode):
            return
        for path, found in scan.walk(top, watch):
            if found is None:
                self.records.append(pack.encode(path, flags=pack.UNSEEN))
            else:
                self._add(path, found, self._flags.get(path, 0))

    def sweep(self, top: str, since: int, skip: set[str]) -> int:
        """Add the files that changed at or after `since`. Returns how many paths there are."""
        count = 0
        for path, status in scan.walk(top):
            count += 1
            if not status or status.st_ctime_ns < since or not stat.S_ISREG(status.st_mode):
                continue
            if path not in self._flags and not _below(path, skip):
                self.records.append(scan.record(path, status, pack.SUSPECT, self._epoch))
        return count

    def _add(self, path: str, status: os.stat_result, flags: int) -> None:
        self.workspace_paths += path.startswith(WORKSPACE)
        if status.st_ctime_ns >= self.since:
            flags |= pack.SUSPECT
            if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                self.linked.append(path)
        self.records.append(scan.record(path, status, flags & ~_REMOVED, self._epoch))


def _is_work(path: str) -> bool:
    return within(path, WORKSPACE) and "/.git/" not in path


def _below(path: str, folders: set[str]) -> bool:
    while folders and path != "/":
        path = parent(path)
        if path in folders:
            return True
    return False
