"""Asking a person about a call. With nobody to ask, the answer is no."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from geode_sandbox.store.journal import Journal

Answer = Literal["once", "always", "no"]

WAIT_SECONDS = 120
_NOES_TO_DENY = 3


@dataclass(frozen=True)
class Question:
    tool: str
    arguments: dict[str, Any]
    """Final: the call runs with exactly these."""
    reason: str


Approver = Callable[[Question], Awaitable[Answer]]


class Approvals:
    def __init__(
        self, approver: Approver | None, journal: Journal, wait_seconds: float = WAIT_SECONDS
    ) -> None:
        self._approver, self._journal, self._wait_seconds = approver, journal, wait_seconds
        self._one_at_a_time = asyncio.Lock()
        self._always: set[str] = set()
        self._noes: Counter[str] = Counter()

    async def refusal(self, question: Question, *, each_time: bool = False) -> str | None:
        """Why the call is not approved, or None where it is."""
        async with self._one_at_a_time:
            if question.tool in self._always and not each_time:
                return None
            refusal = await self._ask(question)
        summary = f"{question.tool}: {refusal or 'approved'}"
        self._journal.attest("approval", summary, **vars(question), approved=refusal is None)
        return refusal

    async def _ask(self, question: Question) -> str | None:
        if self._approver is None:
            return "there is nobody to ask"
        if self._noes[question.tool] >= _NOES_TO_DENY:
            return f"the user refused it {_NOES_TO_DENY} times in a row"
        answer = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._wait_seconds) as wait:
                answer = await self._approver(question)
        # An approver can catch the cancel, and answer late.
        if wait.expired():
            self._noes[question.tool] += 1
            return f"the request expired unanswered after {self._wait_seconds:g} s"
        if answer not in ("once", "always"):
            self._noes[question.tool] += 1
            return "the user said no"
        self._noes[question.tool] = 0
        if answer == "always":
            self._always.add(question.tool)
        return None
