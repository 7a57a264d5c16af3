"""Hashing folders on disk, and seeing that they have not been changed."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import pygit2
from pygit2.enums import FileMode

from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.text import one_line
from geode_sandbox.crucible.contract import lies_in
from geode_sandbox.crucible.hashing import TreeFile, is_hashed, tree_digest
from geode_sandbox.sandbox.workspace.paths import find_work_tree


def paths_in(folder: Path) -> list[str]:
    """Every file and symlink, in order."""
    found, pending = [], [""]
    while pending:
        with os.scandir(folder / (lead := pending.pop())) as entries:
            for entry in entries:
                if entry.name == ".git":
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{lead}{entry.name}/")
                else:
                    found.append(lead + entry.name)
    return sorted(found)


def files_in(folder: Path, paths: Iterable[str]) -> Iterator[TreeFile]:
    for path in paths:
        mode = (file := folder / path).lstat().st_mode
        if stat.S_ISLNK(mode):
            yield TreeFile(path, int(FileMode.LINK), os.readlink(os.fsencode(file)))
        elif stat.S_ISREG(mode):
            kind = FileMode.BLOB_EXECUTABLE if mode & stat.S_IXUSR else FileMode.BLOB
            yield TreeFile(path, int(kind), file.read_bytes())
        else:
            raise UsageError(f"{file} is neither a file nor a symlink. Remove it.")


def folder_digest(folder: Path) -> str:
    return tree_digest(files_in(folder, paths_in(folder)))


def harness_digest(root: Path) -> str:
    """Of the files that git tracks, which must be unchanged. Where it tracks none, of all."""
    if not root.is_dir():
        raise UsageError(f"harness_root: {root} is not a folder. Check the path.")
    if (top := find_work_tree(root)) is None:
        return folder_digest(root)
    lead = "" if top == root else f"{root.relative_to(top).as_posix()}/"
    paths = (str(entry.path) for entry in _open(top).index if entry.mode != FileMode.COMMIT)
    tracked = sorted(path.removeprefix(lead) for path in paths if path.startswith(lead))
    if not tracked:
        return folder_digest(root)
    require_clean(top, "harness_root", lead or ".")
    return tree_digest(files_in(root, tracked))


def require_clean(top: Path, key: str, part: str = ".") -> None:
    if changed := [p for p in _open(top).status() if lies_in(p, part) and is_hashed(p)]:
        raise UsageError(
            f"{key}: {top} is dirty: {one_line(min(changed), 200)} is not committed. Commit it, "
            "ignore it or move it away."
        )


def _open(top: Path) -> pygit2.Repository:
    try:
        return pygit2.Repository(top)
    except pygit2.GitError as error:
        raise UsageError(f"The git data of {top} cannot be read: {error}.") from error
