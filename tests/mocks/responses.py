"""A mock of OpenAI Responses. Every reply of a reasoning model starts with a reasoning item.

A scripted call with `actions`, and perhaps `checks`, is a computer call.
"""

import json
import re

from tests.mocks.server import MockServer, argument_text, pieces, require, token_counts

OUTPUT_FIELDS = {"type", "call_id", "output", "acknowledged_safety_checks", "id", "status"}


class MockResponses(MockServer):
    spec = "openai/gpt-6-sol"
    key_variable = "OPENAI_API_KEY"
    path = "/responses"

    def results(self, request=-1):
        """The text of every tool result in one request, oldest first."""
        items = self.requests[request]["input"]
        outputs = [item["output"] for item in items if item["type"] == "function_call_output"]
        return [
            output if isinstance(output, str) else "".join(part.get("text", "") for part in output)
            for output in outputs
        ]

    def check(self, body, headers):
        require(body.get("store") is False, "the conversation would be stored")
        require("temperature" not in body, "temperature is not supported")
        require(len(body.get("prompt_cache_key", "")) <= 64, "prompt_cache_key is too long")
        require("reasoning" not in body or "gpt-4" not in body["model"], "not a reasoning model")
        for tool in body.get("tools", ()):
            if tool["type"] == "computer":
                require(tool == {"type": "computer"}, "the computer tool has no fields")
                require("gpt-4" not in body["model"], "Tool 'computer' is not supported")
                continue
            require(re.fullmatch(r"[\w-]{1,64}", tool.get("name", ""), re.ASCII), "bad tool name")
            require("strict" in tool, "a tool must state strict")
        items = body["input"]
        for item, following in zip(items, [*items[1:], {}], strict=True):
            _check_item(item, following)
        calls = [item["call_id"] for item in items if item["type"] == "function_call"]
        for name in (item["name"] for item in items if item["type"] == "function_call"):
            require(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII), "a call has a bad name")
        outputs = [item["call_id"] for item in items if item["type"] == "function_call_output"]
        require(len(set(calls)) == len(calls), "call ids must be unique")
        require(sorted(calls) == sorted(outputs), "each function_call needs one output")
        _check_computer_calls(items)

    def events(self, step, body):
        yield {"type": "response.created", "response": {"status": "in_progress"}}
        items = list(self._items(step, body))
        for index, item in enumerate(items):
            begun = {"type": item["type"], "id": item["id"]}
            yield {"type": "response.output_item.added", "output_index": index, "item": begun}
            for part in item.get("content", ()):
                for piece in pieces(part.get("text", "")):
                    yield {"type": "response.output_text.delta", "delta": piece}
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        tokens = token_counts(step)
        cache = {"cached_tokens": tokens["cache_read"], "cache_write_tokens": tokens["cache_write"]}
        usage = {
            "input_tokens": tokens["input"],
            "input_tokens_details": cache,
            "output_tokens": tokens["output"],
        }
        response = {"model": body["model"], "output": items, "usage": usage}
        if step.get("stop") == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
            yield {"type": "response.incomplete", "response": response}
        else:
            yield {"type": "response.completed", "response": response}

    def _items(self, step, body):
        if "reasoning" in body:
            item_id = self.new_id("rs", 0)
            summary = [{"type": "summary_text", "text": step.get("thinking", "")}]
            sealed = f"sealed {item_id}"
            yield {
                "type": "reasoning",
                "id": item_id,
                "summary": summary,
                "encrypted_content": sealed,
            }
        content = [{"type": "output_text", "text": step["text"]}] if step.get("text") else []
        if step.get("stop") == "refusal":
            content.append({"type": "refusal", "refusal": "I cannot help with that."})
        if content:
            yield {
                "type": "message",
                "id": self.new_id("msg", 0),
                "role": "assistant",
                "status": "completed",
                "phase": "commentary" if step.get("calls") else "final_answer",
                "content": content,
            }
        for index, call in enumerate(step.get("calls", ())):
            if "actions" in call:
                yield {
                    "type": "computer_call",
                    "id": self.new_id("cu", index),
                    "call_id": call.get("id", self.new_id("call", index)),
                    "status": "completed",
                    "actions": call["actions"],
                    "pending_safety_checks": call.get("checks", []),
                }
                continue
            yield {
                "type": "function_call",
                "id": self.new_id("fc", index),
                "call_id": call.get("id", self.new_id("call", index)),
                "name": call["name"],
                "arguments": argument_text(call),
            }

    def error_event(self, error):
        error = error or {"code": "server_error", "message": "The server had an error."}
        return {"type": "response.failed", "response": {"status": "failed", "error": error}}


def _check_computer_calls(items):
    calls = [item for item in items if item["type"] == "computer_call"]
    outputs = [item for item in items if item["type"] == "computer_call_output"]
    require(len(calls) == len(outputs), "each computer_call needs one output")
    for call, output in zip(calls, outputs, strict=True):
        require(call["call_id"] == output["call_id"], "an output answers no computer_call")
        require(set(output) <= OUTPUT_FIELDS, "a computer_call_output has no such field")
        require(output["output"]["type"] == "computer_screenshot", "the output is a screenshot")
        require(output["output"]["image_url"].startswith("data:image/"), "the image is missing")
        acknowledged = output.get("acknowledged_safety_checks", [])
        require(acknowledged == call["pending_safety_checks"], "unacknowledged safety check")


def _check_item(item, following):
    require(None not in item.values(), "an item holds a null field")
    match item["type"]:
        case "reasoning":
            require(item.get("encrypted_content") == f"sealed {item['id']}", "unreadable reasoning")
            require(
                following.get("type", "").endswith("_call") or following.get("role") == "assistant",
                "a reasoning item came without the item that followed it",
            )
        case "function_call":
            require(isinstance(json.loads(item["arguments"]), dict), "arguments are not an object")
        case "message":
            require("id" not in item or "phase" in item, "a message lost its phase")
