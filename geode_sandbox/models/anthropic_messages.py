"""Anthropic Messages."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial

import anthropic

from geode_sandbox.core.messages import AssistantMessage, ToolCall, ToolResult, ToolSchema, Usage
from geode_sandbox.models import anthropic_computer as computer
from geode_sandbox.models.adapter import (
    COMPUTER,
    Adapter,
    Reader,
    StreamError,
    nearest_effort,
    or_empty,
    results_of,
    texts_of,
)
from geode_sandbox.models.base import Request, Stop
from geode_sandbox.models.calls import RawCall, checked_arguments
from geode_sandbox.models.connection import Connection
from geode_sandbox.models.history import History, Json, UserSide
from geode_sandbox.models.providers import Endpoint

_CACHE = {"type": "ephemeral"}
_BEFORE_ADAPTIVE_THINKING = re.compile(r"claude-(3|[a-z]+-4-([015]|\d{8}))\b")
_STOPS: dict[str, Stop] = {"max_tokens": "length", "refusal": "refusal", "pause_turn": "pause"}
_FAILED_STOPS = ("model_context_window_exceeded", "schema_enforcement_failed")
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class AnthropicMessages(Adapter):
    def __init__(self, endpoint: Endpoint) -> None:
        client = partial(anthropic.AsyncAnthropic, open_telemetry=False)
        super().__init__(
            endpoint,
            Connection(anthropic, client, endpoint, "/v1/messages"),
            History(endpoint.provider.name, _round, self._assistant_items, signs_history=True),
        )
        self._has_own_computer = computer.has_toolset(endpoint.model)
        self._uses_toolset = False

    def _body(self, request: Request) -> bytes:
        model = self._endpoint.model
        # The top-level mark follows the newest message. The one on `system` outlives a compaction.
        fields: Json = {"model": model, "stream": True, "cache_control": _CACHE}
        fields |= _model_options(model, request)
        if request.system.strip():
            fields["system"] = [_text(request.system) | {"cache_control": _CACHE}]
        uses_toolset = self._has_own_computer and any(t.name == COMPUTER for t in request.tools)
        if uses_toolset != self._uses_toolset:
            self._uses_toolset = uses_toolset
            self._history.reset()
        if request.tools:
            fields["tools"] = [
                computer.TOOLSET if uses_toolset and tool.name == COMPUTER else _declared(tool)
                for tool in request.tools
            ]
            if not request.allow_tools:
                fields["tool_choice"] = {"type": "none"}
        if request.json_schema is not None:
            output_format = {"type": "json_schema", "schema": request.json_schema}
            fields.setdefault("output_config", {})["format"] = output_format
        return self._history.body(fields, "messages", [], request.messages)

    def _reader(self) -> Reader:
        return _MessagesReader()

    def _assistant_items(self, message: AssistantMessage) -> Iterator[Json]:
        content = [_text(message.text)] if message.text.strip() or not message.calls else []
        for call in message.calls:
            content.append(_tool_use(call))
            is_ours = self._uses_toolset and call.name == COMPUTER
            if is_ours and (member := computer.as_member(call.arguments)):
                content[-1] |= {"toolset_name": COMPUTER, "name": member[0], "input": member[1]}
        yield {"role": "assistant", "content": content}


def _model_options(model: str, request: Request) -> Json:
    effort = request.effort
    if _BEFORE_ADAPTIVE_THINKING.match(model):
        options: Json = {"max_tokens": min(request.max_output_tokens, 64_000)}
        if model.startswith("claude-opus-4-5"):
            options["output_config"] = {"effort": nearest_effort(effort, ("low", "medium", "high"))}
        return options
    if "-4-6" in model:
        effort = nearest_effort(effort, ("low", "medium", "high", "max"))
    return {
        "max_tokens": min(request.max_output_tokens, 128_000),
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": effort},
    }


def _declared(tool: ToolSchema) -> Json:
    return {
        "name": tool.name,
        "description": tool.description,
        "input_schema": tool.parameters,
        # Or a long argument is held back until it is whole, and the stream seems to have stalled.
        "eager_input_streaming": True,
    }


def _round(said: Sequence[Json], side: UserSide) -> Iterator[Json]:
    yield from said
    blocks = (block for message in said for block in message["content"])
    members = {block["id"]: block["name"] for block in blocks if _is_member(block)}
    results = (_tool_result(r, members.get(_safe_id(r.call_id))) for r in results_of(side))
    if content := [*results, *map(_text, texts_of(side))]:
        yield {"role": "user", "content": content}


def _is_member(block: Json) -> bool:
    return block.get("toolset_name") == COMPUTER


def _text(text: str) -> Json:
    return {"type": "text", "text": or_empty(text)}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": _safe_id(call.id), "name": call.name, "input": call.arguments}


def _tool_result(result: ToolResult, member: str | None) -> Json:
    # An error result may hold only text.
    is_pictured = not result.is_error and (member is None or member in computer.PICTURING)
    images = [
        {"type": "image", "source": {"type": "base64", "media_type": i.media_type, "data": i.data}}
        for i in result.images
        if is_pictured
    ]
    return {
        "type": "tool_result",
        "tool_use_id": _safe_id(result.call_id),
        "content": [_text(result.text), *images] if images else or_empty(result.text),
        "is_error": result.is_error,
    } | ({"toolset_name": COMPUTER} if member else {})


def _safe_id(call_id: str) -> str:
    """Another provider's ids may hold characters that this API refuses."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", call_id)


