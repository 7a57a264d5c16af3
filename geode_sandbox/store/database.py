"""One SQLite file: private, versioned, and with its failures as our errors."""

import fcntl
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from geode_sandbox.core.disk import sync
from geode_sandbox.core.errors import StorageError

_BUSY_SECONDS = 60
_PAGE_SIZE = 4096


class Database:
    def __init__(self, path: Path, migrations: Sequence[str], *, durable: bool) -> None:
        """The format's version is the number of `migrations` that the file has been through."""
        self.path = path
        self._lock = threading.RLock()
        with explained(path):
            if not path.exists():
                _create(path, migrations)
            _check_size(path)
            self._connection = sqlite3.connect(
                path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            # Also at exit, where it leaves the file whole, with no log beside it.
            weakref.finalize(self, self._connection.close)
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._connection.execute("PRAGMA fullfsync = ON")
            if durable:
                # A commit that lengthens the log takes twice as long as one that reuses it.
                self._connection.execute("PRAGMA wal_autocheckpoint = 128")
        if self._version() != len(migrations):
            self._migrate(migrations)

    def query(self, sql: str, *values: object) -> list[Any]:
        with self._lock, explained(self.path):
            return self._connection.execute(sql, values).fetchall()

    def insert(self, sql: str, *values: object) -> int:
        """Gives the new row's id."""
        with self._lock, explained(self.path):
            return self._connection.execute(sql, values).lastrowid or 0

    @contextmanager
    def transaction(self, is_one_statement: bool = False) -> Iterator[sqlite3.Connection]:
        """One statement commits by itself, and does so sooner."""
        with self._lock, explained(self.path), self._connection:
            if not is_one_statement:
                self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def shrink(self) -> None:
        """Give the space of deleted rows back to the file system."""
        with self._lock, explained(self.path):
            # `incremental_vacuum` searches the free list for each page, so it takes quadratic time.
            self._connection.executescript(
                "PRAGMA auto_vacuum = FULL; PRAGMA auto_vacuum = INCREMENTAL"
            )
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _version(self) -> int:
        return int(self.query("PRAGMA user_version")[0][0])

    def _migrate(self, migrations: Sequence[str]) -> None:
        with folder_lock(self.path.parent):
            version = self._version()
            if version > len(migrations):
                raise too_new(self.path, version)
            if version < 1:
                raise damaged(self.path, "it has no format version")
            steps = ";".join(migrations[version:])
            with explained(self.path), self._connection:
                self._connection.executescript(
                    f"BEGIN IMMEDIATE; {steps}; PRAGMA user_version = {len(migrations)}"
                )


def _create(path: Path, migrations: Sequence[str]) -> None:
    """It gets its name only once it is whole, so an empty file is always a damaged one."""
    with folder_lock(path.parent):
        if path.exists():
            return
        if Path(f"{path}-wal").exists():
            raise damaged(path, "it is missing, and only its log is left")
        unfinished = path.with_suffix(".new")
        with open(os.open(unfinished, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600), "wb") as file:
            with closing(sqlite3.connect(unfinished)) as connection:
                connection.executescript(
                    f"PRAGMA page_size = {_PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL;"
                    "PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF;"
                    f"BEGIN; {';'.join(migrations)}; PRAGMA user_version = {len(migrations)};"
                    "COMMIT; PRAGMA journal_mode = WAL"
                )
            sync(file.fileno())
        unfinished.rename(path)


def _check_size(path: Path) -> None:
    """SQLite would start an emptied file afresh, and read a cut page as ending in zeros."""
    size = path.stat().st_size
    # With a log beside it, a page that a full disk cut short is still to be had from there.
    if size < _PAGE_SIZE or (size % _PAGE_SIZE and not Path(f"{path}-wal").exists()):
        raise damaged(path, f"it was cut short, to {size} bytes")


@contextmanager
def folder_lock(folder: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


class explained:
    """A class, since each call passes through several, and a generator is slower."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> None:
        return

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or isinstance(error, sqlite3.IntegrityError | sqlite3.ProgrammingError):
            return
        if isinstance(error, sqlite3.OperationalError | OSError):
            reason = getattr(error, "strerror", None) or error
            raise StorageError(
                f"{self._path} cannot be used: {reason}. If its disk is full, free some space; "
                "otherwise check its permissions, or set GEODE_SANDBOX_HOME to another folder."
            ) from error
        if isinstance(error, sqlite3.DatabaseError):
            raise damaged(self._path, error) from error


def too_new(path: Path, version: int) -> StorageError:
    return StorageError(
        f"{path} has format version {version}, from a newer geode-sandbox than this one. "
        "Upgrade geode-sandbox. Nothing was changed."
    )


def damaged(path: Path, reason: object) -> StorageError:
    return StorageError(
        f"{path} is damaged ({reason}), and was left as it is. Restore it from a backup, or move "
        "the state folder aside to start afresh."
    )
