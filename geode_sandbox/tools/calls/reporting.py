"""Telling the timeline, the observers and the user's screen of a call."""

import re
from dataclasses import replace
from typing import Any

from geode_sandbox.core.events import CallEnded, CallStarted, Observer
from geode_sandbox.core.receipts import PERSONAL
from geode_sandbox.core.redaction import Redactor
from geode_sandbox.core.results import CallResult
from geode_sandbox.core.text import cut
from geode_sandbox.guest.places import SCRATCH
from geode_sandbox.store.journal import Journal
from geode_sandbox.tools.calls.call import Call

_MAX_RECORDED_ARGUMENT = 16 * 1024
_SPILL = re.compile(rf"bytes were cut here[^\n]* ({re.escape(SCRATCH)}/[\w/-]+)")


class Reporter:
    def __init__(self, journal: Journal, redactor: Redactor, observer: Observer | None) -> None:
        self._journal, self._redactor, self._observer = journal, redactor, observer

    def recorded(self, call: Call, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as a store may have them."""
        return {
            name: cut(value, _MAX_RECORDED_ARGUMENT) if isinstance(value, str) else value
            for name, value in self._redactor.data(call.shown(arguments)).items()
        }

    def started(self, call: Call) -> None:
        if self._observer or self._journal.listener:
            arguments = self.recorded(call, call.final_arguments)
            self._journal.announce("tool_started", tool=call.name, arguments=arguments, **call.ids)
            if self._observer:
                self._observer(CallStarted(call.name, arguments))

    def ended(
        self, call: Call, arguments: dict[str, Any], result: CallResult, seconds: float
    ) -> None:
        receipt = result.receipt
        arguments = receipt.arguments if receipt else self.recorded(call, arguments)
        # A daemon passes events on to its clients, so they are held to the rule for stores.
        if call.is_personal and result.error_type != "approval_denied":
            unread = receipt and replace(receipt, output=PERSONAL)
            result = replace(result, output=PERSONAL, images=[], receipt=unread)
        self._journal.note(
            "call",
            tool=call.name,
            arguments=arguments,
            status=result.status,
            error_type=result.error_type,
            seconds=seconds,
            receipt=receipt and receipt.number,
            output=None if receipt else cut(result.output, 2000),
            **call.ids,
        )
        if self._journal.listener and (spill := _SPILL.search(result.output)):
            self._journal.announce("result_offloaded", path=spill[1], **call.ids)
        if self._observer:
            self._observer(CallEnded(call.name, arguments, result, seconds))
