"""Changing many files in a folder so that either all change or none does."""

import os
import shutil
import stat
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from geode_sandbox.sandbox.workspace.paths import mode_at, parents, temporary_name


class Transaction:
    """Each step is a rename, which needs no free space to take back.

    A step's undo is recorded before the step, and does nothing if the step did not happen, so an
    interrupt may come between any two lines.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._undo = ExitStack()
        self._set_aside: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error:
            self._undo.close()
            return
        with ExitStack() as cleanup:
            for path in self._set_aside:
                cleanup.callback(_discard, path)

    def spare(self, folder: Path) -> Path:
        """An unused name in a folder, to build new content under."""
        path = folder / temporary_name()
        self._undo.callback(_discard, path)
        return path

    def remove(self, path: str) -> None:
        original = self._root / path
        aside = original.with_name(temporary_name())
        self._set_aside.append(aside)
        self._move(original, aside)

    def place(self, spare: Path, path: str) -> None:
        """Move new content to a path where nothing is."""
        # Checked again here: where letter case is ignored, an earlier step may have made a
        # symlink of a parent under another spelling.
        for name in parents(path):
            folder = self._root / name
            if not stat.S_ISDIR(mode_at(folder)):
                made = self.spare(folder.parent)
                made.mkdir()
                inherit_owner(made)
                self._move(made, folder)
        self._move(spare, self._root / path)

    def _move(self, source: Path, destination: Path) -> None:
        if mode_at(destination):
            raise FileExistsError(f"{str(destination)!r} is in the way")
        self._undo.callback(_move_back, source, destination)
        source.rename(destination)


def inherit_owner(path: Path) -> None:
    """Give a new entry its folder's owner, so that root leaves nothing the user cannot edit."""
    if os.geteuid() == 0:
        folder = path.parent.stat()
        set_owner(path, folder.st_uid, folder.st_gid)


def set_owner(path: Path, uid: int, gid: int) -> None:
    # Only root may give a file away, and on some mounts not even root.
    with suppress(PermissionError):
        os.lchown(path, uid, gid)


def _move_back(source: Path, destination: Path) -> None:
    if not mode_at(source):
        destination.rename(source)


def _discard(path: Path) -> None:
    if stat.S_ISDIR(mode_at(path)):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
