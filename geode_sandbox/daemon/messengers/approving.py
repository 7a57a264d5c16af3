"""Asking a channel's approvers in the thread. They answer with a message."""

import os
import re
from collections.abc import Callable
from typing import Any

from geode_sandbox.config.channels import Channel
from geode_sandbox.daemon.approvals import Way
from geode_sandbox.daemon.daemon import Daemon
from geode_sandbox.daemon.errors import NotFound
from geode_sandbox.daemon.logs import log
from geode_sandbox.daemon.messengers import wording
from geode_sandbox.daemon.messengers.platform import Message, Place
from geode_sandbox.tools.calls.approvals import Answer, Question

MAX_QUESTION = 8000

# With a slash, it reaches a Telegram bot that is in privacy mode.
_VERDICT = re.compile(r"[\"“]?/?(approve|deny)\s+([0-9a-f]{6})[\"”]?\.?")


def verdict_in(text: str) -> re.Match[str] | None:
    return _VERDICT.fullmatch(text.strip().lower())


class Approving:
    def __init__(self, daemon: Daemon, post: Callable[[str, Place, str], None]) -> None:
        self._daemon, self._post = daemon, post
        self._waiting: dict[tuple[Place, str], str] = {}

    async def ask(self, place: Place, question: Question) -> Answer:
        """Those whom `daemon.approvers` names may answer as well."""
        hosting, doors = self._daemon.hosting, self._daemon.settings.approvers
        code = os.urandom(3).hex()
        text = wording.asking(question, code)
        is_shown = len(text) <= MAX_QUESTION and not question.is_personal
        self._post(
            f"question/{code}/{question.id}",
            place,
            text if is_shown else wording.not_shown(question),
        )
        if not is_shown and not doors:
            return "no"

        def publish(kind: str, details: dict[str, Any]) -> None:
            hosting.feeds.publish(place.session, kind, details)

        self._waiting[place, code] = question.id
        try:
            allowed: list[Way] = [*doors, "thread"] if is_shown else [*doors]
            return await hosting.desk.ask(place.session, allowed, publish, question)
        finally:
            del self._waiting[place, code]

    def answer(self, message: Message, channel: Channel, verdict: re.Match[str]) -> str:
        """Gives the reply. There is no "always": the thread's next sender may be anyone."""
        if message.sender not in channel.approvers:
            return wording.NOT_AN_APPROVER
        approval = self._waiting.get((message.place, verdict[2]), "")
        answer: Answer = "once" if verdict[1] == "approve" else "no"
        try:
            self._daemon.hosting.desk.answer(approval, answer, "thread")
        except NotFound:
            return wording.NOT_WAITING
        facts = {"session": message.place.session, "approval": approval, "answer": answer}
        log("approval_answered", **facts, sender=message.sender)
        return "Approved." if answer == "once" else "Denied."
