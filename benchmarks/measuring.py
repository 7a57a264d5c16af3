"""Timing, and the rows of the table."""

import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Step = Callable[[], Any]
Times = dict[str, list[float]]
"""Each contestant's tries, in seconds."""

OURS = "geode-sandbox"


class Row(NamedTuple):
    operation: str
    ours: str
    other: str = ""
    result: str = ""
    target: str = ""
    met: bool | None = None
    times: Times | None = None


async def timed(step: Step, expected: object = None) -> float:
    """Seconds. A step whose result is wrong has no time."""
    began = time.perf_counter()
    result = step()
    result = await result if inspect.isawaitable(result) else result
    seconds = time.perf_counter() - began
    if expected is not None and result != expected:
        raise AssertionError(f"expected {expected!r:.200}, and got {result!r:.200}")
    return seconds


async def interleaved(
    ours: Step, theirs: Step, rounds: int, each: tuple[int, int] = (1, 1), expected: object = None
) -> tuple[list[float], list[float]]:
    """They take turns, so that both meet the same load. The first round only warms up."""
    times: tuple[list[float], list[float]] = [], []
    for number in range(rounds + 1):
        for step, count, kept in zip((ours, theirs), each, times, strict=True):
            taken = [await timed(step, expected) for _ in range(count)]
            kept += taken if number else []
    return times


def p99(times: list[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[98]


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.{2 if seconds < 0.01 else 0}f} ms"


def faster(operation: str, ours: float, theirs: float, peer: str, target: float) -> Row:
    ratio = theirs / ours
    result, goal = f"{ratio:.1f}x faster", f"{target:g}x faster"
    return Row(operation, ms(ours), f"{ms(theirs)} ({peer})", result, goal, ratio >= target)


def within(operation: str, ours: float, theirs: float, peer: str, target: float) -> Row:
    ratio = ours / theirs
    result, goal = f"{ratio:.2f}x as long", f"within {target:g}x"
    return Row(operation, ms(ours), f"{ms(theirs)} ({peer})", result, goal, ratio <= target)


def at_most(operation: str, size: float, limit: float) -> Row:
    ours, goal = f"{size / 2**20:.1f} MiB", f"at most {limit / 2**20:g} MiB"
    return Row(operation, ours, target=goal, met=size <= limit)
