"""The folder that holds a `--repo URL` clone until it has been copied in."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from geode_sandbox.store.database import folder_lock
from geode_sandbox.store.state import StateFolder

_FOLDER = "clones"


@contextmanager
def room_for_clones(state: StateFolder) -> Iterator[Path]:
    """`gc` leaves the folder alone for as long as any process is inside such a block."""
    with folder_lock(folder := state.subfolder(_FOLDER), fcntl.LOCK_SH):
        yield folder


def is_clone(state: StateFolder, repo: Path) -> bool:
    return repo.is_relative_to(state.folder / _FOLDER)


def remove_abandoned_clones(state: StateFolder) -> None:
    folder = state.subfolder(_FOLDER)
    with suppress(BlockingIOError), folder_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        for clone in folder.iterdir():
            shutil.rmtree(clone, ignore_errors=True)
