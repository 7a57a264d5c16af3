"""A conversation as JSON bytes. Each message is encoded once, however often it is sent."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from geode_sandbox.core.messages import AssistantMessage, Message, ToolResults, UserMessage

Json = dict[str, Any]
UserSide = Sequence[UserMessage | ToolResults]
"""All that lies between two replies. It is sent as one turn, since roles must alternate."""


def encode(value: object) -> bytes:
    # Providers refuse a lone surrogate even when it is escaped, so it becomes a question mark.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


class History:
    def __init__(
        self,
        provider: str,
        user_items: Callable[[UserSide], Iterable[Json]],
        assistant_items: Callable[[AssistantMessage], Iterable[Json]],
    ) -> None:
        self._provider = provider
        self._user_items = user_items
        self._assistant_items = assistant_items
        # By id(); holding each message keeps its id from being reused.
        self._disowned: dict[int, AssistantMessage] = {}
        self.reset()

    def reset(self) -> None:
        self._settled: list[Message] = []
        self._encoded = bytearray()
        self.call_ids: set[str] = set()

    def body(
        self, fields: Json, name: str, opening: list[Json], messages: Sequence[Message]
    ) -> bytes:
        """A request: `fields`, and under `name` the `opening` items and then the messages."""
        messages = list(messages)
        # Lists compare by identity first, so an unchanged prefix costs a pointer check a message.
        if messages[: len(self._settled)] != self._settled:
            self.reset()
        waiting: list[UserMessage | ToolResults] = []
        for message in messages[len(self._settled) :]:
            if isinstance(message, AssistantMessage):
                self._settle(waiting, message)
                waiting = []
            else:
                waiting.append(message)
        runs: list[bytes | bytearray]
        runs = [_joined(opening), self._encoded, _joined(self._user_items(waiting))]
        parts: list[bytes | bytearray] = [encode(fields | {name: []}).removesuffix(b"]}")]
        for run in filter(None, runs):
            parts += [b",", run] if len(parts) > 1 else [run]
        return b"".join([*parts, b"]}"])

    def drop_reasoning(self, messages: Sequence[Message]) -> bool:
        """Send these messages without their reasoning from now on. False if none had any."""
        signed = [m for m in messages if isinstance(m, AssistantMessage) and self._native(m)]
        self._disowned |= {id(message): message for message in signed}
        self.reset()
        return bool(signed)

    def _settle(self, before: UserSide, reply: AssistantMessage) -> None:
        items = [*self._user_items(before), *(self._native(reply) or self._assistant_items(reply))]
        self._encoded += (b"," if self._encoded else b"") + _joined(items)
        self._settled += [*before, reply]
        self.call_ids.update(call.id for call in reply.calls)

    def _native(self, message: AssistantMessage) -> Sequence[Json]:
        native = message.native
        if native and native.provider == self._provider and id(message) not in self._disowned:
            return native.items
        return ()


def _joined(items: Iterable[Json]) -> bytes:
    return encode(list(items))[1:-1]
