"""Keeping known secret values out of results and records."""

import mmap
import re
from collections.abc import Iterable
from typing import Any

MARKER = "[redacted]"

# Replacing a shorter value would spoil ordinary text, and so give the value away.
SHORTEST = 8
_SHORTEST_PIECE = 4
# Where the guest or ripgrep has cut an output, and so perhaps a value.
_CUT = re.compile(r"(\n\[\d+ of \d+ bytes were cut here[^\n]*\n|\n\[Line \d+ is cut| \[\.\.\. )")


class Redactor:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values = sorted({v for v in values if len(v) >= SHORTEST}, key=len, reverse=True)
        self._encoded = [value.encode("utf-8", "surrogateescape") for value in self._values]

    def knowing(self, more: Iterable[str]) -> "Redactor":
        return Redactor([*self._values, *more])

    def text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MARKER)
        if not self._values or len(parts := _CUT.split(text)) == 1:
            return text
        for at in range(1, len(parts), 2):
            for value in self._values:
                if (size := _overlap(parts[at - 1], value)) >= _SHORTEST_PIECE:
                    parts[at - 1] = parts[at - 1][:-size] + MARKER
                if (size := _overlap(value, parts[at + 1])) >= _SHORTEST_PIECE:
                    parts[at + 1] = MARKER + parts[at + 1][size:]
        return "".join(parts)

    def data(self, value: Any) -> Any:
        """Any JSON value."""
        if not self._values:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.data(key): self.data(each) for key, each in value.items()}
        return [self.data(each) for each in value] if isinstance(value, list | tuple) else value

    def finds(self, data: bytes | mmap.mmap) -> bool:
        return any(data.find(value) >= 0 for value in self._encoded)

    def masked(self, data: bytes) -> bytes:
        """The length stays the same, so that whatever frames the bytes stays valid."""
        for value in self._encoded:
            data = data.replace(value, MARKER.encode().ljust(len(value), b"*")[: len(value)])
        return data

    def stream(self) -> "Masking":
        return Masking(self, self._encoded)


class Masking:
    """Masks a stream. It holds back only bytes that could be the start of a value."""

    def __init__(self, redactor: Redactor, values: list[bytes]) -> None:
        self._redactor, self._values = redactor, values
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data = self._redactor.masked(self._held + data)
        ready = len(data) - max((_overlap(data, value) for value in self._values), default=0)
        self._held = data[ready:]
        return data[:ready]

    def finish(self) -> bytes:
        return self._held


def _overlap(first: Any, second: Any) -> int:
    """The longest end of `first` that starts `second`, and is not the whole of `second`."""
    at = max(0, len(first) - len(second) + 1)
    while second and (at := first.find(second[:1], at)) >= 0:
        if second.startswith(first[at:]):
            return len(first) - at
        at += 1
    return 0
