"""A write raises events under only one of a file's names. Change times give away the others.

Reading them takes a sweep of a whole region: the workspace, or all else, since no link joins the
two. So names are remembered, and a sweep that only a doubt calls for waits unless it is quick.
"""

import os
import stat

from . import scan
from .look import Inode, Look, inode_of
from .places import UNRECORDED, WORKSPACE, within

_ELSEWHERE = "/"
_QUICK_SWEEP_PATHS = 5_000
_MAX_REMEMBERED = 20_000


class HardLinks:
    def __init__(self, scope: list[str]) -> None:
        self.unswept: dict[str, int] = {}
        """For each region in doubt, since when."""
        self._tops = {WORKSPACE: {WORKSPACE}, _ELSEWHERE: set(scope) - {WORKSPACE}}
        self._names: dict[Inode, set[str]] = {}
        self._workspace_paths = 0
        self._pressing = False

    def doubt(self, path: str, since: int) -> None:
        """A link at or below this path could have been made, written through and removed."""
        self.unswept.setdefault(region := _region(path), since)
        # Git makes and removes files all the time, and never writes through a link.
        self._pressing |= region == WORKSPACE and "/.git/" not in path

    def follow(self, look: Look, thorough: bool) -> None:
        """Add the other names of changed files to the look."""
        due = set(self.unswept) if thorough else set()
        is_quick = self._workspace_paths <= _QUICK_SWEEP_PATHS
        if self._pressing and is_quick and WORKSPACE in self.unswept:
            due.add(WORKSPACE)
        self._pressing = False
        for inode, names in look.linked.items():
            if not self._add_known_names(look, inode, names):
                due.add(_region(min(names)))
        if look.lists_all_of(WORKSPACE):
            self._workspace_paths = look.workspace_paths
        for region in due:
            self._sweep(look, region, self.unswept.pop(region, look.since))
        if len(self._names) > _MAX_REMEMBERED:
            self._names.clear()
        self._names.update(look.linked)

    def _add_known_names(self, look: Look, inode: Inode, names: set[str]) -> bool:
        """Whether that is all of them."""
        for path in self._names.get(inode, set()) - names:
            status = scan.look(path)
            if status and inode_of(status) == inode and os.path.realpath(path) == path:
                look.add(path, status)
        status = scan.look(min(names))
        return status is not None and len(names) >= status.st_nlink

    def _sweep(self, look: Look, region: str, since: int) -> None:
        count, skip = look.workspace_paths, UNRECORDED | {WORKSPACE} | look.trees
        for top in self._tops[region]:
            for path, status in () if look.lists_all_of(top) else scan.walk(top, skip=skip):
                count += 1
                if status and status.st_ctime_ns >= since and stat.S_ISREG(status.st_mode):
                    look.add(path, status)
        if region == WORKSPACE:
            self._workspace_paths = count


def _region(path: str) -> str:
    return WORKSPACE if within(path, WORKSPACE) else _ELSEWHERE
