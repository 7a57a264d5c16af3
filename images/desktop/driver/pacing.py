"""Waiting: for a time, or for the desktop to take in what it was sent. The host can end either."""

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress

_STEP_SECONDS = 0.008


class Refusal(Exception):
    """The action cannot be done. The message is for the model."""


def pause(seconds: float) -> None:
    """The host sends nothing during an action, unless it is to stop it."""
    if select.select([0], [], [], seconds)[0]:
        raise Refusal("The action was stopped.")


def settle(still: float, at_most: float, has_changed: Callable[[], bool] = bool) -> None:
    """Until no program has had work to do, and nothing has changed, for `still` seconds.

    No fixed delay would do: it is too long on an idle machine, and too short on a loaded one.
    """
    began = last_stir = time.monotonic()
    while (now := time.monotonic()) - last_stir < still and now - began < at_most:
        pause(min(_STEP_SECONDS, last_stir + still - now))
        if has_changed() or _is_busy():
            last_stir = time.monotonic()


def _is_busy() -> bool:
    ours = ("1", str(os.getpid()))
    for pid in os.listdir("/proc"):
        if pid.isdigit() and pid not in ours:
            with suppress(OSError):  # It has just ended.
                if any(_is_running(pid, thread) for thread in os.listdir(f"/proc/{pid}/task")):
                    return True
    return False


def _is_running(pid: str, thread: str) -> bool:
    with open(f"/proc/{pid}/task/{thread}/stat", "rb", buffering=0) as file:
        return file.read(64).rpartition(b") ")[2][:1] in (b"R", b"D")
