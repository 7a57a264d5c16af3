"""What every step of a turn works with."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from geode_sandbox.agent.asking import Asker
from geode_sandbox.agent.budgets import Budgets
from geode_sandbox.agent.catching_up import catch_up
from geode_sandbox.agent.compaction import Compactor
from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.agent.freezing import freeze
from geode_sandbox.agent.prompt import Briefing
from geode_sandbox.agent.state import TurnState
from geode_sandbox.agent.steps import ModelMiddleware
from geode_sandbox.agent.verify import Verifier
from geode_sandbox.core.errors import StorageError
from geode_sandbox.core.events import Observer
from geode_sandbox.models.base import Effort, Model
from geode_sandbox.tools.calls.executor import Executor
from geode_sandbox.tools.plan import Plan


@dataclass(frozen=True)
class Turn:
    session: str
    conversation: Conversation
    model: Model
    effort: Effort
    middleware: Sequence[ModelMiddleware]
    plan: Plan
    briefing: Briefing
    executor: Executor
    budgets: Budgets
    verifier: Verifier
    emit: Observer
    child: int | None = None
    parent: "Turn | None" = None

    @property
    def progress(self) -> TurnState:
        return self.conversation.state.turn

    @property
    def steps(self) -> int:
        """The session's so far. A child's count among its parent's."""
        return self.budgets.purse.conversation.state.replies

    @cached_property
    def asker(self) -> Asker:
        return Asker(self.budgets, self.conversation.journal, self.emit, self.save)

    @cached_property
    def compactor(self) -> Compactor:
        return Compactor(
            self.conversation,
            self.model,
            self.asker,
            self.executor.hooks,
            self.executor.recorder.log,
            refreeze=lambda: freeze(self.conversation, self.briefing),
        )

    async def catch_up(self) -> None:
        news = [] if self.child else self.executor.take_news()
        await catch_up(self.conversation, self.executor, news)

    def save(self) -> None:
        self.budgets.tick()
        self.conversation.save()
        if self.parent:  # The time and money that a child spends are on its parent's account.
            with suppress(StorageError):
                self.parent.save()
