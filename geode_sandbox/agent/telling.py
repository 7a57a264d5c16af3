"""What the model is told about its calls, and about changes that it did not see."""

import base64
from collections.abc import Iterable

from geode_sandbox.core.messages import Image, ToolCall, ToolResult
from geode_sandbox.core.receipts import BACKGROUND, Receipt
from geode_sandbox.core.results import CallResult
from geode_sandbox.core.text import one_line
from geode_sandbox.tools.notes import BETWEEN_CALLS

INTERRUPTED = (
    "The session was interrupted during this call. It ran once, and its changes are still in place."
)
NO_RESULT = CallResult(
    "error", "The session was interrupted before this call had a result. It changed nothing."
)

_MAX_RECEIPTS = 20
_ACTS = {
    BACKGROUND: "Between calls",
    "undo": "The user ran undo, which put workspace files back as they were earlier",
    "shell": "The user worked in a terminal",
    "check": "The check ran",
    "settle": "The user settled an uncertain call",
    "fork": "This session was forked",
    "rebuild": "The container was replaced",
}


def tool_result(call: ToolCall, result: CallResult) -> ToolResult:
    lines = [f"Exit code {result.exit_code}."] if result.exit_code else []
    notes = "".join(f"\n[{line}]" for line in (*lines, *result.notes))
    text = (result.output.removesuffix("\n") + notes).removeprefix("\n") if notes else result.output
    return ToolResult(
        call_id=call.id,
        text=text or "[No output.]",
        is_error=result.status != "ok",
        images=tuple(map(_image, result.images)),
    )


def news(receipts: Iterable[Receipt], notes: list[str]) -> str:
    """Empty where there is nothing to tell."""
    lines = [_line(each) for each in receipts if each.notes]
    if (extra := len(lines) - _MAX_RECEIPTS) > 0:
        lines[:extra] = [f"{extra} earlier events are left out."]
    lines += [note for note in notes if not note.startswith(BETWEEN_CALLS)]
    heading = "This happened while you were away, and its changes are still in place:"
    return "\n- ".join([heading, *lines]) if lines else ""


def _line(receipt: Receipt) -> str:
    act = (
        _ACTS.get(receipt.tool)
        or f"The user ran {receipt.tool} {one_line(str(receipt.arguments), 200)}"
    )
    return f"Receipt {receipt.number}. {act}. {' '.join(receipt.notes)}"


def _image(data: bytes) -> Image:
    media_type = "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"
    return Image(media_type=media_type, data=base64.b64encode(data).decode())
