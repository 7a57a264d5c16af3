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
from geode_sandbox.core.text import one_line
from geode_sandbox.sandbox.backend import open_backend
from geode_sandbox.sandbox.workspace.apply import apply_changes
from geode_sandbox.sandbox.workspace.landing import land_tar
from geode_sandbox.sandbox.workspace.paths import relative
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
    root, changes = Path(record.repo), records.workspace_changes().files
    ours = _still_as_applied(records, root)
    if branch is None:
        changes = sorted(({each.path: each for each in changes} | ours).values())
    chosen, held = select(changes, only=only, protect=record.policy["workspace"]["protect"])
    content, commit = partial(_copy_content, records), None
    if branch is None:
        paths = apply_changes(root, chosen, content)
    elif chosen:
        from geode_sandbox.sandbox.workspace.branch import commit_to_branch

        subject = one_line(record.title.partition("\n")[0], 72) or "Apply changes"
        message = f"{subject}\n\nFrom geode-sandbox session {record.id}.\n"
        commit = commit_to_branch(root, branch, chosen, content, message)
        paths = [relative(change.path) for change in chosen]
    else:
        paths = []
    # A branch leaves the folder alone, so what an earlier `apply` wrote there is still ours.
    taken = {each.path: each.after for each in chosen if branch is None or each.path not in ours}
    records.update(applied=record.applied | taken)
    return Applied(paths, [relative(change.path) for change in held], commit)


def copy_out(records: Records, path: str, target: str) -> tuple[Path, list[str]]:
    """As `cp` does, it copies into a folder. Gives where, and what it skipped."""
    source = posixpath.normpath(posixpath.join(WORKSPACE, path))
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
    applied = records.applied()
    now = {change.path: change.after for change in records.log.changes()} if applied else {}
    return {
        change.path: change
        for change in file_changes(Change(path, old, now[path]) for path, old in applied.items())
        if same_content(host_entry(root, relative(change.path)), change.before)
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
