"""The files that a process can write through memory."""

import ctypes
import fcntl
import os
import struct
from contextlib import suppress

from .scan import proc

# Linux's `struct procmap_query`: its size, what is wanted, where from, and the end of what is
# found; then the room for the file's name, and where to put it.
_QUERY = struct.Struct("3Q8xQ40xI4xQ8x")
_PROCMAP_QUERY = 0xC0686611
_NEXT_SHARED_WRITABLE_FILE = 0x10 | 0x8 | 0x2 | 0x20

_name = ctypes.create_string_buffer(4096)


def shared_files(pid: int) -> set[bytes]:
    with (
        suppress(OSError),
        open(os.open(f"{pid}/maps", os.O_RDONLY, dir_fd=proc()), "rb", 0) as maps,
    ):
        try:
            return ask_for(maps.fileno())
        except OSError:  # Linux before 6.11, or a name that is too long.
            return listed_in(maps.readall())
    return set()


def ask_for(maps: int) -> set[bytes]:
    """A browser has thousands of mappings, and printing them all takes milliseconds."""
    found, at, room = set(), 0, (len(_name), ctypes.addressof(_name))
    with suppress(FileNotFoundError):  # There are no more.
        while True:
            query = _QUERY.pack(_QUERY.size, _NEXT_SHARED_WRITABLE_FILE, at, 0, *room)
            at = _QUERY.unpack(fcntl.ioctl(maps, _PROCMAP_QUERY, query))[3]
            found.add(_name.value)
    return found


def listed_in(text: bytes) -> set[bytes]:
    lines = text.split(b"\n") if b"s " in text else []
    rows = (line.split(None, 5) for line in lines if b"w-s " in line or b"wxs " in line)
    return {row[5] for row in rows if len(row) == 6}
