"""The address of a Unix socket, which has room for only about 100 bytes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_MAX_ADDRESS = 100


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Bind or connect inside the block. A deep folder is reached through a private link."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield str(path)
        return
    with TemporaryDirectory(dir="/tmp") as private:  # TMPDIR may be as deep.
        os.symlink(path.parent, f"{private}/folder")
        yield f"{private}/folder/{path.name}"
