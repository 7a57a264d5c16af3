"""The connections that a container asks for, each on the receipt of the call that was running."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from geode_sandbox.core.receipts import Receipt
from geode_sandbox.core.redaction import Redactor
from geode_sandbox.store.receipts import ReceiptLog

MAX_ENTRIES = 1000

UNRECORDED = {"host": "*", "port": 0, "allowed": True, "recorded": False}
"""What a receipt says where the network is open, and no proxy sees it."""

_OVERFLOW = {
    "host": "*",
    "port": 0,
    "allowed": False,
    "reason": f"one call may reach at most {MAX_ENTRIES} different hosts",
}


class TooManyHosts(ConnectionError):
    """A connection that cannot be put on record is not made."""


class Traffic:
    def __init__(self, log: ReceiptLog, redactor: Redactor, is_open: bool) -> None:
        self.between_calls: list[dict[str, Any]] = []
        self._log, self._redactor, self._is_open = log, redactor, is_open
        self._receipt: Receipt | None = None

    @contextmanager
    def charged_to(self, receipt: Receipt) -> Iterator[None]:
        if self._is_open:
            receipt.network = [dict(UNRECORDED)]
        self._receipt = receipt
        try:
            yield
        finally:
            self._receipt = None

    def take_between_calls(self) -> list[dict[str, Any]]:
        taken, self.between_calls = self.between_calls, []
        return taken

    def add(self, facts: dict[str, Any]) -> None:
        """Connections that are alike share an entry."""
        facts = self._redactor.data(facts)
        entries = self._receipt.network if self._receipt else self.between_calls
        if _count(entries, facts):
            return
        if len(entries) >= MAX_ENTRIES:
            if not _count(entries, _OVERFLOW):
                entries.append({**_OVERFLOW, "count": 1})
            raise TooManyHosts
        entries.append({**facts, "count": 1})
        if self._receipt and facts["allowed"]:
            # On the disk before a byte is sent, so that a crash cannot hide where data went.
            self._log.open(self._receipt, "dispatched")


def _count(entries: list[dict[str, Any]], facts: dict[str, Any]) -> bool:
    for entry in entries:
        if entry["host"] == facts["host"] and entry == {**facts, "count": entry["count"]}:
            entry["count"] += 1
            return True
    return False
