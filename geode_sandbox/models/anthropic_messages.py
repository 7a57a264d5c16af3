"""Anthropic Messages."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial

import anthropic

from geode_sandbox.core.messages import AssistantMessage, ToolCall, ToolResult, Usage
from geode_sandbox.models.adapter import (
    Adapter,
    Reader,
    StreamError,
    nearest_effort,
    or_empty,
    results_of,
    texts_of,
)
from geode_sandbox.models.base import Request, Stop
from geode_sandbox.models.calls import RawCall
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
            History(endpoint.provider.name, _user_items, _assistant_items),
        )

    def _body(self, request: Request) -> bytes:
        model = self._endpoint.model
        # The top-level mark follows the newest message. The one on `system` outlives a compaction.
        fields: Json = {"model": model, "stream": True, "cache_control": _CACHE}
        fields |= _model_options(model, request)
        if request.system.strip():
            fields["system"] = [_text(request.system) | {"cache_control": _CACHE}]
        if request.tools:
            fields["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in request.tools
            ]
            if not request.allow_tools:
                fields["tool_choice"] = {"type": "none"}
        if request.json_schema is not None:
            output_format = {"type": "json_schema", "schema": request.json_schema}
            fields.setdefault("output_config", {})["format"] = output_format
        return self._history.body(fields, "messages", [], request.messages)

    def _reader(self) -> Reader:
        return _MessagesReader()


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


def _user_items(side: UserSide) -> Iterator[Json]:
    if content := [*map(_tool_result, results_of(side)), *map(_text, texts_of(side))]:
        yield {"role": "user", "content": content}


def _assistant_items(message: AssistantMessage) -> Iterator[Json]:
    content = [_text(message.text)] if message.text.strip() or not message.calls else []
    yield {"role": "assistant", "content": content + [_tool_use(call) for call in message.calls]}


def _text(text: str) -> Json:
    return {"type": "text", "text": or_empty(text)}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": _safe_id(call.id), "name": call.name, "input": call.arguments}


def _tool_result(result: ToolResult) -> Json:
    images = [
        {"type": "image", "source": {"type": "base64", "media_type": i.media_type, "data": i.data}}
        for i in result.images
    ]
    return {
        "type": "tool_result",
        "tool_use_id": _safe_id(result.call_id),
        "content": [_text(result.text), *images] if images else or_empty(result.text),
        "is_error": result.is_error,
    }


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
                self._tokens |= _without_nulls(event["message"].get("usage"))
            case "content_block_start":
                block = self._blocks[event["index"]] = _without_nulls(event["content_block"])
                return str(block.get("text", ""))
            case "content_block_delta" if field := _DELTA_FIELDS.get(event["delta"]["type"]):
                piece: str = event["delta"][field]
                self._deltas.setdefault((event["index"], field), []).append(piece)
                return piece if field == "text" else ""
            case "message_delta":
                self._ending |= _without_nulls(event["delta"])
                self._tokens |= _without_nulls(event.get("usage"))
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
        return [
            RawCall(
                block.get("id", ""),
                block.get("name", ""),
                block.get("partial_json") or json.dumps(block.get("input", {})),
            )
            for block in self._blocks.values()
            if block["type"] == "tool_use"
        ]

    def native_items(self, calls: Sequence[ToolCall]) -> list[Json]:
        checked = iter(calls)
        content = []
        for block in self._blocks.values():
            if block["type"] == "tool_use":
                block = block | _tool_use(next(checked))
                block.pop("partial_json", None)
            if block["type"] != "text" or block["text"].strip():
                content.append(block)
        # Thinking that led to nothing cannot be sent back, and a cut block has no signature.
        while self.stop != "pause" and content and content[-1]["type"].endswith("thinking"):
            content.pop()
        return [{"role": "assistant", "content": content}] if content else []


def _without_nulls(fields: Json | None) -> Json:
    return {name: value for name, value in (fields or {}).items() if value is not None}
