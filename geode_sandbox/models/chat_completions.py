"""Chat Completions requests, for local servers, Z.ai and OpenRouter."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence

import openai

from geode_sandbox.core.messages import AssistantMessage
from geode_sandbox.models.adapter import (
    Adapter,
    Reader,
    data_url,
    flagged_text,
    nearest_effort,
    results_of,
    texts_of,
)
from geode_sandbox.models.base import DEFAULT_OUTPUT_TOKENS, Request
from geode_sandbox.models.chat_reader import ChatReader, assistant_item
from geode_sandbox.models.connection import Connection
from geode_sandbox.models.history import History, Json, UserSide, encode
from geode_sandbox.models.providers import Endpoint

_GLM_WITHOUT_EFFORT = re.compile(r"glm-(4|5(\.1)?(-|$))")
_MISTRAL_FAMILY = re.compile(r"stral|mixtral", re.IGNORECASE)
_CANNOT_SEE = re.compile(
    r"image input is not supported|support image input|not a multimodal model", re.IGNORECASE
)


class ChatCompletions(Adapter):
    def __init__(self, endpoint: Endpoint) -> None:
        self._provider = endpoint.provider.name
        self._sees_images = self._provider != "zai"
        self._is_mistral = self._provider == "local" and _MISTRAL_FAMILY.search(endpoint.model)
        super().__init__(
            endpoint,
            Connection(openai, openai.AsyncOpenAI, endpoint, "/chat/completions"),
            History(self._provider, self._round, _assistant_items, self._provider == "openrouter"),
        )
        # OpenRouter states the cost in every reply.
        self.priced = self.priced or self._provider == "openrouter"

    def _body(self, request: Request) -> bytes:
        model, system = self._endpoint.model, request.system
        fields: Json = {"model": model, "stream": True}
        if request.tools:
            fields["tools"] = [{"type": "function", "function": dict(t)} for t in request.tools]
            if not request.allow_tools:
                fields["tool_choice"] = "none"
        if request.json_schema is not None:
            schema = {"name": "answer", "schema": request.json_schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
            # Not every server shows the model the schema that it enforces.
            system += (
                f"\n\nAnswer with JSON that fits this schema: {json.dumps(request.json_schema)}"
            )
        _ADJUST[self._provider](fields, request)
        opening = [{"role": "system", "content": system}] if system else []
        return self._history.body(fields, "messages", opening, request.messages)

    def _reader(self) -> Reader:
        return ChatReader()

    def _do_without(self, refusal: str) -> bool:
        if self._sees_images and _CANNOT_SEE.search(refusal):
            self._sees_images = False
            return True
        return False

    def _sent_id(self, call_id: str) -> str:
        """Mistral's templates take nine letters and digits, whichever model made the call."""
        if not self._is_mistral or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(encode(call_id)).hexdigest()[:9]

    def _round(self, said: Sequence[Json], side: UserSide) -> Iterator[Json]:
        for item in said:
            calls = [
                call | {"id": self._sent_id(call["id"])} for call in item.get("tool_calls", ())
            ]
            yield item | {"tool_calls": calls} if calls else item
        # A tool message holds only text, so its images follow in the user's turn.
        pictures: list[Json] = []
        for result in results_of(side):
            text, call_id = flagged_text(result), self._sent_id(result.call_id)
            if result.images and self._sees_images:
                pictures.append({"type": "text", "text": f"From tool call {call_id}:"})
                urls = map(data_url, result.images)
                pictures += ({"type": "image_url", "image_url": {"url": url}} for url in urls)
            elif result.images:
                text += "\n[An image is left out: this model reads only text.]"
            yield {"role": "tool", "tool_call_id": call_id, "content": text}
        words = "\n\n".join(texts_of(side))
        if pictures:
            closing = [{"type": "text", "text": words}] if words else []
            yield {"role": "user", "content": pictures + closing}
        elif words:
            yield {"role": "user", "content": words}


def _assistant_items(message: AssistantMessage) -> list[Json]:
    return [assistant_item(message.text, message.calls)]


def _adjust_for_local(fields: Json, request: Request) -> None:
    fields["stream_options"] = {"include_usage": True}
    # vLLM refuses a limit that does not fit the window, and the default is more than many have.
    if request.max_output_tokens < DEFAULT_OUTPUT_TOKENS:
        fields["max_tokens"] = request.max_output_tokens


def _adjust_for_zai(fields: Json, request: Request) -> None:
    fields["max_tokens"] = min(request.max_output_tokens, 131_072)
    fields["thinking"] = {"type": "enabled", "clear_thinking": False}
    if not _GLM_WITHOUT_EFFORT.match(fields["model"]):
        fields["reasoning_effort"] = nearest_effort(request.effort, ("low", "high", "max"))
    # The only `tool_choice` here is "auto", so calls are forbidden by declaring no tools.
    if fields.pop("tool_choice", None):
        del fields["tools"]
    if "tools" in fields:
        fields["tool_stream"] = True
    if "response_format" in fields:
        fields["response_format"] = {"type": "json_object"}


def _adjust_for_openrouter(fields: Json, request: Request) -> None:
    fields["max_tokens"] = request.max_output_tokens
    effort = nearest_effort(request.effort, ("low", "medium", "high", "xhigh"))
    fields["reasoning"] = {"effort": effort}
    # Claude caches a prompt only when asked to.
    if fields["model"].startswith("anthropic/"):
        fields["cache_control"] = {"type": "ephemeral"}


_ADJUST = {"local": _adjust_for_local, "zai": _adjust_for_zai, "openrouter": _adjust_for_openrouter}
