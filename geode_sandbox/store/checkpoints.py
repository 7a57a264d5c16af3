"""A session's conversation and the loop's state, saved together in one atomic write."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from geode_sandbox.core.redaction import Redactor
from geode_sandbox.store.database import damaged
from geode_sandbox.store.state import StateFolder

_PAGE = 100


class Checkpoints:
    def __init__(self, state: StateFolder, session: str, redactor: Redactor | None = None) -> None:
        self._state, self._session, self._redactor = state, session, redactor or Redactor()

    def save(self, loop_state: Any, kept: int, messages: Sequence[Any]) -> None:
        """`messages` follow the first `kept`, so a save costs only what is new."""
        rows = [(self._session, at, self._text(each)) for at, each in enumerate(messages, kept)]
        with self._state.checkpoints.transaction() as connection:
            connection.execute(
                "DELETE FROM messages WHERE session = ? AND position >= ?", (self._session, kept)
            )
            connection.executemany("INSERT INTO messages VALUES (?, ?, ?)", rows)
            connection.execute(
                "INSERT INTO checkpoints VALUES (?1, ?2) "
                "ON CONFLICT (session) DO UPDATE SET state = ?2",
                (self._session, self._text(loop_state)),
            )

    def load(self) -> tuple[Any, list[Any]] | None:
        loop_state = self.loop_state()
        return None if loop_state is None else (loop_state, list(self.messages()))

    def messages(self, start: int = 0, end: int = 2**62) -> Iterator[Any]:
        """A page at a time, since a long history need not fit in memory."""
        database = self._state.checkpoints
        sql = (
            "SELECT position, message FROM messages WHERE session = ? AND position >= ? "
            f"AND position < ? ORDER BY position LIMIT {_PAGE}"
        )
        while rows := database.query(sql, self._session, start, end):
            start = rows[-1][0] + 1
            try:
                yield from (json.loads(message) for _, message in rows)
            except ValueError as error:
                raise damaged(database.path, "a checkpoint is unreadable") from error

    def copied_to(self, session: str) -> "Checkpoints":
        with self._state.checkpoints.transaction() as connection:
            for table, columns in (("checkpoints", "state"), ("messages", "position, message")):
                connection.execute(
                    f"REPLACE INTO {table} SELECT ?, {columns} FROM {table} WHERE session = ?",
                    (session, self._session),
                )
        return Checkpoints(self._state, session, self._redactor)

    def loop_state(self) -> Any:
        """Without the messages, which may be long. None where nothing is saved."""
        database = self._state.checkpoints
        states = database.query("SELECT state FROM checkpoints WHERE session = ?", self._session)
        try:
            return json.loads(states[0][0]) if states else None
        except ValueError as error:
            raise damaged(database.path, "a checkpoint is unreadable") from error

    def of_child(self, number: int) -> "Checkpoints":
        """Those of the session's delegated task of this number."""
        return Checkpoints(self._state, f"{self._session}/{number}", self._redactor)

    def remove(self) -> None:
        """Its children's too: "0" is the character after "/"."""
        ours = "session = ?1 OR (session > ?1 || '/' AND session < ?1 || '0')"
        with self._state.checkpoints.transaction() as connection:
            for table in ("checkpoints", "messages"):
                connection.execute(f"DELETE FROM {table} WHERE {ours}", (self._session,))

    def _text(self, value: Any) -> str:
        return self._redactor.text(json.dumps(value))
