"""What a judge is shown of a turn. All of it is untrusted, and each cut is labelled."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.core.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResult,
    ToolResults,
    UserMessage,
)
from geode_sandbox.core.receipts import PERSONAL, Receipt
from geode_sandbox.core.text import cut, gist, labelled
from geode_sandbox.store.receipts import ReceiptLog

_REQUEST = 4000
_CALLS = 12
_ALL_CALLS = 16_000
_FIELD = 6000
_RECEIPTS = 8000
_ANSWER = 16_000
_ANY_LABEL = re.compile(r"<(?=[\s/]{0,9}untrusted_)", re.IGNORECASE)


class Evidence(NamedTuple):
    text: str
    has_images: bool
    is_personal: bool


def gather(conversation: Conversation, log: ReceiptLog, answer: str) -> Evidence:
    turn = conversation.state.turn
    prompt, *messages = conversation.storable(turn.prompt_at)
    pairs = _pairs(messages)
    receipts = list(log.closed(turn.receipts_before))
    blocks = {
        "earlier_context": cut(_earlier(conversation), _REQUEST),
        "request": cut(prompt.text if isinstance(prompt, UserMessage) else "", _REQUEST),
        "calls": _calls(pairs),
        "receipts": cut("\n".join(map(_receipt, receipts)), _RECEIPTS) or "Nothing was changed.",
        "answer": cut(answer, _ANSWER),
    }
    text = "\n\n".join(_block(name, text) for name, text in blocks.items() if text)
    has_images = any(result.images for _, result in pairs[-_CALLS:])
    is_personal = any(result.text == PERSONAL for _, result in pairs)
    return Evidence(text, has_images, is_personal or any(each.is_personal for each in receipts))


def _block(name: str, text: str) -> str:
    """Or a result could pass for a block of receipts."""
    return labelled(f"untrusted_{name}", _ANY_LABEL.sub(r"<\\", text))


def _earlier(conversation: Conversation) -> str:
    """A request such as "yes, do that" means nothing without the answer before it."""
    before = reversed(conversation.messages[: conversation.state.turn.prompt_at])
    return next((each.text for each in before if isinstance(each, AssistantMessage)), "")


def _pairs(messages: Sequence[Message]) -> list[tuple[ToolCall, ToolResult]]:
    calls = (c for each in messages if isinstance(each, AssistantMessage) for c in each.calls)
    results = (r for each in messages if isinstance(each, ToolResults) for r in each.results)
    return list(zip(calls, results, strict=False))


def _calls(pairs: list[tuple[ToolCall, ToolResult]]) -> str:
    """The latest get the most room, since they hold the final checks."""
    shown: list[str] = []
    room, latest = _ALL_CALLS, pairs[-_CALLS:]
    for waiting, (call, result) in reversed(list(enumerate(latest))):
        share = min(_FIELD, max(200, (room - 500 * waiting) // 2))
        arguments = cut(json.dumps(call.arguments, ensure_ascii=False), share // 2)
        text = cut(result.text, share) + "\n[An image is not shown.]" * len(result.images)
        outcome = labelled("failure" if result.is_error else "result", text)
        shown.insert(0, f"{labelled('call', f'{call.name} {arguments}')}\n{outcome}")
        room -= len(shown[0])
    if len(pairs) > _CALLS:
        shown.insert(0, f"[{len(pairs) - _CALLS} earlier calls are not shown.]")
    return cut("\n".join(shown), _ALL_CALLS) or "No tool was called."


def _receipt(receipt: Receipt) -> str:
    ending = f"exit {receipt.exit_code}" if receipt.exit_code else receipt.outcome or receipt.state
    notes = cut(" ".join(receipt.notes), 600)
    return f"{receipt.number}. {receipt.tool} {gist(receipt.arguments, 120)}: {ending}. {notes}"
