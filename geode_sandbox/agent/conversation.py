"""A session's conversation and the loop's state: all that a checkpoint holds."""

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from geode_sandbox.agent.endings import Reason
from geode_sandbox.agent.guards import Guards
from geode_sandbox.core.errors import StorageError
from geode_sandbox.core.messages import Message, ToolSchema, Usage, UserMessage
from geode_sandbox.store.checkpoints import Checkpoints
from geode_sandbox.store.journal import Journal


class Candidate(BaseModel):
    """An answer that has no verdict yet."""

    text: str
    is_cut: bool
    is_forced: bool
    """It was given with the tools withdrawn."""


class TurnState(BaseModel):
    """What a new prompt starts afresh."""

    rounds: int = 0
    revisions: int = 0
    guards: Guards = Field(default_factory=Guards)
    candidate: Candidate | None = None
    answer: str = ""
    verified: bool | None = None
    reason: Reason | None = None
    error: str | None = None
    exit_code: int = 0


class LoopState(BaseModel):
    system: str = ""
    tools: list[ToolSchema] = Field(default_factory=list)
    plan_hash: str = ""
    replies: int = 0
    usage: Usage = Field(default_factory=Usage)
    cost_usd: float | None = 0
    warned_of_budget: float | None = None
    pending: list[str] = Field(default_factory=list)
    """The operation ids of the last message's calls, until their results are in."""
    receipts_told: int = 0
    """The model knows of every receipt up to this number."""
    turn: TurnState = Field(default_factory=TurnState)


class Conversation:
    def __init__(self, checkpoints: Checkpoints, journal: Journal) -> None:
        self.state = LoopState()
        self.messages: list[Message] = []
        self._checkpoints, self._journal = checkpoints, journal
        if stored := checkpoints.load():
            try:
                self.state = LoopState.model_validate(stored[0])
                self.messages = TypeAdapter(list[Message]).validate_python(stored[1])
            except ValidationError as error:
                raise StorageError(
                    "The session's checkpoint is damaged, and was left as it is. "
                    "`diff` and `apply` still give its changes."
                ) from error
        self._saved = len(self.messages)

    def say(self, text: str) -> None:
        self.messages.append(UserMessage(text=text))
        self._journal.note("message", text=text)

    def save(self) -> None:
        new = [message.model_dump() for message in self.messages[self._saved :]]
        self._checkpoints.save(self.state.model_dump(), self._saved, new)
        self._saved = len(self.messages)
