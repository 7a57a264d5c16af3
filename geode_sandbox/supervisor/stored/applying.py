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
from geode_sandbox.core.files import WORKSPACE, Change, from_workspace
from geode_sandbox.core.text import one_line
from geode_sandbox.sandbox.backend import open_backend
from geode_sandbox.sandbox.workspace.apply import apply_changes, changing
from geode_sandbox.sandbox.workspace.landing import land_tar
from geode_sandbox.sandbox.workspace.paths import Folders, relative
from geode_sandbox.sandbox.workspace.patterns import literally
from geode_sandbox.sandbox.workspace.refusals import host_entry, same_content
from geode_sandbox.sandbox.workspace.selection import select
from geode_sandbox.supervisor.stored.files import stored_archive
from geode_sandbox.supervisor.stored.records import Records, file_changes


class Applied(NamedTuple):
    paths: list[str]
    """Relative to the repo. One that the repo already had as the session does is left out."""
    held_back: list[str]
    """Protected by the policy, and not named in `only`."""
    commit: str | None


def apply(records: Records, only: Sequence[str] = (), branch: str | None = None) -> Applied:
    record = records.record
    if record.url:
        raise UsageError(
            f"Session {record.id} began from a URL, so there is no folder to apply it to. In your "
            f"own clone, run `geode-sandbox diff {record.id} | git apply`."
        )
    if record.repo is None:
        raise UsageError(
            f"Session {record.id} began with no --repo, so there is nowhere to apply it. "
            f"Take its files with `geode-sandbox cp {record.id}:{WORKSPACE} FOLDER`."
        )
    if branch is None:
        return _to_folder(records, Path(record.repo), only)
    return _to_branch(records, Path(record.repo), only, branch)


def _to_folder(records: Records, root: Path, only: Sequence[str]) -> Applied:
    changes = {change.path: change for change in records.workspace_changes().files}
    with changing(root, records.state.subfolder("applying")) as transaction:
        changes |= _still_as_applied(records, root)
        chosen, held_back = _select(records, root, sorted(changes.values()), only)
        paths = apply_changes(transaction, chosen, partial(_copy_content, records))
    _note_applied(records, chosen)
    return Applied(paths, held_back, None)


def _to_branch(records: Records, root: Path, only: Sequence[str], branch: str) -> Applied:
    from geode_sandbox.sandbox.workspace.branch import commit_to_branch

    record, commit = records.record, None
    chosen, held_back = _select(records, root, records.workspace_changes().files, only)
    if chosen:
        subject = one_line(record.title.partition("\n")[0], 72) or "Apply changes"
        message = f"{subject}\n\nFrom geode-sandbox session {record.id}.\n"
        commit = commit_to_branch(root, branch, chosen, partial(_copy_content, records), message)
    # A branch leaves the folder alone, so what an earlier `apply` wrote there is still ours.
    ours = _still_as_applied(records, root)
    _note_applied(records, [change for change in chosen if change.path not in ours])
    return Applied([relative(change.path) for change in chosen], held_back, commit)


def _select(
    records: Records, root: Path, changes: list[Change], only: Sequence[str]
) -> tuple[list[Change], list[str]]:
    from geode_sandbox.sandbox.workspace.repository import hook_paths  # pygit2 is slow to import.

    protect = [*records.record.policy["workspace"]["protect"], *map(literally, hook_paths(root))]
    chosen, held = select(changes, only=only, protect=protect)
    return chosen, [relative(change.path) for change in held]


def _note_applied(records: Records, changes: list[Change]) -> None:
    records.update(applied=records.record.applied | {each.path: each.after for each in changes})


def copy_out(records: Records, path: str, target: str) -> tuple[Path, list[str]]:
    """As `cp` does, it copies into a folder. Gives where, and what it skipped."""
    source = from_workspace(path)
    destination = Path(target)
    if not target or not destination.parent.is_dir():
        raise UsageError(f"{target!r} is not in a folder that exists. Check the path.")
    is_folder = destination.is_dir() or target.endswith("/")
    if is_folder and not path.endswith("/.") and path != ".":
        destination /= posixpath.basename(source)
    is_kept = open_backend(records.record.backend).keeps_containers
    with (_archive if is_kept else stored_archive)(records, source) as stream:
        return destination, land_tar(stream, destination)


def _still_as_applied(records: Records, root: Path) -> dict[str, Change]:
    """The changes to files that an earlier `apply` wrote. Those are ours, and no conflict."""
    applied, folders = records.applied(), Folders(root)
    now = {change.path: change.after for change in records.log.changes()} if applied else {}
    return {
        change.path: change
        for change in file_changes(Change(path, old, now[path]) for path, old in applied.items())
        if same_content(host_entry(folders, relative(change.path)), change.before)
    }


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
    if not records.record.container:
        raise UsageError(
            f"The container of session {records.record.id} has been removed, and {path!r} with it. "
            "`diff` and `apply --only` still give the changed files that the host has stored."
        )
    box = open_backend(records.record.backend).box(records.record.container)
    with box.archive(path) as pieces:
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
