"""Keeping known secret values out of results and records."""

from collections.abc import Iterable
from typing import Any

MARKER = "[redacted]"

# Replacing a shorter value would spoil ordinary text, and so give the value away.
_SHORTEST = 8


class Redactor:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values = sorted({v for v in values if len(v) >= _SHORTEST}, key=len, reverse=True)

    def text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MARKER)
        return text

    def data(self, value: Any) -> Any:
        """Any JSON value."""
        if not self._values:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.data(key): self.data(each) for key, each in value.items()}
        return [self.data(each) for each in value] if isinstance(value, list | tuple) else value
