"""Mocks of Chat Completions: a local server with no key, Z.ai and OpenRouter."""

import json

from tests.mocks.server import MockServer, argument_text, pieces, require, token_counts

STOPS = {"refusal": "content_filter"}


def chunk(delta=None, finish=None, **fields):
    return {"choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}], **fields}


class MockChat(MockServer):
    spec = "local/mock"
    path = "/chat/completions"
    closing_events = 3

    def results(self, request=-1):
        """The text of every tool result in one request, oldest first."""
        messages = self.requests[request]["messages"]
        return [message["content"] for message in messages if message["role"] == "tool"]

    def check(self, body, headers):
        require(body.get("tools") != [], "tools must not be empty")
        require("tool_choice" not in body or "tools" in body, "tool_choice needs tools")
        waiting, used, previous = [], set(), None
        for message in body["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "a tool message answers no call")
                require(isinstance(message["content"], str), "a tool message holds only text")
                waiting.remove(message["tool_call_id"])
            else:
                require(not waiting, "each tool call needs a tool message next")
                require(message["role"] != previous, "the chat template needs roles to alternate")
                require(message["content"] or message.get("tool_calls"), "an empty message")
            for call in message.get("tool_calls", ()):
                require(call["id"] and call["id"] not in used, "call ids must be unique")
                arguments = json.loads(call["function"]["arguments"])
                require(isinstance(arguments, dict), "arguments are not an object")
                used.add(call["id"])
                waiting.append(call["id"])
            previous = message["role"]
        require(not waiting, "each tool call needs a tool message next")

    def events(self, step, body):
        yield chunk({"role": "assistant", "content": None}, model=body["model"])
        yield from map(chunk, self.reasoning(step.get("thinking", "")))
        for piece in pieces(step.get("text", "")):
            yield chunk({"content": piece})
        for index, call in enumerate(step.get("calls", ())):
            call_id = call.get("id", self.new_id("call", index))
            function = {"name": call["name"], "arguments": ""}
            yield chunk({"tool_calls": [{"index": index, "id": call_id, "function": function}]})
            for piece in pieces(argument_text(call)):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        stop = step.get("stop", "tool_calls" if step.get("calls") else "stop")
        yield chunk(finish=STOPS.get(stop, stop))
        yield {"choices": [], "usage": self.usage(token_counts(step))}
        yield "[DONE]"

    def reasoning(self, text):
        return [{"reasoning_content": piece} for piece in pieces(text)]

    def usage(self, tokens):
        cache = {"cached_tokens": tokens["cache_read"], "cache_write_tokens": tokens["cache_write"]}
        return {
            "prompt_tokens": tokens["input"],
            "completion_tokens": tokens["output"],
            "prompt_tokens_details": cache,
        }

    def error_event(self, error):
        return {"error": error or {"code": 502, "message": "The upstream server failed."}}


class MockZai(MockChat):
    spec = "zai/glm-5.3"
    key_variable = "ZAI_API_KEY"

    def check(self, body, headers):
        super().check(body, headers)
        require(body.get("tool_choice", "auto") == "auto", "tool_choice must be auto")
        require(body.get("reasoning_effort", "max") in ("low", "high", "max"), "unknown effort")
        require(body.get("thinking", {}).get("type") != "disabled", "thinking is always on")
        contents = [message["content"] for message in body["messages"]]
        require(all(isinstance(content, str) for content in contents), "this model reads only text")


class MockOpenRouter(MockChat):
    spec = "openrouter/anthropic/claude-opus-5-5"
    key_variable = "OPENROUTER_API_KEY"
    cost = 0.0125

    def check(self, body, headers):
        super().check(body, headers)
        for message in body["messages"]:
            for detail in message.get("reasoning_details", ()):
                if detail["type"] == "reasoning.text":
                    signed = detail.get("signature") == f"signed {detail.get('text')}"
                    require(signed, "reasoning does not match its signature")

    def reasoning(self, text):
        detail = {"type": "reasoning.text", "index": 0}
        for piece in pieces(text):
            fragment = detail | {"text": piece, "signature": None}
            yield {"reasoning": piece, "reasoning_details": [fragment]}
        if text:
            yield {"reasoning_details": [detail | {"signature": f"signed {text}"}]}

    def usage(self, tokens):
        return super().usage(tokens) | {"cost": self.cost}
