"""From a message to a turn, and from its result to a reply. It is the same for every service."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial

from geode_sandbox.config.channels import Channel
from geode_sandbox.core.errors import GeodeError, UsageError
from geode_sandbox.daemon.daemon import Daemon
from geode_sandbox.daemon.errors import Forbidden, Postponed, Stopping
from geode_sandbox.daemon.logs import hide, log, log_failure
from geode_sandbox.daemon.messengers import wording
from geode_sandbox.daemon.messengers.approving import Approving, verdict_in
from geode_sandbox.daemon.messengers.connecting import listening, load_platform, tokens_for
from geode_sandbox.daemon.messengers.mail import Mail, Taken, key_of
from geode_sandbox.daemon.messengers.outbox import Outbox
from geode_sandbox.daemon.messengers.platform import Message, Place
from geode_sandbox.daemon.outcomes import Outcome
from geode_sandbox.daemon.requests import TurnRequest
from geode_sandbox.supervisor.session_secrets import opened_secrets, redactor_for, sealed_secrets
from geode_sandbox.tools.calls.approvals import Approver

MAX_MESSAGE = 64 * 1024

_SWEEP_SECONDS = 3600


class Switchboard:
    def __init__(self, daemon: Daemon) -> None:
        """Raises `UsageError` for a wrong channel, and for a token or library that is missing."""
        self._daemon, self._channels = daemon, daemon.settings.channels
        self._names = _checked_channels(daemon)
        used = sorted({channel.platform for channel in self._channels.values()})
        tokens, urls = tokens_for(used), daemon.settings.messenger_urls
        _keep_out_of_containers(tokens, daemon)
        hide(tokens.values())
        self._platforms = {str(name): load_platform(name, tokens, urls.get(name)) for name in used}
        self._mail = Mail(daemon.ledger.state)
        policy = daemon.terms.policy
        secrets = opened_secrets(policy, sealed_secrets(policy, {}))
        redactor = redactor_for(secrets).knowing(tokens.values())
        self._outbox = Outbox(self._mail, self._platforms, redactor)
        self._approving = Approving(daemon, self._outbox.post)
        self._answering: set[asyncio.Task[None]] = set()
        daemon.hosting.approver_for = self._approver_for

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Within `Daemon.running`. It first takes up what the last run left."""
        self._mail.sweep()
        for taken in self._mail.unanswered():
            self._begin(taken)
        sweeping = asyncio.create_task(self._sweep())
        try:
            async with listening(self._platforms, self.receive):
                for place in filter(self._channel_at, self._mail.places_with_post()):
                    self._outbox.wake(place)
                try:
                    yield
                finally:
                    await self._outbox.close()
        finally:
            for task in (tasks := [sweeping, *self._answering]):
                task.cancel()
            await asyncio.wait(tasks)

    def receive(self, message: Message) -> None:
        if not (channel := self._channel_hearing(message)) or self._mail.has(message):
            return
        key, place = key_of(message), message.place
        if channel.approvers and (verdict := verdict_in(message.text)):
            self._mail.take(message, for_a_turn=False)
            self._outbox.post(key, place, self._approving.answer(message, channel, verdict))
        elif not channel.hears(message.sender):
            _log_once("the sender is not listed", place.platform, place.channel, message.sender)
        elif not message.text.strip() or (channel.require_mention and not message.mentions_us):
            return
        elif len(message.text.encode(errors="replace")) > MAX_MESSAGE:
            self._reply(key, place, wording.TOO_LONG)
        else:
            self._mail.take(message, for_a_turn=True)
            log("message_taken", session=place.session, message=key, sender=message.sender)
            self._begin(Taken(key, place, message.text.strip()))

    def deliver(self, key: str, name: str, thread: str, text: str) -> None:
        """Post to a channel by its name in config.toml, once for each key."""
        if not (channel := self._channels.get(name)):
            raise UsageError(f"There is no [daemon.channels.{name}] to post to. Add it.")
        self._outbox.post(key, Place(channel.platform, channel.id, thread), text)

    def origin(self, session: str) -> tuple[str, str] | None:
        """The channel's name and the thread, for a session that is a bound thread's."""
        place = self._mail.place_of(session)
        name = place and self._names.get((place.platform, place.channel))
        return (name, place.thread) if place and name else None

    def _channel_at(self, place: Place) -> Channel | None:
        return self._channels.get(self._names.get((place.platform, place.channel), ""))

    def _channel_hearing(self, message: Message) -> Channel | None:
        channel, (platform, id, _) = self._channel_at(message.place), message.place
        if message.is_from_bot:
            return None
        if channel is None:
            return _log_once("the channel is not bound", platform, id, message.sender)
        if not channel.hears(message.sender) and message.sender not in channel.approvers:
            return _log_once("the sender is not listed", platform, id, message.sender)
        return channel

    def _begin(self, taken: Taken) -> None:
        if channel := self._channel_at(taken.place):
            task = asyncio.create_task(self._answer(taken, channel))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, taken: Taken, channel: Channel) -> None:
        """Each step does nothing the second time, so after a crash all are simply taken again."""
        session = taken.place.session
        outcome: Outcome
        try:
            outcome = await self._daemon.turns.run(self._request(taken, channel))
        except (Postponed, Stopping):
            return
        except GeodeError as error:
            log_failure("message_failed", outcome := error, session=session, message=taken.key)
        try:
            self._reply(taken.key, taken.place, wording.reply(outcome, session))
            self._mail.answered(taken.key)
        except GeodeError as error:
            log_failure("post_failed", error, session=session)

    def _request(self, taken: Taken, channel: Channel) -> TurnRequest:
        return TurnRequest(
            session=taken.place.session,
            id=hashlib.sha256(taken.key.encode()).hexdigest()[:16],
            prompt=taken.text,
            lane="messenger",
            tools=self._daemon.terms.still_allowed(channel.tools),
            is_chat=channel.auto_respond,
            time_budget=self._daemon.terms.capped_budget("daemon", channel.time_budget),
            repo=channel.repo,
        )

    def _reply(self, key: str, place: Place, text: str) -> None:
        if (channel := self._channel_at(place)) and channel.auto_respond:
            self._outbox.post(key, place, text)

    def _approver_for(self, session: str) -> Approver | None:
        place = self._mail.place_of(session)
        channel = place and self._channel_at(place)
        if place and channel and channel.approvers:
            return partial(self._approving.ask, place)
        return None

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(GeodeError):  # The daemon's own sweep reports a state folder's faults.
                self._mail.sweep()


def _checked_channels(daemon: Daemon) -> dict[tuple[str, str], str]:
    """Each channel's name, by its platform and id."""
    names: dict[tuple[str, str], str] = {}
    for name, channel in daemon.settings.channels.items():
        if (other := names.setdefault((channel.platform, channel.id), name)) != name:
            raise UsageError(f"daemon.channels.{name} has the same id as {other}. Remove one.")
        try:
            daemon.terms.repo(channel.repo)
            daemon.terms.narrowed(channel.tools)
            daemon.terms.time_budget("daemon", channel.time_budget)
        except Forbidden as error:
            raise UsageError(f"daemon.channels.{name}: {error}") from error
    return names


def _keep_out_of_containers(tokens: dict[str, str], daemon: Daemon) -> None:
    for variable, value in daemon.terms.options.get("env", {}).items():
        if name := next((name for name, token in tokens.items() if token in value), None):
            raise UsageError(
                f"The variable {variable} would put {name} in every container. Remove it from "
                "-e, or from daemon.session.env."
            )


@lru_cache(1024)
def _log_once(reason: str, platform: str, channel: str, sender: str) -> None:
    """It is how an operator learns the ids, and a busy channel must not flood the log."""
    log("message_ignored", reason=reason, platform=platform, channel=channel, sender=sender)
