"""messengers.db: the messages that were taken, and the posts that are still to go out.

Texts are encrypted, and are dropped as soon as they have been dealt with. Their ids stay.
"""

import json
import time
from typing import NamedTuple

from geode_sandbox.config.secrets import seal, unseal
from geode_sandbox.daemon.ledger import RESULTS_KEPT_SECONDS
from geode_sandbox.daemon.messengers.platform import Message, Place
from geode_sandbox.store.database import Database
from geode_sandbox.store.state import StateFolder

# Add to its end, and never edit a step that is released.
_MIGRATIONS = [
    """
    CREATE TABLE threads (session TEXT PRIMARY KEY, place TEXT NOT NULL);
    CREATE TABLE inbox (key TEXT PRIMARY KEY, at REAL NOT NULL, place TEXT NOT NULL, text BLOB);
    CREATE TABLE outbox (
        key TEXT PRIMARY KEY, at REAL NOT NULL, place TEXT NOT NULL, posts BLOB,
        sent INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX unsent ON outbox (place) WHERE posts IS NOT NULL
    """
]


class Taken(NamedTuple):
    key: str
    place: Place
    text: str


class Letter(NamedTuple):
    key: str
    at: float
    posts: list[str]
    sent: int


class Mail:
    def __init__(self, state: StateFolder) -> None:
        self._database = Database(state.folder / "messengers.db", _MIGRATIONS, durable=True)

    def has(self, message: Message) -> bool:
        return bool(self._database.query("SELECT 1 FROM inbox WHERE key = ?", key_of(message)))

    def take(self, message: Message, *, for_a_turn: bool) -> None:
        place = json.dumps(message.place)
        text = seal(json.dumps(message.text).encode()) if for_a_turn else None
        with self._database.transaction() as connection:
            row = key_of(message), time.time(), place, text
            connection.execute("INSERT INTO inbox VALUES (?, ?, ?, ?)", row)
            if for_a_turn:
                connection.execute(
                    "REPLACE INTO threads VALUES (?, ?)", (message.place.session, place)
                )

    def answered(self, key: str) -> None:
        self._database.query("UPDATE inbox SET text = NULL WHERE key = ?", key)

    def unanswered(self) -> list[Taken]:
        waiting = "SELECT key, place, text FROM inbox WHERE text IS NOT NULL ORDER BY rowid"
        return [
            Taken(key, _place(place), json.loads(unseal(text, "A stored chat message")))
            for key, place, text in self._database.query(waiting)
        ]

    def place_of(self, session: str) -> Place | None:
        rows = self._database.query("SELECT place FROM threads WHERE session = ?", session)
        return _place(rows[0][0]) if rows else None

    def put(self, key: str, place: Place, posts: list[str]) -> bool:
        """False for a key that was put before, which changes nothing."""
        added = self._database.query(
            "INSERT OR IGNORE INTO outbox (key, at, place, posts) VALUES (?, ?, ?, ?) RETURNING 1",
            *(key, time.time(), json.dumps(place), seal(json.dumps(posts).encode())),
        )
        return bool(added)

    def next_for(self, place: Place) -> Letter | None:
        unsent = "SELECT key, at, posts, sent FROM outbox WHERE place = ? AND posts IS NOT NULL"
        rows = self._database.query(f"{unsent} ORDER BY rowid LIMIT 1", json.dumps(place))
        if not rows:
            return None
        key, at, posts, sent = rows[0]
        return Letter(key, at, json.loads(unseal(posts, "A stored reply")), sent)

    def advance(self, letter: Letter, sent: int) -> None:
        self._database.query(
            "UPDATE outbox SET sent = ?, posts = CASE WHEN ? THEN posts END WHERE key = ?",
            *(sent, sent < len(letter.posts), letter.key),
        )

    def places_with_post(self) -> list[Place]:
        rows = self._database.query("SELECT DISTINCT place FROM outbox WHERE posts IS NOT NULL")
        return [_place(place) for (place,) in rows]

    def sweep(self) -> None:
        """No later than the daemon forgets a turn, or a message could start that turn again."""
        oldest = time.time() - RESULTS_KEPT_SECONDS
        for table in ("inbox", "outbox"):
            self._database.query(f"DELETE FROM {table} WHERE at < ?", oldest)
        self._database.query("DELETE FROM threads WHERE place NOT IN (SELECT place FROM inbox)")


def key_of(message: Message) -> str:
    return f"{message.place.platform}/{message.place.channel}/{message.id}"


def _place(stored: str) -> Place:
    return Place(*json.loads(stored))
