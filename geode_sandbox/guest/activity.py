"""Whether a long-lived program is at work or is waiting, which its silence does not tell."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import wire
from .processes import Processes

_tags: dict[str, int] = {}


@contextmanager
def following(request: wire.Fields, tag: int) -> Iterator[None]:
    if service := request.get("service", ""):
        _tags[service] = tag
    try:
        yield
    finally:
        _tags.pop(service, None)


def at_work(service: str, processes: Processes) -> int:
    """How many of its processes have a thread that runs, or that waits for the disk."""
    return sum(map(_works, processes.tagged(_tags[service]))) if service in _tags else 0


def _works(pid: int) -> bool:
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat", "rb", buffering=0) as file:
                if file.readall().rpartition(b") ")[2][:1] in (b"R", b"D"):
                    return True
        return False
    return True  # It has just ended, so whatever waits for it is about to go on.
