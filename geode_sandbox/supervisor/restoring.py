"""`undo`: what must be written to put the workspace back as it was just after a receipt."""

import stat
from collections.abc import Iterable, Iterator, Mapping

from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.files import WORKSPACE, Change, Entry, Item, net_changes
from geode_sandbox.core.text import counted, one_line
from geode_sandbox.guest.places import parent, within
from geode_sandbox.sandbox.index import Index
from geode_sandbox.store.blobs import Blobs
from geode_sandbox.store.receipts import ReceiptLog
from geode_sandbox.supervisor.records import same_file

Wanted = Mapping[str, Entry | None]


def before_last_change(log: ReceiptLog) -> int:
    numbers = [
        each.number for each in log.with_changes() if any(c.is_tracked for c in each.changes)
    ]
    if not numbers:
        raise UsageError("The session has not changed the workspace, so there is nothing to undo.")
    return numbers[-1] - 1


def state_after(log: ReceiptLog, number: int) -> tuple[Wanted, list[Change]]:
    """The tracked paths that have changed since, as they were, and the other changes since."""
    since = net_changes(log.changes(after=number))
    wanted = {change.path: change.before for change in since if change.is_tracked}
    return wanted, [change for change in since if not change.is_tracked]


def items_for(wanted: Wanted, index: Index, blobs: Blobs) -> Iterator[Item]:
    wanted = {path: entry for path, entry in wanted.items() if _can_be_made(entry)}
    # A read-only folder on the way must be opened first, and gets its mode back at the end.
    for path in sorted(_folders_above(wanted)):
        if (now := index.get(path)) and now.is_folder:
            yield _item(path, now, blobs)
    for path, entry in sorted(wanted.items(), reverse=True):
        if entry is None:
            yield _item(path, Entry(0), blobs)
    for path, entry in sorted(wanted.items()):
        if entry is not None:
            yield _item(path, entry, blobs)


def not_restored(wanted: Wanted, index: Index) -> list[str]:
    return [path for path, entry in wanted.items() if not same_file(entry, index.get(path))]


def left_alone(changes: list[Change]) -> list[str]:
    """Notes on what `undo` does not reach."""
    paths = [change.path for change in changes]
    in_git = [path for path in paths if within(path, WORKSPACE) and ".git" in path.split("/")]
    outside = [path for path in paths if not within(path, WORKSPACE)]
    ignored = sorted(set(paths) - set(in_git) - set(outside))
    groups = {"ignored in the workspace": ignored, "in .git": in_git, "outside it": outside}
    return [f"Left alone, {where}: {listed(group)}" for where, group in groups.items() if group]


def listed(paths: list[str], limit: int = 10) -> str:
    names = [one_line(path.removeprefix(f"{WORKSPACE}/"), 200) for path in paths[:limit]]
    more = f" and {counted(len(paths) - limit, 'other')}" if len(paths) > limit else ""
    return ", ".join(names) + more


def _can_be_made(entry: Entry | None) -> bool:
    if entry is None or entry.is_folder or entry.is_link or stat.S_ISFIFO(entry.mode):
        return True
    return entry.stored


def _folders_above(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := parent(path)) not in folders and within(path, WORKSPACE):
            folders.add(path)
    return folders


def _item(path: str, entry: Entry, blobs: Blobs) -> Item:
    content = blobs.source(entry.digest) if entry.is_file else entry.target
    # With no time given, the file gets the present one, so that build tools see the change.
    return Item(path[len(WORKSPACE) + 1 :], entry.mode, entry.size, 0, content)
