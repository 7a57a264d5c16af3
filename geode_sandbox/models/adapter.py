"""What the three dialects share: one attempt, from a neutral request to a neutral reply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import get_args

from geode_sandbox.core.messages import (
    AssistantMessage,
    Image,
    NativeTurn,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from geode_sandbox.models.base import Effort, ModelError, OnText, Reply, Request, Stop
from geode_sandbox.models.calls import RawCall, finish_calls
from geode_sandbox.models.connection import Connection
from geode_sandbox.models.failures import failure, provider_failure
from geode_sandbox.models.history import History, Json, UserSide
from geode_sandbox.models.prices import cost_usd
from geode_sandbox.models.providers import Endpoint

COMPUTER = "computer"
"""The tool that is declared as the provider's own, to a model that was trained on that."""

_NO_COMPUTER = re.compile(r"computer.*(not supported|does not match)|not support.*computer", re.S)

# What reading an event of the wrong shape raises.
_MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError)


class StreamError(Exception):
    """An event reported a failure. Its one argument is the provider's error object."""


class Reader(ABC):
    """Gathers one reply from a dialect's events. It does no I/O."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        """None until the event that ends a reply. A clean stop is "end", with or without calls."""
        self.detail = ""
        self.model = ""
        self.usage: Usage | None = None
        self.cost_usd: float | None = None

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Take in one event, and return the text that it adds to the answer."""

    @abstractmethod
    def text(self) -> str: ...

    @abstractmethod
    def raw_calls(self) -> list[RawCall]: ...

    @abstractmethod
    def native_items(self, calls: Sequence[ToolCall]) -> list[Json]:
        """The reply as it is to be sent back. `calls` holds the checked form of each raw call."""


class Adapter(ABC):
    _has_own_computer = False

    def __init__(self, endpoint: Endpoint, connection: Connection, history: History) -> None:
        self.name = endpoint.name
        self.context_window = endpoint.context_window
        self.priced = cost_usd(endpoint.provider.name, endpoint.model, Usage()) is not None
        self._endpoint = endpoint
        self._connection = connection
        self._history = history

    @abstractmethod
    def _body(self, request: Request) -> bytes: ...

    @abstractmethod
    def _reader(self) -> Reader: ...

    async def complete(self, request: Request, on_text: OnText | None = None) -> Reply:
        try:
            return await self._attempt(request, on_text)
        except ModelError as error:
            if not self._do_without(str(error)):
                raise
        self._history.reset()
        return await self._attempt(request, on_text)

    async def aclose(self) -> None:
        await self._connection.aclose()

    def _do_without(self, refusal: str) -> bool:
        """Stop sending what the model turns out to lack. True if the refusal named such a thing."""
        if self._has_own_computer and _NO_COMPUTER.search(refusal):
            self._has_own_computer = False
            return True
        return False

    async def _attempt(self, request: Request, on_text: OnText | None) -> Reply:
        reader = self._reader()

        def on_event(event: Json) -> None:
            try:
                text = _mended(reader.feed(event))
            except StreamError as error:
                raise provider_failure(self._endpoint, error.args[0]) from None
            except _MISSHAPEN as error:
                raise self._misshapen() from error
            if text and on_text:
                on_text(text)

        try:
            await self._connection.stream(self._body(request), on_event)
            try:
                return self._reply(reader)
            except _MISSHAPEN as error:
                raise self._misshapen() from error
        except ModelError as error:
            error.usage, error.cost_usd = self._bill(reader)
            raise

    def _reply(self, reader: Reader) -> Reply:
        if reader.stop is None:
            raise failure(self._endpoint, "connection", "ended its stream before its reply")
        message = self._message(reader)
        stop = "calls" if message.calls and reader.stop != "length" else reader.stop
        if stop == "end" and not message.text.strip():
            raise failure(self._endpoint, "empty_output", "replied with no text and no calls")
        model = str(reader.model or self._endpoint.model)
        return Reply(message, stop, *self._bill(reader), model, reader.detail)

    def _bill(self, reader: Reader) -> tuple[Usage | None, float | None]:
        usage = reader.usage if reader.usage and reader.usage.input_tokens else None
        if usage and reader.cost_usd is None:
            return usage, cost_usd(self._endpoint.provider.name, self._endpoint.model, usage)
        return usage, reader.cost_usd

    def _message(self, reader: Reader) -> AssistantMessage:
        text = _mended(reader.text())
        if reader.stop == "refusal":
            return AssistantMessage(text=text)
        calls = finish_calls(
            reader.raw_calls(), used_ids=self._history.call_ids, cut=reader.stop == "length"
        )
        items = tuple(reader.native_items(calls))
        native = NativeTurn(provider=self._endpoint.provider.name, items=items) if items else None
        return AssistantMessage(text=text, calls=calls, native=native)

    def _misshapen(self) -> ModelError:
        return failure(self._endpoint, "invalid_response", "sent an event of an unknown shape")


def _mended(text: str) -> str:
    """Joins surrogate pairs that two events split, and replaces halves that stay alone."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def openai_usage(counts: Json, prompt: str, reply: str) -> Usage:
    """Its two APIs count alike, under other names for the prompt and the reply."""
    cache = counts.get(f"{prompt}_tokens_details") or {}
    return Usage(
        input_tokens=counts.get(f"{prompt}_tokens") or 0,
        output_tokens=counts.get(f"{reply}_tokens") or 0,
        cache_read_tokens=cache.get("cached_tokens") or 0,
        cache_write_tokens=cache.get("cache_write_tokens") or 0,
    )


def nearest_effort(effort: Effort, accepted: Sequence[Effort]) -> Effort:
    """The lowest accepted effort that is at least `effort`, or else the highest."""
    rank = get_args(Effort).index
    return next((level for level in accepted if rank(level) >= rank(effort)), accepted[-1])


def results_of(side: UserSide) -> Iterable[ToolResult]:
    for message in side:
        if not isinstance(message, UserMessage):
            yield from message.results


def texts_of(side: UserSide) -> list[str]:
    return [or_empty(message.text) for message in side if isinstance(message, UserMessage)]


def or_empty(text: str) -> str:
    """Providers refuse blank text."""
    return text if text.strip() else "(empty)"


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def flagged_text(result: ToolResult) -> str:
    """A result's text for an API that has no error flag."""
    return ("[error] " if result.is_error else "") + or_empty(result.text)
