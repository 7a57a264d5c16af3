"""write_file: new content in the same file, so that its links, mode and owner stay."""

import errno
import itertools
import os
from collections.abc import Iterable
from contextlib import suppress

from .. import wire
from .job import Job, open_regular

_GATHER_BYTES = 2**20


def write(job: Job) -> wire.Fields:
    # A small file is touched only once all of it is here, so a host that dies leaves it whole.
    first, size = [], 0
    for data in job.body:
        first.append(data)
        if (size := size + len(data)) > _GATHER_BYTES:
            break
    if not os.path.isdir(folder := os.path.dirname(job.path)):
        os.makedirs(folder)
    overwrite(job.path, itertools.chain(first, job.body), job.request["size"])
    return {}


def overwrite(path: str, pieces: Iterable[bytes], size: int) -> None:
    descriptor, status = open_regular(path, os.O_WRONLY | os.O_CREAT)
    with open(descriptor, "wb") as file:
        if 0 < status.st_size < size:
            _reserve(descriptor, status.st_size, size)
        file.writelines(pieces)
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
