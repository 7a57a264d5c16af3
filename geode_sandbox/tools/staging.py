"""What a harness does to a container around an agent's turn, as any user. No model gets these."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field, SkipValidation

from geode_sandbox.config.policy import Policy
from geode_sandbox.core.files import Item
from geode_sandbox.guest.places import PROGRAMS
from geode_sandbox.sandbox.channel import Sink
from geode_sandbox.tools.calls.locks import WHOLE_WORKSPACE, Claim
from geode_sandbox.tools.tool import MAX_OUTPUT, Effect, FilledWord, Order, Tool, Word

_TRANSFER_SECONDS = 3600


class _Staging(Tool):
    user: FilledWord | None = None
    """Default: the workload's."""

    @classmethod
    def governed_by(cls) -> str | None:
        return None

    def effect(self) -> Effect:
        return "mutate"

    def claims(self) -> tuple[Claim, ...]:
        return (WHOLE_WORKSPACE,)

    def request(self, action: str, **fields: Any) -> dict[str, Any]:
        return {"do": action, "as": self.user, **fields}


class Script(_Staging):
    """It runs in our own bash, which the workload cannot have replaced."""

    name = "script"

    command: FilledWord
    cwd: FilledWord | None = None
    env: dict[FilledWord, Word] = Field({}, exclude=True)
    """It may hold keys, so no record has it."""
    timeout: float | None = Field(None, gt=0, allow_inf_nan=False)
    stdout: Sink | None = Field(None, exclude=True)
    stderr: Sink | None = Field(None, exclude=True)

    def effect(self) -> Effect:
        return "execute"

    def order(self, policy: Policy) -> Order:
        argv = [f"{PROGRAMS}/bash", "-c", self.command, "bash"]
        request = self.request("program", argv=argv, script=True, cwd=self.cwd, env=self.env)
        if self.stdout is None:
            return Order({**request, "limit": MAX_OUTPUT}, self.timeout)
        return Order(request, self.timeout, data=self.stdout, errors=self.stderr or self.stdout)


class Entrypoint(_Staging):
    """Starts a program and leaves it running. The result has an exit code only if it ended."""

    name = "entrypoint"

    argv: list[Word] = Field(min_length=1)
    patience: float
    """How long to watch it, unless a process of its own shows the command line `settled`."""
    settled: str = ""

    def effect(self) -> Effect:
        return "execute"

    def order(self, policy: Policy) -> Order:
        leave = {"after": self.patience, "at": self.settled}
        return Order(self.request("program", argv=self.argv, limit=MAX_OUTPUT, leave=leave))


class Arrange(_Staging):
    """Removes paths with all below them, then makes folders that any user can write to."""

    name = "arrange"

    remove: list[FilledWord] = Field(default_factory=list)
    folders: list[FilledWord] = Field(default_factory=list)

    def order(self, policy: Policy) -> Order:
        request = self.request("arrange", path="/", remove=self.remove, folders=self.folders)
        return Order(request, _TRANSFER_SECONDS)


class Place(_Staging):
    name = "upload"

    path: FilledWord
    items: SkipValidation[Iterable[Item]] = Field(exclude=True)

    def order(self, policy: Policy) -> Order:
        return Order(self.request("put", path=self.path), _TRANSFER_SECONDS, items=self.items)


class Fetch(_Staging):
    name = "download"

    path: FilledWord
    sink: Sink = Field(exclude=True)

    def effect(self) -> Effect:
        return "read"

    def order(self, policy: Policy) -> Order:
        return Order(self.request("get", path=self.path), _TRANSFER_SECONDS, data=self.sink)
