"""Cutting a long text into posts, at the ends of lines where it can."""

import re
from bisect import bisect_right
from collections.abc import Callable

_FENCE = re.compile(r"^ {0,3}(```[\w+#-]{0,20})[^`\n]*$", re.MULTILINE)
_CLOSING = "\n```"


def split(text: str, limit: int, size: Callable[[str], int] = len) -> list[str]:
    """A code block that a cut falls in is closed before it, and opened again after it."""
    posts, at, fence = [], 0, ""
    while at < len(text):
        opening, rest = fence and f"{fence}\n", text[at : at + limit + 1]
        is_last = size(opening + rest) <= limit
        piece = rest if is_last else _head(rest, limit - size(opening + _CLOSING), size)
        for found in _FENCE.findall(piece):
            fence = "" if fence else found
        at += len(piece)
        if piece.strip():  # Every service refuses a blank post.
            closing = _CLOSING if fence and not is_last else ""
            posts.append(opening + piece.removesuffix("\n") + closing)
    return posts


def _head(text: str, room: int, size: Callable[[str], int]) -> str:
    most = bisect_right(range(1, len(text) + 1), room, key=lambda end: size(text[:end]))
    for gap in ("\n", " "):
        if (end := text.rfind(gap, most // 2, most)) >= 0:
            return text[: end + 1]
    return text[:most]