class _MessagesReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}
        self._deltas: dict[tuple[int, str], list[str]] = {}
        self._tokens: Json = {}
        self._ending: Json = {}

    def feed(self, event: Json) -> str:
        match event["type"]:
            case "message_start":
                self.model = event["message"].get("model")
                self._count(event["message"].get("usage"))
            case "content_block_start":
                block = self._blocks[event["index"]] = _without_nulls(event["content_block"])
                return str(block.get("text", ""))
            case "content_block_delta" if field := _DELTA_FIELDS.get(event["delta"]["type"]):
                piece: str = event["delta"][field]
                self._deltas.setdefault((event["index"], field), []).append(piece)
                return piece if field == "text" else ""
            case "message_delta":
                self._ending |= _without_nulls(event["delta"])
                self._count(event.get("usage"))
            case "message_stop" if "stop_reason" in self._ending:
                self._finish(self._ending["stop_reason"])
        return ""

    def _finish(self, reason: str) -> None:
        if reason in _FAILED_STOPS:
            raise StreamError({"code": reason})
        for (index, field), pieces in self._deltas.items():
            block = self._blocks[index]
            block[field] = block.get(field, "") + "".join(pieces)
        self._deltas.clear()
        self.stop = _STOPS.get(reason, "end")
        if self.stop in ("length", "refusal"):
            details = self._ending.get("stop_details", {})
            parts = filter(None, (details.get("category"), details.get("explanation")))
            self.detail = ": ".join(parts) or reason

    def _count(self, counts: Json | None) -> None:
        self._tokens |= _without_nulls(counts)
        read = self._tokens.get("cache_read_input_tokens", 0)
        written = self._tokens.get("cache_creation_input_tokens", 0)
        self.usage = Usage(
            input_tokens=self._tokens.get("input_tokens", 0) + read + written,
            output_tokens=self._tokens.get("output_tokens", 0),
            cache_read_tokens=read,
            cache_write_tokens=written,
        )

    def text(self) -> str:
        return "".join(block["text"] for block in self._blocks.values() if block["type"] == "text")

    def raw_calls(self) -> list[RawCall]:
        uses = (block for block in self._blocks.values() if block["type"] == "tool_use")
        return [_member_call(use) if _is_member(use) else _raw_call(use) for use in uses]

    def native_items(self, calls: Sequence[ToolCall]) -> list[Json]:
        checked = iter(calls)
        content = []
        for block in self._blocks.values():
            if block["type"] == "tool_use":
                use = _tool_use(next(checked))
                if _is_member(block):
                    use |= {"name": block["name"], "input": checked_arguments(_raw_call(block))[0]}
                block = block | use
                block.pop("partial_json", None)
            if block["type"] != "text" or block["text"].strip():
                content.append(block)
        # Thinking that led to nothing cannot be sent back, and a cut block has no signature.
        while self.stop != "pause" and content and content[-1]["type"].endswith("thinking"):
            content.pop()
        return [{"role": "assistant", "content": content}] if content else []


def _raw_call(block: Json) -> RawCall:
    arguments = block.get("partial_json") or json.dumps(block.get("input", {}))
    return RawCall(block.get("id", ""), block.get("name", ""), arguments)


def _member_call(block: Json) -> RawCall:
    given, problem = checked_arguments(raw := _raw_call(block))
    try:
        arguments = {} if problem else computer.our_arguments(raw.name, given)
    except ValueError as error:
        arguments, problem = {}, str(error)
    return RawCall(raw.id, COMPUTER, json.dumps(arguments), problem)


def _without_nulls(fields: Json | None) -> Json:
    return {name: value for name, value in (fields or {}).items() if value is not None}
