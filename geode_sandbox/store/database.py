"""One SQLite file: private, versioned, and with its failures as our errors."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from geode_sandbox.core.errors import StorageError

_BUSY_SECONDS = 60


class Database:
    def __init__(self, path: Path, migrations: Sequence[str], *, durable: bool) -> None:
        """The format's version is the number of `migrations` that the file has been through."""
        self.path = path
        self._lock = threading.RLock()
        with explained(path):
            if not path.exists():
                # Only then: closing a descriptor of the file drops this process's locks on it.
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._connection = sqlite3.connect(
                path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._connection.execute("PRAGMA fullfsync = ON")
        if self._version() != len(migrations):
            self._migrate(migrations)

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self._connection.close()

    def query(self, sql: str, *values: object) -> list[Any]:
        with self._lock, explained(self.path):
            return self._connection.execute(sql, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, explained(self.path), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def shrink(self) -> None:
        """Give the space of deleted rows back to the file system."""
        with self._lock, explained(self.path):
            self._connection.executescript("PRAGMA incremental_vacuum")
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _version(self) -> int:
        return int(self.query("PRAGMA user_version")[0][0])

    def _migrate(self, migrations: Sequence[str]) -> None:
        with folder_lock(self.path.parent):
            version = self._version()
            if version > len(migrations):
                raise StorageError(
                    f"{self.path} has format version {version}, from a newer geode-sandbox than "
                    "this one. Upgrade geode-sandbox. Nothing was changed."
                )
            if version == 0:
                self.query("PRAGMA auto_vacuum = INCREMENTAL")
                self.query("PRAGMA journal_mode = WAL")
            steps = ";".join(migrations[version:])
            with explained(self.path), self._connection:
                self._connection.executescript(
                    f"BEGIN IMMEDIATE; {steps}; PRAGMA user_version = {len(migrations)}"
                )


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
        raise
    except (sqlite3.OperationalError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StorageError(
            f"{path} cannot be used: {reason}. If its disk is full, free some space; otherwise "
            "check its permissions, or set GEODE_SANDBOX_HOME to another folder."
        ) from error
    except sqlite3.DatabaseError as error:
        raise damaged(path, error) from error


def damaged(path: Path, reason: object) -> StorageError:
    return StorageError(
        f"{path} is damaged ({reason}), and was left as it is. Restore it from a backup, or move "
        "its folder aside to start afresh."
    )
