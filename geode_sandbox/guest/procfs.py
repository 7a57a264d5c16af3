"""What /proc says of one process, which may end at any moment."""

import os
from collections.abc import Iterator
from contextlib import suppress

from .scan import proc

EXITING = 0x4


def read_about(pid: int, name: str) -> bytes:
    try:
        with open(os.open(f"{pid}/{name}", os.O_RDONLY, dir_fd=proc()), "rb", 0) as file:
            return file.readall()
    except OSError:
        return b""


def stat_of(pid: int) -> list[bytes]:
    return read_about(pid, "stat").rpartition(b") ")[2].split()


def is_alive(pid: int) -> bool:
    fields = stat_of(pid)
    # A process whose first thread has ended looks dead, but has other threads.
    return bool(fields) and (not int(fields[6]) & EXITING or int(fields[17]) > 1)


def command_line(pid: int) -> str:
    line = read_about(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip()
    return line if len(line) <= 200 else line[:199] + "…"  # The host redacts up to that mark.


def removed_files(pid: int) -> Iterator[os.stat_result]:
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                # FUSE goes on counting the link that was removed.
                if os.readlink(path := f"/proc/{pid}/fd/{name}").endswith(" (deleted)"):
                    yield os.stat(path)
