"""A conversation: its whole history, the part of it that the model is sent, and its checkpoint."""

from collections.abc import Iterable, Iterator

from pydantic import TypeAdapter, ValidationError

from geode_sandbox.agent.state import LoopState, Window
from geode_sandbox.core.errors import StorageError
from geode_sandbox.core.messages import (
    AssistantMessage,
    Message,
    ToolResult,
    ToolResults,
    Usage,
    UserMessage,
)
from geode_sandbox.core.receipts import PERSONAL, PERSONAL_ARGUMENTS
from geode_sandbox.core.text import cut
from geode_sandbox.store.checkpoints import Checkpoints
from geode_sandbox.store.journal import Journal

CHARACTERS_PER_TOKEN = 3
_IMAGE_TOKENS = 1600


class Conversation:
    def __init__(self, checkpoints: Checkpoints, journal: Journal) -> None:
        self.state = LoopState()
        self.messages: list[Message] = []
        self.checkpoints, self.journal = checkpoints, journal
        self.personal: set[str] = set()
        """The ids of the calls whose arguments and results stay in memory."""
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
        self._kept: list[Message] | None = None

    def say(self, text: str) -> None:
        self.messages.append(UserMessage(text=text))
        self.journal.note("message", text=text)

    def save(self) -> None:
        new = [message.model_dump() for message in self.storable(self._saved)]
        self.checkpoints.save(self.state.model_dump(), self._saved, new)
        self._saved = len(self.messages)

    def storable(self, start: int, end: int | None = None) -> Iterator[Message]:
        """The messages with a marker in place of personal data."""
        for message in self.messages[start:end]:
            yield _without_personal(message, self.personal) if self.personal else message

    def visible(self) -> list[Message]:
        """Until the window moves, each answer extends the last with the very same objects."""
        window = self.state.window
        if self._kept is None:
            self._kept = [UserMessage(text=window.opening)] if window.opening else []
            kept = self.messages[window.start : window.plain_before]
            self._kept += (_plain(message, window.clip) for message in kept)
        return self._kept + self.messages[window.plain_before :]

    def move_window(self, opening: str, start: int, clip: int | None) -> None:
        """Start an epoch: the provider's cache, and its signatures on reasoning, are given up."""
        state, size = self.state, len(self.messages)
        state.window = Window(opening=opening, start=start, plain_before=size, clip=clip)
        self._kept = None
        frozen = len(state.system) + sum(len(tool.model_dump_json()) for tool in state.tools)
        state.window.tokens = frozen // CHARACTERS_PER_TOKEN + tokens_in(self.visible())
        state.window.counted = size

    def tokens(self) -> int:
        """What the provider last reported, and an estimate for what was added since."""
        window = self.state.window
        window.tokens += tokens_in(self.messages[window.counted :])
        window.counted = len(self.messages)
        return window.tokens

    def add_reply(self, message: AssistantMessage, usage: Usage | None) -> None:
        self.messages.append(message)
        if usage:
            self.state.window.tokens = usage.input_tokens + usage.output_tokens
            self.state.window.counted = len(self.messages)


def tokens_in(messages: Iterable[Message]) -> int:
    characters = images = 0
    for message in messages:
        if isinstance(message, ToolResults):
            characters += sum(len(result.text) for result in message.results)
            images += sum(len(result.images) for result in message.results)
        else:
            characters += len(message.text)
        if isinstance(message, AssistantMessage):
            characters += sum(len(str(call.arguments)) for call in message.calls)
    return characters // CHARACTERS_PER_TOKEN + images * _IMAGE_TOKENS


def _plain(message: Message, clip: int | None) -> Message:
    if isinstance(message, AssistantMessage):
        return message.without_reasoning()
    if isinstance(message, UserMessage) or clip is None:
        return message
    results = (each.model_copy(update={"text": cut(each.text, clip)}) for each in message.results)
    return ToolResults(results=tuple(results))


def _without_personal(message: Message, ids: set[str]) -> Message:
    if isinstance(message, AssistantMessage) and any(call.id in ids for call in message.calls):
        marked = {"arguments": PERSONAL_ARGUMENTS}
        calls = (
            each.model_copy(update=marked) if each.id in ids else each for each in message.calls
        )
        return AssistantMessage(text=message.text, calls=tuple(calls))
    if isinstance(message, ToolResults):
        results = (
            ToolResult(call_id=r.call_id, text=PERSONAL, is_error=r.is_error)
            if r.call_id in ids
            else r
            for r in message.results
        )
        return ToolResults(results=tuple(results))
    return message
