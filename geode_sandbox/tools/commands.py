"""Programs that the operator runs, each in a fresh process that the agent's shell cannot taint."""

from collections.abc import AsyncIterable, Callable
from typing import Any

from pydantic import Field, InstanceOf

from geode_sandbox.config.policy import Policy
from geode_sandbox.guest.places import PROGRAMS
from geode_sandbox.sandbox.channel import Exchange, Sink
from geode_sandbox.tools.calls.locks import WHOLE_WORKSPACE, Claim
from geode_sandbox.tools.tool import MAX_OUTPUT, Effect, FilledWord, Order, Tool, Word

_SETUP_SECONDS = 3600


class _Command(Tool):
    @classmethod
    def governed_by(cls) -> str | None:
        return "bash"

    def effect(self) -> Effect:
        return "execute"

    def claims(self) -> tuple[Claim, ...]:
        return (WHOLE_WORKSPACE,)


class Exec(_Command):
    name = "exec"

    argv: list[Word] = Field(min_length=1)
    timeout: float | None = Field(None, gt=0, allow_inf_nan=False)
    stdin: InstanceOf[AsyncIterable[Any]] | None = Field(None, exclude=True)
    stdout: Sink = Field(exclude=True)
    stderr: Sink = Field(exclude=True)

    def order(self, policy: Policy) -> Order:
        request = {"do": "program", "argv": self.argv}
        return Order(request, self.timeout, stdin=self.stdin, data=self.stdout, errors=self.stderr)


class Terminal(_Command):
    name = "shell"

    size: list[int]
    term: Word
    keys: InstanceOf[AsyncIterable[Any]] = Field(exclude=True)
    screen: Sink = Field(exclude=True)
    on_sent: Callable[[Exchange], object] = Field(exclude=True)

    def order(self, policy: Policy) -> Order:
        # The history file would be a change on the receipt that nobody asked for.
        env = {"TERM": self.term, "HISTFILE": "", "PS1": r"\u@sandbox:\w\$ "}
        request = {"argv": [f"{PROGRAMS}/bash", "--norc", "-i"], "terminal": self.size, "env": env}
        return Order(
            {"do": "program", **request},
            timeout=None,
            stdin=self.keys,
            data=self.screen,
            on_sent=self.on_sent,
        )


class Setup(_Command):
    name = "setup"

    command: FilledWord
    output: Sink = Field(exclude=True)

    @classmethod
    def governed_by(cls) -> str | None:
        return None

    def order(self, policy: Policy) -> Order:
        argv = [f"{PROGRAMS}/bash", "-c", self.command, "setup"]
        env = {"DEBIAN_FRONTEND": "noninteractive"}
        request = {"do": "program", "argv": argv, "env": env, "script": True, "trace_reads": True}
        return Order(request, _SETUP_SECONDS, data=self.output, errors=self.output)


class Check(_Command):
    name = "check"

    command: FilledWord
    timeout: float = Field(gt=0, allow_inf_nan=False)

    @classmethod
    def governed_by(cls) -> str | None:
        return None

    def order(self, policy: Policy) -> Order:
        argv = [f"{PROGRAMS}/bash", "-c", self.command, "check"]
        request = {"do": "program", "argv": argv, "script": True, "limit": MAX_OUTPUT}
        return Order(request, self.timeout)
