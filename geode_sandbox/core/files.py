"""Files as the host knows them: a path's state, and a change from one state to another."""

import stat
from typing import Literal, NamedTuple

WORKSPACE = "/workspace"

# A larger file is recorded by its hash alone.
MAX_STORED_FILE = 100 * 2**20

ChangeKind = Literal["created", "modified", "deleted"]


class Entry(NamedTuple):
    """One path's state in the container."""

    mode: int
    """The whole of `st_mode`: type and permission bits."""
    size: int = 0
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    target: str = ""
    """Where a symlink points."""
    digest: str = ""
    """SHA-256, in hex, of a regular workspace file that is not ignored."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


class Change(NamedTuple):
    """What became of one path. At least one of `before` and `after` is set."""

    path: str
    """Absolute, in the container. Bytes that are not UTF-8 are kept as surrogates."""
    before: Entry | None
    after: Entry | None

    @property
    def kind(self) -> ChangeKind:
        if self.before is None:
            return "created"
        return "deleted" if self.after is None else "modified"
