"""Writing our own files into a trial's folder, where a container's files also land."""

import os
import shutil
import stat
from pathlib import Path

from geode_sandbox.core.redaction import Redactor


def write_file(path: Path, text: str) -> None:
    """Whatever a container has put at this name is replaced, and not written through."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    unfinished = path.with_name(f".{os.urandom(8).hex()}")
    unfinished.write_text(text, "utf-8", "backslashreplace")
    unfinished.replace(path)


def make_readable(top: Path) -> None:
    """A container chooses its files' modes, and only root could read one that has none."""
    below = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
    for path in [top] if top.is_file() else below:
        if not (mode := path.lstat().st_mode) & stat.S_IRUSR:
            path.chmod(mode | stat.S_IRUSR)


def mask_files(top: Path, redactor: Redactor) -> None:
    for folder, _, names in os.walk(top):
        for path in (Path(folder, name) for name in names):
            if not path.is_symlink():
                _mask(path, redactor)


def _mask(path: Path, redactor: Redactor) -> None:
    masking, masked = redactor.stream(), path.with_name(f".{os.urandom(8).hex()}")
    with path.open("rb") as original, masked.open("wb") as copy:
        while piece := original.read(2**20):
            copy.write(masking.feed(piece))
        copy.write(masking.finish())
    shutil.copystat(path, masked)
    masked.replace(path)
