"""A session as the host has it on record. Nothing here needs its container to be running."""

import json
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from geode_sandbox.core.files import MAX_STORED_FILE, WORKSPACE, Change, Entry, in_git, net_changes
from geode_sandbox.core.receipts import Receipt
from geode_sandbox.store.checkpoints import Checkpoints
from geode_sandbox.store.journal import Book, read_journal
from geode_sandbox.store.receipts import ReceiptLog
from geode_sandbox.store.sessions import SessionBusy, SessionLock, SessionRecord, Sessions
from geode_sandbox.store.state import StateFolder, open_state

if TYPE_CHECKING:
    from geode_sandbox.core.messages import Message


class WorkspaceChanges(NamedTuple):
    files: list[Change]
    """The net change to tracked files and links."""
    ignored: list[Change]
    """The rest of the workspace's, apart from `.git`."""


class Records:
    def __init__(self, state: StateFolder, record: SessionRecord) -> None:
        self.state, self.record = state, record
        self.log = ReceiptLog(state, record)
        self._spans: dict[str, Change] = {}
        """Each path of the workspace, from its first change to its last up to `_spanned`."""
        self._spanned = 0

    @classmethod
    def find(cls, name: str | None) -> "Records":
        state = open_state()
        return cls(state, Sessions(state).find(name))

    def update(self, base: Any = None, **changes: Any) -> None:
        Sessions(self.state).update(self.record, base, **changes)

    def receipts(self) -> list[Receipt]:
        return [*self.log.closed(), *self.log.unfinished()]

    def net_changes(self) -> list[Change]:
        """All of the workspace's, tracked or not. Each turn asks, so no receipt is read twice."""
        for receipt in self.log.with_changes(self._spanned):
            for path, before, after in receipt.changes:
                if path.startswith(f"{WORKSPACE}/"):
                    first = self._spans.get(path)
                    self._spans[path] = Change(path, first.before if first else before, after)
            self._spanned = receipt.number
        return net_changes(self._spans.values())

    def workspace_changes(self) -> WorkspaceChanges:
        net = self.net_changes()
        ignored = [each for each in net if not each.is_tracked and not in_git(each.path)]
        return WorkspaceChanges(file_changes(each for each in net if each.is_tracked), ignored)

    def blind_spot(self) -> str | None:
        """A warning, where the workspace may hold changes that no receipt has yet."""
        if not self.record.container or not self.log.unfinished():
            return None
        return (
            "A call is still running, or was when its supervisor died, so its changes are not "
            f"included. `geode-sandbox resume {self.record.id}` collects them after a crash."
        )

    def unapplied(self) -> list[Change]:
        applied = self.applied()
        return [
            change
            for change in self.workspace_changes().files
            if change.path not in applied or not same_file(applied[change.path], change.after)
        ]

    def applied(self) -> dict[str, Entry | None]:
        return {path: entry and Entry(*entry) for path, entry in self.record.applied.items()}

    def write_patch(self, changes: list[Change], out: IO[bytes]) -> list[Change]:
        """Gives the changes that were left out, as too large or as not stored."""
        from geode_sandbox.sandbox.workspace.patch import write_patch

        write_patch(list(filter(_fits_a_patch, changes)), self.log.blobs.read, out)
        return [change for change in changes if not _fits_a_patch(change)]

    def line_counts(self, changes: list[Change]) -> dict[str, tuple[int, int]]:
        """The lines added and removed, for each file small enough to compare at once."""
        from geode_sandbox.sandbox.workspace.patch import count_lines

        small = [c for c in changes if all(not e or e.size < 2**20 for e in (c.before, c.after))]
        return count_lines(list(filter(is_stored, small)), self.log.blobs.read)

    def describe(self) -> dict[str, Any]:
        return _describe(self.state, self.record, self.log.count)

    def journal(self, book: Book) -> list[dict[str, Any]]:
        return read_journal(self.state, book, self.record.id)

    def history(self) -> list["Message"]:
        """Every message of the conversation, those that a compaction has summarised too."""
        from pydantic import TypeAdapter

        from geode_sandbox.core.messages import Message

        _, messages = Checkpoints(self.state, self.record.id).load() or (None, [])
        return TypeAdapter(list[Message]).validate_python(messages)

    def replies(self) -> list[Any]:
        """The model's replies, its children's among them, as the lines of a replay file."""
        from geode_sandbox.core.messages import AssistantMessage
        from geode_sandbox.models.replay import replay_line

        checkpoints = Checkpoints(self.state, self.record.id)
        state, messages = checkpoints.load() or ({}, [])
        placed = list(enumerate(messages, 1))
        for number in range(1, state.get("children", 0) + 1):
            child, theirs = checkpoints.of_child(number).load() or ({}, [])
            placed += [(child["called_at"], each) for each in theirs]
        placed.sort(key=lambda pair: pair[0])
        replies = (AssistantMessage(**each) for _, each in placed if each["role"] == "assistant")
        return [json.loads(replay_line(reply)) for reply in replies]


def list_sessions() -> list[dict[str, Any]]:
    """The latest first."""
    state = open_state()
    counts = Sessions(state).receipt_counts()
    return [_describe(state, each, counts.get(each.key, 0)) for each in Sessions(state).all()]


def _describe(state: StateFolder, record: SessionRecord, receipts: int) -> dict[str, Any]:
    return {
        "session": record.id,
        "status": _status(state, record),
        "created_at": record.created_at,
        "used_at": record.used_at,
        "title": record.title,
        "repo": record.repo or record.url,
        "image": record.options["image"],
        "model": record.options["model"],
        "container": record.container or None,
        "forked_from": record.forked_from,
        "receipts": receipts,
    }


def _status(state: StateFolder, record: SessionRecord) -> str:
    if not record.is_open:
        return record.status
    try:
        with SessionLock(state, record.id, patience=0):
            return "interrupted"
    except SessionBusy:
        return "active"


def is_stored(change: Change) -> bool:
    return all(not e or not e.is_file or e.stored for e in (change.before, change.after))


def _fits_a_patch(change: Change) -> bool:
    sides = filter(None, (change.before, change.after))
    return is_stored(change) and all(entry.size <= MAX_STORED_FILE for entry in sides)


def file_changes(changes: Iterable[Change]) -> list[Change]:
    """The changes as git would see them: of files and links, whoever owns them."""
    sides = ((path, _file(before), _file(after)) for path, before, after in changes)
    return [Change(path, old, new) for path, old, new in sides if not same_file(old, new)]


def same_file(one: Entry | None, other: Entry | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.same_as(other._replace(uid=one.uid, gid=one.gid))


def _file(entry: Entry | None) -> Entry | None:
    return entry if entry and (entry.is_file or entry.is_link) else None
