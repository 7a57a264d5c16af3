"""Plain output. All text that may be untrusted reaches the terminal through `printable`."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import typer

from geode_sandbox.core.files import WORKSPACE, Change
from geode_sandbox.core.text import one_line, printable

KIND_MARKS = {"created": ("+", "green"), "modified": ("~", "yellow"), "deleted": ("-", "red")}

_MAIN_ARGUMENTS = ("command", "argv", "args", "pattern", "path")


def print_json(value: Any) -> None:
    print(json.dumps(value))


def say(text: str) -> None:
    typer.echo(printable(text))


def complain(text: str) -> None:
    typer.echo(printable(text), file=sys.stderr)


def short_path(path: str) -> str:
    return one_line(path.removeprefix(f"{WORKSPACE}/"))


def gist(arguments: dict[str, Any], limit: int) -> str:
    """The argument that says most about a call."""
    main = next((arguments[name] for name in _MAIN_ARGUMENTS if name in arguments), None)
    if main is None:
        main = [f"{name}={value}" for name, value in arguments.items()]
    return one_line(" ".join(map(str, main)) if isinstance(main, list) else str(main), limit)


def change_lines(changes: Sequence[Change], limit: int | None) -> list[tuple[str, str]]:
    """Each line with its colour. With a limit, tracked files come first and `.git` is counted."""
    shown = list(changes)
    if limit is not None:
        shown = [change for change in shown if "/.git/" not in change.path]
        shown = sorted(shown, key=lambda change: not change.is_tracked)[:limit]
    lines = []
    for change in shown:
        mark, colour = KIND_MARKS[change.kind]
        lines.append((f"{mark} {short_path(change.path)}{change.remark}", colour))
    if rest := len(changes) - len(shown):
        where = "" if len(shown) == limit else " in .git"
        lines.append((f"… {rest}{' more' * bool(shown)}{where}", "bright_black"))
    return lines


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
