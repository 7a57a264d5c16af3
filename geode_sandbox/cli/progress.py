"""Live progress on stderr: each call with its time and its changes, under one status line."""

import json
import sys
import termios
import time
from functools import cached_property
from typing import TYPE_CHECKING, assert_never

from geode_sandbox.cli.driving import read_input
from geode_sandbox.cli.printing import change_lines, duration, gist
from geode_sandbox.core import events
from geode_sandbox.core.text import one_line, printable
from geode_sandbox.tools.approvals import Answer, Approver, Question

if TYPE_CHECKING:
    from rich.console import Console
    from rich.status import Status

_CHANGES_SHOWN = 5
# Without a terminal there is no status line, so a long wait is reported this often instead.
_QUIET_SECONDS = 3


class Progress:
    def __init__(self, *, calls: bool = True) -> None:
        self._calls = calls
        self._is_terminal = sys.stderr.isatty()
        self._status: Status | None = None
        self._spoke = time.monotonic()
        self._reply = ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.pause()

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Working(status):
                self._reply = ""
                self._work(status)
            case events.Notice(text):
                self.line((printable(text), "yellow"))
            case events.ModelText(text):
                self._reply = (self._reply + text)[-200:]
                if self._is_terminal:
                    self._work(" ".join(self._reply.split())[-70:])
            case events.ModelSaid(text):
                self.line((printable(text).strip(), "italic"))
            case events.CallStarted(tool, arguments):
                if not self._calls:
                    self.pause()
                elif self._is_terminal:
                    self._work(f"{tool} {gist(arguments, 200)}")
            case events.CallEnded():
                if self._calls:
                    self._show_call(event)
            case _:
                assert_never(event)

    @cached_property
    def console(self) -> "Console":
        from rich.console import Console  # A piped `exec` shows nothing, and need not load it.

        return Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)

    @property
    def approver(self) -> Approver | None:
        return self._ask if self._is_terminal and sys.stdin.isatty() else None

    def line(self, *pieces: str | tuple[str, str]) -> None:
        from rich.text import Text

        self.console.print(Text.assemble(*pieces))
        self._spoke = time.monotonic()

    def pause(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None

    def _work(self, status: str) -> None:
        status = one_line(printable(status))
        if self._is_terminal:
            from rich.text import Text

            text = Text(status[: max(10, self.console.width - 4)], "dim")
            self._status = self._status or self.console.status(text)
            self._status.update(text)
            self._status.start()
        elif time.monotonic() - self._spoke > _QUIET_SECONDS:
            self.line(status)

    def _show_call(self, event: events.CallEnded) -> None:
        result = event.result
        mark = ("✓", "green") if result.status == "ok" else ("✗", "red")
        ending = f"exit {result.exit_code}" if result.exit_code else result.status
        details = [duration(event.seconds), *([ending] if result.status != "ok" else [])]
        name = f" {one_line(event.tool, 40):<10} ", "bold"
        room = max(20, self.console.width - 36)
        self.line(mark, name, gist(event.arguments, room), (f"  {', '.join(details)}", "dim"))
        if result.status != "ok" and not result.exit_code and result.output:
            self.line(("    " + one_line(result.output.partition("\n")[0], 300), "red"))
        changes = result.receipt.changes if result.receipt else []
        for text, colour in change_lines(changes, _CHANGES_SHOWN):
            self.line((f"    {text}", colour))

    async def _ask(self, question: Question) -> Answer:
        self.pause()
        self.line((f"{question.tool} needs your approval: {question.reason}.", "bold yellow"))
        for name, value in question.arguments.items():
            self.line(f"  {name}: {one_line(json.dumps(value, ensure_ascii=False))}")
        self.console.print("Run it? [y] once, [a] always, [n] no: ", end="")
        # A line typed ahead, or too late for the last question, is no answer to this one.
        termios.tcflush(0, termios.TCIFLUSH)
        answers: dict[bytes, Answer] = {b"y": "once", b"yes": "once", b"a": "always"}
        return answers.get((await read_input()).strip().lower(), "no")
