"""What a tool that the host carries out has to work with, for as long as its session is open."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, TypeVar

from geode_sandbox.config.policy import Policy
from geode_sandbox.config.settings import Settings
from geode_sandbox.core.events import Observer
from geode_sandbox.store.journal import Journal

if TYPE_CHECKING:  # It brings the Docker SDK, which a command that uses the daemon does not need.
    from geode_sandbox.sandbox.sandbox import Sandbox

T = TypeVar("T")


class Workshop:
    def __init__(
        self,
        sandbox: "Sandbox",
        policy: Policy,
        settings: Settings,
        journal: Journal,
        emit: Observer,
        approval_timeout: float,
    ) -> None:
        self.sandbox, self.policy, self.settings = sandbox, policy, settings
        self.journal, self.emit, self.approval_timeout = journal, emit, approval_timeout
        self.closing = AsyncExitStack()
        """Unwound when the session closes, while the container still runs."""
        self._parts: dict[Any, Any] = {}

    def part(self, kind: Callable[..., T]) -> T:
        """The session's one object of this class. It is made as `kind(self)`, unless given."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        part: T = self._parts[kind]
        return part

    def give(self, part: object, kind: type | None = None) -> None:
        self._parts[kind or type(part)] = part
