"""The connections that a container asks for, each on the receipt of the call that was running."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from geode_sandbox.core.errors import StorageError
from geode_sandbox.core.receipts import BACKGROUND, Receipt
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
        self.between_calls: Receipt | None = None
        self._log, self._redactor, self._is_open = log, redactor, is_open
        self._receipt: Receipt | None = None

    @contextmanager
    def charged_to(self, receipt: Receipt) -> Iterator[None]:
        if self._is_open:
            receipt.network = [dict(UNRECORDED)]
            self._write_down(receipt)
        self._receipt = receipt
        try:
            yield
        finally:
            self._receipt = None

    def take_between_calls(self) -> Receipt:
        """The receipt for all that has happened since the last call, for the caller to close."""
        taken, self.between_calls = self._background(), None
        return taken

    def add(self, facts: dict[str, Any]) -> None:
        """Connections that are alike share an entry."""
        facts = self._redactor.data(facts)
        receipt = self._receipt or self._background()
        if _count(receipt.network, facts):
            return
        if len(receipt.network) < MAX_ENTRIES:
            self._append(receipt, facts)
            return
        if not _count(receipt.network, _OVERFLOW):
            self._append(receipt, _OVERFLOW)
        raise TooManyHosts

    def _background(self) -> Receipt:
        self.between_calls = self.between_calls or Receipt(tool=BACKGROUND, outcome="ok")
        return self.between_calls

    def _write_down(self, receipt: Receipt) -> None:
        self._log.open(receipt, "dispatched" if receipt.state == "dispatched" else "prepared")

    def _append(self, receipt: Receipt, facts: dict[str, Any]) -> None:
        """On the disk before a byte is sent, so that a crash cannot hide where data went."""
        receipt.network.append({**facts, "count": 1})
        try:
            self._write_down(receipt)
        except StorageError:
            receipt.network.pop()  # Or the next try would pass as one that is on record.
            raise


def _count(entries: list[dict[str, Any]], facts: dict[str, Any]) -> bool:
    for entry in entries:
        if entry["host"] == facts["host"] and entry == {**facts, "count": entry["count"]}:
            entry["count"] += 1
            return True
    return False
