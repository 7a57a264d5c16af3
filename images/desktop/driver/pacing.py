"""Waiting: for a time, or for the desktop to take in what it was sent. The host can end either."""

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress

STILL_SECONDS = 0.034
"""Two frames of a program that draws 60 a second."""
_STEP_SECONDS = 0.008
_MOST_SLOWDOWN = 10


class Refusal(Exception):
    """The action cannot be done. The message is for the model."""


def pause(seconds: float) -> None:
    """The host sends nothing during an action, unless it is to stop it."""
    if select.select([0], [], [], seconds)[0]:
        raise Refusal("The action was stopped.")


def settle(still: float, at_most: float, has_changed: Callable[[], bool] = bool) -> None:
    """Until no program has had work to do, and nothing has changed, for `still` seconds.

    No fixed delay would do: it is too long on an idle machine, and too short on a loaded one. For
    the same reason, time in which the programs wait for a processor is not counted in `at_most`.
    """
    began = now = time.monotonic()
    work = work_before = _work_done()
    idle = rested = 0.0
    while rested < still and now - began < at_most * _MOST_SLOWDOWN:
        if now - began > at_most and idle + work - work_before > at_most:
            return
        spent = time.process_time()
        pause(step := min(_STEP_SECONDS, still - rested))
        is_busy = any(map(_is_busy, _programs()))
        earlier, work = work, _work_done()
        stirred = has_changed() or is_busy or work != earlier
        before, now = now, time.monotonic()
        idle += 0 if is_busy else now - before
        # While we waited for a processor we saw nothing, and the programs may have waited too.
        rested = 0 if stirred else rested + step + time.process_time() - spent


def _programs() -> list[str]:
    ours = ("1", str(os.getpid()))
    return [f"/proc/{pid}" for pid in os.listdir("/proc") if pid.isdigit() and pid not in ours]


def _is_busy(program: str) -> bool:
    with suppress(OSError):  # It has just ended.
        threads = [f"{program}/task/{each}" for each in os.listdir(f"{program}/task")]
        if any(_status(thread)[:1] in (b"R", b"D") for thread in threads):
            return True
        # Where the image is on FUSE, one that waits for a file is shown as asleep.
        return any(_read(f"{thread}/wchan") == b"request_wait_answer" for thread in threads)
    return False


def _work_done() -> float:
    """Seconds of processor time, with those of the children that have ended."""
    ticks = sum(int(each) for program in _programs() for each in _status(program).split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def _status(folder: str) -> bytes:
    return _read(f"{folder}/stat").rpartition(b") ")[2]


def _read(path: str) -> bytes:
    try:  # With no file object, as a browser has over a hundred threads.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 512)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
