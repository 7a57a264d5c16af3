"""One listing of paths, as it is gathered."""

import errno
import os
import stat
from collections.abc import Callable

from . import pack, scan
from .places import WORKSPACE, near, parent

Inode = tuple[int, int]


class Look:
    def __init__(self, epoch: int, since: int, flags: dict[str, int], trees: set[str]) -> None:
        """`flags` has the paths that events named, and `trees` the folders to list in full."""
        self.records: list[bytes] = []
        self.since, self.trees = since, trees
        self.linked: dict[Inode, set[str]] = {}
        """The names found so far of each changed file that has more than one."""
        self.unseen: set[str] = set()
        self.workspace_paths = 0
        self._epoch, self._flags = epoch, flags

    def gather(self, watch: Callable[[str], None], homes: dict[Inode, str]) -> None:
        """`homes` says where each folder was last seen, and is kept up to date."""
        for path in sorted(self.trees):
            if path == "/" or not self.lists_all_of(parent(path)):
                self._tree(path, watch, homes)
        for path, flags in self._flags.items():
            if not self.lists_all_of(path):
                self._path(path, flags)

    def lists_all_of(self, path: str) -> bool:
        while self.trees and path not in self.trees and path != "/":
            path = parent(path)
        return path in self.trees

    def add(self, path: str, status: os.stat_result) -> None:
        """A file outside the trees, which no event may have named."""
        if path not in self._flags:
            self._add(path, status, 0)

    def _add(self, path: str, status: os.stat_result, flags: int) -> None:
        if status.st_ctime_ns >= self.since:
            flags |= pack.SUSPECT
            if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                self.linked.setdefault(inode_of(status), set()).add(path)
        self.records.append(scan.record(path, status, flags, self._epoch))

    def _path(self, path: str, flags: int) -> os.stat_result | None:
        try:
            status = os.lstat(near(path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                self.records.append(pack.encode(path))
            else:
                self._miss(parent(path))
            return None
        self._add(path, status, flags)
        return status

    def _tree(self, top: str, watch: Callable[[str], None], homes: dict[Inode, str]) -> None:
        # Two folders that have swapped names can hold files of the same sizes and times.
        moved: set[str] = set()

        def place(folder: str, status: os.stat_result) -> None:
            if homes.get(inode := inode_of(status), folder) != folder:
                moved.add(folder)
            homes[inode] = folder

        status = self._path(top, pack.TREE | self._flags.get(top, 0))
        if status is None or not stat.S_ISDIR(status.st_mode):
            return
        place(top, status)
        for path, found in scan.walk(top, watch):
            if found is None:
                self._miss(path)
                continue
            if stat.S_ISDIR(found.st_mode):
                place(path, found)
            self.workspace_paths += path.startswith(WORKSPACE)
            replaced = pack.WRITTEN if moved and parent(path) in moved else 0
            self._add(path, found, self._flags.get(path, 0) | replaced)

    def _miss(self, folder: str) -> None:
        if folder not in self.unseen:
            self.unseen.add(folder)
            self.records.append(pack.encode(folder, flags=pack.UNSEEN))


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino
