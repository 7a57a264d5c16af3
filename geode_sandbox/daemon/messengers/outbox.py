"""Posting. A text is stored first, and goes out in order despite rate limits, drops and crashes."""

import asyncio
import hashlib
from collections.abc import Mapping

from geode_sandbox.core.errors import GeodeError
from geode_sandbox.core.redaction import Redactor
from geode_sandbox.core.text import cut, printable
from geode_sandbox.daemon.logs import log, log_failure
from geode_sandbox.daemon.messengers.mail import Letter, Mail
from geode_sandbox.daemon.messengers.platform import (
    Place,
    Platform,
    Post,
    RateLimited,
    Undeliverable,
)
from geode_sandbox.daemon.messengers.retrying import described, pauses
from geode_sandbox.daemon.messengers.splitting import split

MAX_TEXT = 40_000

_LAST_POSTS_SECONDS = 5


class Outbox:
    def __init__(self, mail: Mail, platforms: Mapping[str, Platform], redactor: Redactor) -> None:
        self._mail, self._platforms, self._redactor = mail, platforms, redactor
        self._senders: dict[Place, asyncio.Task[None]] = {}
        self._untried: set[str] = set()
        """The keys of letters of which no post can be out yet."""

    def post(self, key: str, place: Place, text: str) -> None:
        """It posts once for each key."""
        platform = self._platforms[place.platform]
        # In this order: a control code or a cut inside a secret would hide it from the redactor.
        text = cut(self._redactor.text(printable(text)), MAX_TEXT)
        if posts := split(text, platform.limit, platform.size):
            if self._mail.put(key, place, posts):
                self._untried.add(key)
            self.wake(place)

    def wake(self, place: Place) -> None:
        if place not in self._senders:
            self._senders[place] = asyncio.create_task(self._empty(place))

    async def close(self) -> None:
        """What is not out by then goes after the next start."""
        if senders := list(self._senders.values()):
            await asyncio.wait(senders, timeout=_LAST_POSTS_SECONDS)
            for sender in senders:
                sender.cancel()
            await asyncio.wait(senders)

    async def _empty(self, place: Place) -> None:
        try:
            while letter := self._mail.next_for(place):
                try:
                    await self._send_letter(place, letter)
                except Undeliverable as error:
                    # The rest goes too: nobody must approve a call of which a part is missing.
                    self._mail.advance(letter, len(letter.posts))
                    log_failure("post_refused", error, **place._asdict())
        except GeodeError as error:
            log_failure("post_failed", error, **place._asdict())
        finally:
            del self._senders[place]

    async def _send_letter(self, place: Place, letter: Letter) -> None:
        may_be_out = letter.key not in self._untried
        self._untried.discard(letter.key)
        for number in range(letter.sent, len(letter.posts)):
            key = hashlib.sha256(f"{letter.key}/{number}".encode()).hexdigest()[:25]
            await self._send(Post(place, letter.posts[number], key, letter.at, may_be_out))
            self._mail.advance(letter, number + 1)
            may_be_out = False

    async def _send(self, post: Post) -> None:
        for pause in pauses():
            try:
                await self._platforms[post.place.platform].send(post)
                return
            except Undeliverable:
                raise
            except RateLimited as error:
                pause, why = error.seconds, described(error)
            except Exception as error:  # noqa: BLE001  Each library has its own for a bad network.
                post, why = post._replace(may_be_out=True), described(error)
            log("post_delayed", **post.place._asdict(), seconds=pause, error=why)
            await asyncio.sleep(pause)
