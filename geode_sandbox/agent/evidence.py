"""What a judge is shown of a turn. All of it is untrusted, and each cut is labelled."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.agent.sizes import fair_share
from geode_sandbox.core.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResult,
    ToolResults,
)
from geode_sandbox.core.receipts import PERSONAL_ARGUMENTS, Receipt
from geode_sandbox.core.text import cut, gist, labelled
from geode_sandbox.tools.calls.executor import Executor

_REQUEST = 4000
_CALLS = 12
_ALL_CALLS = 16_000
_FIELD = 6000
_RECEIPTS = 8000
_LISTED_RECEIPTS = 80
_ANSWER = 16_000
_LOOK_BACK = 20
_ANY_LABEL = re.compile(r"<(?=[\s/]{0,9}untrusted_)", re.IGNORECASE)


class Evidence(NamedTuple):
    blocks: dict[str, str]
    has_images: bool
    is_personal: bool

    def text(self, characters: int) -> str:
        """For a judge with a small window, the longest blocks are cut further."""
        share = fair_share(map(len, self.blocks.values()), characters)
        return "\n\n".join(_block(k, cut(text, share)) for k, text in self.blocks.items() if text)


async def gather(conversation: Conversation, executor: Executor, answer: str) -> Evidence:
    turn, log = conversation.state.turn, executor.recorder.log
    pairs: deque[tuple[ToolCall, ToolResult]] = deque(maxlen=_CALLS)
    receipts: deque[Receipt] = deque(maxlen=_LISTED_RECEIPTS)
    calls, is_personal = 0, False
    for call, result in _pairs(conversation.storable(turn.prompt_at)):
        pairs.append((call, result))
        calls, is_personal = calls + 1, is_personal or call.arguments == PERSONAL_ARGUMENTS
    for receipt in log.closed(turn.receipts_before):
        is_personal |= receipt.is_personal
        if receipt.notes or receipt.number > log.count - _CALLS:
            receipts.append(receipt)
    lines = [_receipt(await executor.screen.retold(each)) for each in receipts]
    if unlisted := log.count - turn.receipts_before - len(lines):
        lines.insert(0, f"[{unlisted} other receipts are not shown.]")
    blocks = {
        "earlier_context": cut(_earlier(conversation), _REQUEST),
        "request": cut(conversation.prompt(), _REQUEST),
        "calls": _calls(list(pairs), calls - len(pairs)),
        "receipts": cut("\n".join(lines), _RECEIPTS) or "Nothing was changed.",
        "answer": cut(answer, _ANSWER),
    }
    return Evidence(blocks, any(result.images for _, result in pairs), is_personal)


def _block(name: str, text: str) -> str:
    """Or a result could pass for a block of receipts."""
    return labelled(f"untrusted_{name}", _ANY_LABEL.sub(r"<\\", text))


def _earlier(conversation: Conversation) -> str:
    """A request such as "yes, do that" means nothing without the answer before it."""
    at = conversation.state.turn.prompt_at
    before = reversed(list(conversation.storable(max(0, at - _LOOK_BACK), at)))
    return next((each.text for each in before if isinstance(each, AssistantMessage)), "")


def _pairs(messages: Iterable[Message]) -> Iterator[tuple[ToolCall, ToolResult]]:
    for asked, answered in pairwise(messages):
        if isinstance(asked, AssistantMessage) and isinstance(answered, ToolResults):
            yield from zip(asked.calls, answered.results, strict=True)


def _calls(latest: list[tuple[ToolCall, ToolResult]], earlier: int) -> str:
    """The latest get the most room, since they hold the final checks."""
    shown: list[str] = []
    room = _ALL_CALLS
    for waiting, (call, result) in reversed(list(enumerate(latest))):
        share = min(_FIELD, max(200, (room - 500 * waiting) // 2))
        arguments = cut(json.dumps(call.arguments, ensure_ascii=False), share // 2)
        text = cut(result.text, share) + "\n[An image is not shown.]" * len(result.images)
        outcome = labelled("failure" if result.is_error else "result", text)
        shown.insert(0, f"{labelled('call', f'{call.name} {arguments}')}\n{outcome}")
        room -= len(shown[0])
    if earlier:
        shown.insert(0, f"[{earlier} earlier calls are not shown.]")
    return cut("\n".join(shown), _ALL_CALLS) or "No tool was called."


def _receipt(receipt: Receipt) -> str:
    ending = f"exit {receipt.exit_code}" if receipt.exit_code else receipt.outcome or receipt.state
    notes = cut(" ".join(receipt.notes), 600)
    return f"{receipt.number}. {receipt.tool} {gist(receipt.arguments, 120)}: {ending}. {notes}"
