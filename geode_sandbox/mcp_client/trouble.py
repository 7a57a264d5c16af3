"""What a transport knows of why its server fails, which the SDK's own errors do not carry."""

import asyncio

from geode_sandbox.core.text import one_line

_KEPT = 4096


class Trouble:
    def __init__(self) -> None:
        self.what = ""
        """The first thing that ended the connection."""
        self.noise = ""
        """The last line on stdout that was no message."""
        self.over = asyncio.Event()
        """Set when the connection is to end, for a fault or not."""
        self.is_discreet = False
        """It has had personal data, so nothing that it prints may be quoted."""
        self._stderr = b""

    @property
    def is_fatal(self) -> bool:
        return bool(self.what)

    def fatal(self, what: str) -> None:
        self.what = self.what or what
        self.over.set()

    def hear(self, stderr: bytes) -> None:
        self._stderr = (self._stderr + stderr[-_KEPT:])[-_KEPT:]

    def explain(self, what: str) -> str:
        parts = [self.what or what]
        if self.is_discreet:
            return f"{parts[0].rstrip('.')}."
        if last := self._stderr.decode(errors="replace").strip().rpartition("\n")[2]:
            parts.append(f"Its stderr ends: {one_line(last, 300)}")
        if self.noise:
            parts.append(f"Its stdout, which is only for messages, had: {self.noise}")
        return ". ".join(part.rstrip(".") for part in parts) + "."
