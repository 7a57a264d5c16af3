"""write_file: new content in the same file, so that its links, mode and owner stay."""

import errno
import itertools
import os
from collections.abc import Iterable
from contextlib import suppress

from .. import wire
from ..places import near
from .job import Job, Refusal, open_regular

_GATHER_BYTES = 2**20


def write(job: Job) -> wire.Fields:
    if job.request["path"].rpartition("/")[2] in ("", ".", ".."):
        raise Refusal(f"{job.request['path']} names a folder. Add the file's name.")
    # A small file is touched only once all of it is here, so a host that dies leaves it whole.
    first, size = [], 0
    for data in job.body:
        first.append(data)
        if (size := size + len(data)) > _GATHER_BYTES:
            break
    if is_new := not os.path.lexists(near(job.path)):
        make_parents(job.path)
    try:
        overwrite(job.path, itertools.chain(first, job.body), job.request["size"])
    except OSError:
        if is_new:
            with suppress(OSError):  # Part of a file would pass for the whole.
                os.unlink(job.path)
        raise
    return {}


def make_parents(path: str) -> None:
    if not os.path.isdir(near(folder := os.path.dirname(path))):
        try:
            os.makedirs(folder, exist_ok=True)
        except FileExistsError as error:
            raise Refusal(f"{error.filename} is not a folder. Choose another path.") from error


def overwrite(path: str, pieces: Iterable[bytes], size: int) -> None:
    descriptor, status = open_regular(path, os.O_WRONLY | os.O_CREAT)
    with open(descriptor, "wb") as file:
        if 0 < status.st_size < size:
            _reserve(descriptor, status.st_size, size)
        try:
            file.writelines(pieces)
            file.flush()
        except OSError:
            if not status.st_size:
                os.ftruncate(descriptor, 0)
            raise
        if status.st_size > size:
            file.truncate(size)
    outdate_bytecode(path, status)


def outdate_bytecode(path: str, old: os.stat_result) -> None:
    """Python trusts its cache while a source's size and time, in whole seconds, are the same."""
    if path.endswith(".py") and old.st_size:
        new = os.stat(path)
        if new.st_size == old.st_size and 0 <= int(old.st_mtime) - int(new.st_mtime) < 60:
            with suppress(PermissionError):
                os.utime(path, (new.st_atime, int(old.st_mtime) + 1))


def _reserve(descriptor: int, old_size: int, size: int) -> None:
    """Find out that the disk is full while the old content is still whole."""
    try:
        os.posix_fallocate(descriptor, old_size, size - old_size)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            os.ftruncate(descriptor, old_size)
            raise
