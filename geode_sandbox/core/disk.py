"""Waiting until what was written would outlast a power cut."""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":
        # There fsync stops at the drive's cache. Network and FUSE volumes refuse to do more.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_path(path: Path) -> None:
    """A file's content, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
