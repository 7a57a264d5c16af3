"""Us beside every peer, on each operation that they have in common."""

import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import peer
from benchmarks.contestants.contestant import WORKSPACE
from benchmarks.entrants import IN_SESSION, SWE_REX, UNWIRED, Entrant, entrants
from benchmarks.files import make_tree
from benchmarks.floors import floors
from benchmarks.measuring import OURS, Row, Times, at_most, faster, p99, timed, within

_KIB, _MIB = 2**10, 2**20
_PRINTED = 50_000_000
_ROUNDS = 9
_TURN_SECONDS = 0.1
# Long enough to give the slowest peer the hundred tries that a 99th percentile needs.
_ECHO_ROUNDS, _ECHO_SECONDS = 30, 0.4
# Two peers take ten seconds to stop, and get fewer rounds for it.
_SLOW_SECONDS, _SLOW_ROUNDS = 5, 3


async def measure(scratch: Path) -> AsyncIterator[Row]:
    with entrants(scratch) as field:
        for entrant in field:
            entrant.turn("start", 0)
        # Each of two differs from its twin only in starting, or in running commands.
        callers = [each for each in field if each.name != UNWIRED]
        for row in _calls(callers):
            yield row
        async for row in floors(scratch, _PRINTED):
            yield row
        yield _memory(callers)
        for row in _bulk([each for each in callers if each.name != IN_SESSION], scratch):
            yield row
        for row in _lives(field):
            yield row
        yield await _help(field)


def _calls(field: Sequence[Entrant]) -> Iterator[Row]:
    times = _race(field, "echo", rounds=_ECHO_ROUNDS, seconds=_ECHO_SECONDS)
    yield _against(peer.NAME, "echo", times, faster, 30)._replace(times=times)
    for name in (SWE_REX, IN_SESSION):
        yield _against(name, "echo", times, faster, 4)
    tails = {name: [p99(each)] for name, each in times.items()}
    yield _against_the_best("echo, 99th percentile", tails, 2)._replace(times=None)


def _bulk(field: Sequence[Entrant], scratch: Path) -> Iterator[Row]:
    inside, outside = f"{WORKSPACE}/file", "/tmp/file"
    yield _against_the_best("write 4 KiB", _race(field, "write", inside, 4 * _KIB), 2)
    yield _against_the_best("write 10 MiB", _race(field, "write", outside, 10 * _MIB), 2)
    times = _race(field, "write", inside, 10 * _MIB)
    yield _against_the_best("write 10 MiB, in the workspace", times, 1)
    for operation, order, path, size in (
        ("read 4 KiB", "read", inside, 4 * _KIB),
        ("read 10 MiB", "read", inside, 10 * _MIB),
        ("a command that prints 50 MB", "print_all", f"{WORKSPACE}/text", _PRINTED),
    ):
        for entrant in field:
            entrant.turn("fill", 0, path, size)
        yield _against_the_best(operation, _race(field, order, path), 2)
    # Each round has new content, or our store would have it already.
    times = {}
    for number in range(6):
        tree = make_tree(scratch / f"tree{number}", 5000)
        _round(field, times if number else {}, "upload", 0, str(tree))
    yield _against_the_best("upload 5,000 small files", times, 2)


def _lives(field: Sequence[Entrant]) -> Iterator[Row]:
    starts: Times = {}
    stops: Times = {}
    for number in range(_ROUNDS + 1):
        is_late = number > _SLOW_ROUNDS
        field = [each for each in field if not (is_late and stops[each.name][0] > _SLOW_SECONDS)]
        for entrant in field:
            _round([entrant], stops if number else {}, "stop", 0)
            _round([entrant], starts if number else {}, "start", 0)
    for name, times, target in (("start to first command", starts, 1.3), ("teardown", stops, 1.2)):
        yield _against(peer.NAME, name, times, within, target)._replace(times=times)
        yield _against(UNWIRED, name, times, within, target)._replace(target="", met=None)


async def _help(field: Sequence[Entrant]) -> Row:
    times: Times = {}
    with ExitStack() as load:
        for _ in range(os.cpu_count() or 1):
            spinner = load.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
            load.callback(spinner.kill)
        for number in range(_ROUNDS + 1):
            for entrant in field:
                if entrant.command:
                    seconds = await timed(partial(_shows_usage, entrant.command), True)
                    times.setdefault(entrant.name, []).extend([seconds] if number else [])
    return _against_the_best("`--help`, with every core busy", times, 2)


def _shows_usage(command: Path) -> bool:
    shown = subprocess.check_output([command, "--help"], stderr=subprocess.DEVNULL)
    return b"usage" in shown.lower()


def _memory(field: Sequence[Entrant]) -> Row:
    """As `docker stats` counts it. Ours is the guest, its file worker and the shell together."""
    sizes = {}
    for entrant in field:
        (container,) = entrant.containers()
        memory = container.stats(stream=False)["memory_stats"]  # type: ignore[index]
        counters = memory["stats"]
        cached = counters.get("total_inactive_file", counters["inactive_file"])
        sizes[entrant.name] = memory["usage"] - cached
    row = at_most("memory in the container", sizes.pop(OURS), 15 * _MIB)
    others = (f"{size / _MIB:.1f} MiB ({name})" for name, size in sizes.items())
    return row._replace(other="\n".join(others))


def _race(
    field: Sequence[Entrant],
    order: str,
    *arguments: object,
    rounds: int = _ROUNDS,
    seconds: float = _TURN_SECONDS,
) -> Times:
    """They take turns, so that all meet the same load. The first round only warms up."""
    times: Times = {}
    for number in range(rounds + 1):
        _round(field, times if number else {}, order, seconds, *arguments)
    return times


def _round(
    field: Sequence[Entrant], times: Times, order: str, seconds: float, *arguments: object
) -> None:
    for entrant in field:
        if taken := entrant.turn(order, seconds, *arguments):
            times.setdefault(entrant.name, []).extend(taken)


def _against(
    name: str, operation: str, times: Times, compare: Callable[..., Row], target: float
) -> Row:
    return compare(operation, median(times[OURS]), median(times[name]), name, target)


def _against_the_best(operation: str, times: Times, target: float) -> Row:
    best = min(times.keys() - {OURS}, key=lambda name: median(times[name]))
    return _against(best, operation, times, faster, target)._replace(times=times)
