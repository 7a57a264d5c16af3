"""Chat Completions requests, for local servers, Z.ai and OpenRouter."""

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
from geode_sandbox.models.base import DEFAULT_OUTPUT_TOKENS, ModelError, Request
from geode_sandbox.models.chat_reader import ChatReader, assistant_item
from geode_sandbox.models.connection import Connection
from geode_sandbox.models.history import History, Json, UserSide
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
        # A local server may make ids that the model's own chat template then refuses.
        is_mistral = self._provider == "local" and _MISTRAL_FAMILY.search(self._endpoint.model)
        return ChatReader(keep_ids=not is_mistral)

    def _repair(self, request: Request, error: ModelError) -> bool:
        if self._sees_images and _CANNOT_SEE.search(str(error)):
            self._sees_images = False
            self._history.reset()
            return True
        return super()._repair(request, error)

    def _round(self, said: Sequence[Json], side: UserSide) -> Iterator[Json]:
        yield from said
        # A tool message holds only text, so its images follow in the user's turn.
        pictures: list[Json] = []
        for result in results_of(side):
            text = flagged_text(result)
            if result.images and self._sees_images:
                pictures.append({"type": "text", "text": f"From tool call {result.call_id}:"})
                urls = map(data_url, result.images)
                pictures += ({"type": "image_url", "image_url": {"url": url}} for url in urls)
            elif result.images:
                text += "\n[An image is left out: this model reads only text.]"
            yield {"role": "tool", "tool_call_id": result.call_id, "content": text}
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
