"""What each chat service must provide, and what it hands over."""

import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple, Protocol

from geode_sandbox.core.errors import GeodeError, UsageError


class Place(NamedTuple):
    platform: str
    channel: str
    thread: str = ""

    @property
    def session(self) -> str:
        return f"{self.platform}-{hashlib.sha256(json.dumps(self).encode()).hexdigest()[:20]}"


class Message(NamedTuple):
    place: Place
    id: str
    """Unique in its channel."""
    sender: str
    text: str
    """As it was typed, less any mention of our bot."""
    is_from_bot: bool
    mentions_us: bool


class Post(NamedTuple):
    place: Place
    text: str
    key: str
    """The same at each try, in 25 characters."""
    written_at: float
    may_be_out: bool
    """An earlier try got no answer, so the service may have taken it."""


Receive = Callable[[Message], None]
"""Once it has returned, the message is on disk, and may be acknowledged."""


class Rejected(UsageError):
    """The service will not let the bot in, until the operator changes something."""


class Undeliverable(GeodeError):
    """The service has refused this post, and would refuse it again."""


class RateLimited(GeodeError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"The service asks for a pause of {seconds:g} s.")
        self.seconds = seconds


class Platform(Protocol):
    """Any error but those above is taken for a passing one, and the call is tried again."""

    limit: int
    """The most that `size` may be for one post."""

    def size(self, text: str) -> int: ...

    async def listen(self, receive: Receive, connected: Callable[[], None]) -> None:
        """Until it is cancelled, or the connection is past what the library can mend."""

    async def send(self, post: Post) -> None:
        """It must notify nobody and preview no link."""


def utf16_size(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def bad_token(service: str, name: str, reason: object) -> Rejected:
    return Rejected(
        f"{service} refused {name} ({reason}). Set that variable to a valid token, or store one "
        f"with `geode-sandbox secret set {name}`."
    )
