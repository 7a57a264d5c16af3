"""Reads a Chat Completions stream, which every server writes a little differently."""

import json
import math
from collections.abc import Sequence

from geode_sandbox.core.messages import ToolCall
from geode_sandbox.models.adapter import Reader, StreamError, openai_usage, or_empty
from geode_sandbox.models.base import Stop
from geode_sandbox.models.calls import RawCall
from geode_sandbox.models.history import Json

_STOPS: dict[str, Stop] = {"length": "length", "content_filter": "refusal", "sensitive": "refusal"}
_FAILED_STOPS = ("error", "abort", "network_error", "model_context_window_exceeded")
_OPEN, _CLOSE = "<think>", "</think>"


def assistant_item(text: str, calls: Sequence[ToolCall]) -> Json:
    if not calls:
        return {"role": "assistant", "content": or_empty(text)}
    tool_calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            },
        }
        for call in calls
    ]
    return {"role": "assistant", "content": text, "tool_calls": tool_calls}


class ChatReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._content = _Content()
        self._refusal = ""
        self._reasoning: dict[str, str] = {}
        self._details: list[Json] = []
        self._calls: list[RawCall] = []
        self._call_at: dict[int | None, RawCall] = {}

    def feed(self, event: Json) -> str:
        self.model = event.get("model") or self.model
        if usage := event.get("usage"):
            self._read_usage(usage)
        if not event.get("choices"):
            return ""
        choice = event["choices"][0]
        delta = choice.get("delta") or {}
        self._refusal += delta.get("refusal") or ""
        for field in ("reasoning_content", "reasoning"):
            if delta.get(field):
                self._reasoning[field] = self._reasoning.get(field, "") + delta[field]
        for fragment in delta.get("reasoning_details") or ():
            self._read_detail(fragment)
        for fragment in delta.get("tool_calls") or ():
            self._read_call(fragment)
        if reason := choice.get("finish_reason"):
            self._finish(reason, choice)
        return self._content.add(delta.get("content") or "", last=bool(reason))

    def _finish(self, reason: str, choice: Json) -> None:
        if reason in _FAILED_STOPS:
            raise StreamError(choice.get("error") or {"code": reason})
        self.stop = "refusal" if self._refusal else _STOPS.get(reason, "end")
        if self.stop != "end":
            self.detail = self._refusal or reason

    def _read_usage(self, usage: Json) -> None:
        self.usage = openai_usage(usage, "prompt", "completion")
        if isinstance(cost := usage.get("cost"), int | float) and 0 <= cost < math.inf:
            self.cost_usd = float(cost)

    def _read_detail(self, fragment: Json) -> None:
        """OpenRouter streams each reasoning block in fragments, and wants it back whole."""
        fragment = {name: value for name, value in fragment.items() if value not in (None, "")}
        last = self._details[-1] if self._details else {}
        continues = all(last.get(field) == fragment.get(field) for field in ("type", "index"))
        is_sealed = "data" in last or ("signature" in last and "text" in fragment)
        if not last or not continues or is_sealed:
            self._details.append(fragment)
            return
        for name, value in fragment.items():
            last[name] = last.get(name, "") + value if name in ("text", "summary") else value

    def _read_call(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        call_id, name = str(fragment.get("id") or ""), function.get("name") or ""
        arguments = function.get("arguments")
        call = self._call_at.get(fragment.get("index"))
        if call is None or _starts_another(call, call_id, name):
            call = RawCall()
            self._calls.append(call)
        # A fragment with no index goes on with the call that was last written to.
        self._call_at[fragment.get("index")] = self._call_at[None] = call
        call.id, call.name = call.id or call_id, call.name or name
        if arguments is not None:
            call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def text(self) -> str:
        return self._content.answer

    def raw_calls(self) -> list[RawCall]:
        return self._calls

    def native_items(self, calls: Sequence[ToolCall]) -> list[Json]:
        reasoning = {"reasoning_details": self._details} if self._details else self._reasoning
        return [assistant_item(self._content.whole, calls) | reasoning]


def _starts_another(call: RawCall, call_id: str, name: str) -> bool:
    """Neither `index` nor `id` can be trusted to change between two calls."""
    if call_id and call.id and call_id != call.id:
        return True
    return bool(name and call.name) and (name != call.name or _is_json(call.arguments))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class _Content:
    """A reply's content, where some servers leave the reasoning, in a leading `<think>` tag."""

    def __init__(self) -> None:
        self.whole = ""
        self.answer = ""

    def add(self, piece: str, *, last: bool) -> str:
        """Return the part of the answer that is now certain."""
        self.whole += piece
        if not self.answer:
            piece = self._first_words(last)
        self.answer += piece
        return piece

    def _first_words(self, last: bool) -> str:
        start = self.whole.lstrip()
        if start.startswith(_OPEN):
            return start.partition(_CLOSE)[2].lstrip()
        return "" if _OPEN.startswith(start) and not last else self.whole
