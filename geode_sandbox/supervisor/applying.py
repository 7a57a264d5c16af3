"""`apply` and `cp`: the two ways in which a session's files reach the host."""

import io
import posixpath
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from geode_sandbox.core.errors import ApplyRefused, UsageError
from geode_sandbox.core.files import WORKSPACE, Change
from geode_sandbox.sandbox.workspace.apply import apply_changes
from geode_sandbox.sandbox.workspace.landing import land_tar
from geode_sandbox.sandbox.workspace.paths import relative
from geode_sandbox.sandbox.workspace.refusals import host_entry, same_content
from geode_sandbox.sandbox.workspace.selection import select
from geode_sandbox.supervisor.records import Records, file_changes


class Applied(NamedTuple):
    paths: list[str]
    """Relative to the repo. One that the repo already had as the session does is left out."""
    held_back: list[str]
    """Protected by the policy, and not named in `only`."""
    commit: str | None


def apply(records: Records, only: Sequence[str] = (), branch: str | None = None) -> Applied:
    record = records.record
    if record.repo is None:
        raise UsageError(
            f"Session {record.id} began with no --repo, so there is nowhere to apply it. "
            f"Take its files with `geode-sandbox cp {record.id}:{WORKSPACE} FOLDER`."
        )
    root, changes = Path(record.repo), records.workspace_changes().files
    if branch is None:
        changes = _since_last_applied(records, root, changes)
    chosen, held = select(changes, only=only, protect=record.policy["workspace"]["protect"])
    content, commit = partial(_copy_content, records), None
    if branch is None:
        paths = apply_changes(root, chosen, content)
    elif chosen:
        from geode_sandbox.sandbox.workspace.branch import commit_to_branch

        message = (
            f"{record.title[:72] or 'Apply changes'}\n\nFrom geode-sandbox session {record.id}.\n"
        )
        commit = commit_to_branch(root, branch, chosen, content, message)
        paths = [relative(change.path) for change in chosen]
    else:
        paths = []
    records.update(applied={**record.applied, **{change.path: change.after for change in chosen}})
    return Applied(paths, [relative(change.path) for change in held], commit)


def copy_out(records: Records, path: str, destination: Path) -> tuple[Path, list[str]]:
    """As `cp` does, it copies into a folder that exists. Gives where, and what it skipped."""
    source = posixpath.normpath(posixpath.join(WORKSPACE, path))
    if destination.is_dir() and not path.endswith("/.") and path != ".":
        destination /= posixpath.basename(source)
    with _archive(records, source) as stream:
        return destination, land_tar(stream, destination)


def _since_last_applied(records: Records, root: Path, changes: list[Change]) -> list[Change]:
    """What an earlier `apply` wrote is ours to change again, and no conflict."""
    by_path = {change.path: change for change in changes}
    if applied := records.applied():
        now = {change.path: change.after for change in records.log.changes()}
        for change in file_changes(Change(path, old, now[path]) for path, old in applied.items()):
            if same_content(host_entry(root, relative(change.path)), change.before):
                by_path[change.path] = change
    return sorted(by_path.values(), key=lambda change: change.path)


def _copy_content(records: Records, change: Change, out: IO[bytes]) -> None:
    assert change.after
    if change.after.stored:
        with records.log.blobs.open(change.after.digest) as content:
            shutil.copyfileobj(content, out)
        return
    if not change.after.digest:
        raise ApplyRefused(
            f"{change.path!r} was too large to hash, so nothing was applied. "
            "Take it with `cp`, and name the other paths with --only."
        )
    with _archive(records, change.path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        member = tar.next()
        if member and member.isreg() and member.size == change.after.size:
            shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), out)


@contextmanager
def _archive(records: Records, path: str) -> Iterator[IO[bytes]]:
    from geode_sandbox.sandbox.container import Container  # The Docker SDK is slow to import.
    from geode_sandbox.sandbox.engine import connect

    engine = connect()
    with engine.explained():
        pieces = Container(engine, records.record.container).archive(path)
        yield io.BufferedReader(_Pieces(pieces), 2**20)


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
