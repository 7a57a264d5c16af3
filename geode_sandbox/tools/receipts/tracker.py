"""From the guest's listings to changes, with the content of each tracked file kept."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import NamedTuple

from geode_sandbox.core.files import WORKSPACE, Change, Entry, Item, from_workspace
from geode_sandbox.core.tasks import each_in_thread, in_thread
from geode_sandbox.guest import pack, wire
from geode_sandbox.sandbox.channel import GuestFault
from geode_sandbox.sandbox.index import Index, Sighting, to_entry
from geode_sandbox.sandbox.outcome import Outcome
from geode_sandbox.sandbox.packing import pack_items
from geode_sandbox.sandbox.sandbox import Sandbox
from geode_sandbox.sandbox.workspace.ignore import IgnoreRules
from geode_sandbox.store.blobs import Deposit, Kept

# So that a sparse file of a terabyte cannot keep a receipt open. Files past it get no hash.
MAX_READ_BYTES = 8 * 2**30

_INSIDE = f"{WORKSPACE}/"


class Findings(NamedTuple):
    changes: list[Change]
    unseen: list[str]
    head: str
    states: list[tuple[str, Entry | None]]
    """For the index, once the changes are on record. It includes mere changes of time."""


class Tracker:
    def __init__(self, sandbox: Sandbox, index: Index, ignore: IgnoreRules, head: str = "") -> None:
        self.index, self.ignore, self.head = index, ignore, head
        self._sandbox = sandbox

    def tracks(self, path: str, is_folder: bool = False) -> bool:
        if not path.startswith(_INSIDE):
            return False
        before = self.index.get(path)
        if (before and before.tracked) or path in self.index.once_tracked:
            return True
        return not self.ignore.ignores(path[len(_INSIDE) :], is_folder)

    def accept(self, findings: Findings) -> None:
        self.index.update(findings.states)
        self.head = findings.head

    def send(
        self,
        items: Iterable[Item],
        top: str,
        deposit: Deposit,
        sent: dict[str, Kept],
        flags: int = 0,
    ) -> AsyncIterator[bytes]:
        """Pack host files. Tracked ones are kept on the way, so they need not be read back."""
        top = from_workspace(top)

        def witness(item: Item, pieces: Iterator[bytes]) -> Iterator[bytes]:
            path = f"{top}/{item.path}" if item.path else top
            if not self.tracks(path):
                yield from pieces
                return
            for piece in pieces:
                deposit.write(piece, item.size)
                yield piece
            sent[path] = deposit.end_file(self.index.stored)
            if deposit.is_full:
                deposit.commit()

        return each_in_thread(pack_items(items, witness, flags))

    async def examine(self, outcome: Outcome, deposit: Deposit, sent: dict[str, Kept]) -> Findings:
        """`sent` has the files whose content the host itself has just written."""
        head = self.head if outcome.head is None else outcome.head
        if not outcome.listing:
            return Findings([], [], head, [])
        try:
            sightings, unseen = self.index.compare(outcome.listing)
        except wire.WireError as error:
            self._sandbox.channel.fail(fault := GuestFault(error))
            raise fault from error
        now = outcome.listed_ns
        states = {each.path: self._known(each, sent.get(each.path), now) for each in sightings}
        await self._read_unknown(sightings, states, deposit)
        changes = [
            Change(path, before, after)
            for path, before, _, flags in sightings
            if _differs(before, after := states[path], flags)
        ]
        return Findings(sorted(changes), unseen, head, list(states.items()))

    def _known(self, sighting: Sighting, sent: Kept | None, now: int) -> Entry | None:
        path, before, after, _ = sighting
        if after is None or not self.tracks(path, after.is_folder):
            return after._replace(seen_ns=now) if after and after.is_file else after
        if sent and after.is_file and sent.size == after.size:
            return Entry(*after[:7], sent.digest, True, sent.stored)
        if before and _looks_untouched(sighting):
            return Entry(*after[:7], before.digest, True, before.stored)
        return Entry(*after[:8], True)

    async def _read_unknown(
        self, sightings: list[Sighting], states: dict[str, Entry | None], deposit: Deposit
    ) -> None:
        wanted = {
            each.path: entry.size
            for each in sightings
            if (entry := states[each.path]) and entry.tracked and entry.is_file and not entry.digest
            if not _looks_untouched(each)
        }
        if not wanted:
            return
        unpacker, room = pack.Unpacker(), MAX_READ_BYTES

        async def keep(data: bytes) -> None:
            nonlocal room
            for record, content in unpacker.feed(data):
                room -= len(content)
                entry = to_entry(record)
                if record.path not in wanted or room < 0 or not (entry and entry.is_file):
                    raise wire.WireError("it sent a file that was not asked for")
                if content:
                    deposit.write(content, record.size)
                    continue
                size, digest, stored = deposit.end_file(self.index.stored)
                states[record.path] = Entry(entry.mode, size, *entry[2:7], digest, True, stored)
                del wanted[record.path]
                if deposit.is_full:
                    await in_thread(deposit.commit)

        # The smallest first, so that one huge file cannot use up the room of the source files.
        paths = sorted(wanted, key=wanted.__getitem__)
        await self._sandbox.ask({"do": "contents", "paths": paths, "limit": room}, data=keep)


def _looks_untouched(sighting: Sighting) -> bool:
    _, before, after, flags = sighting
    if not (before and after and before.is_file and after.is_file):
        return False
    return before.stamp == after.stamp and not flags & (pack.WRITTEN | pack.SUSPECT)


def _differs(before: Entry | None, after: Entry | None, flags: int) -> bool:
    if before is None or after is None:
        return before is not after
    if not after.is_file or (before.digest and after.digest):
        return not before.same_as(after)
    if not flags & pack.SUSPECT:
        # FUSE gives a file new times when it flushes it, and shows them only after a restart.
        flushed = before.mtime_ns <= after.mtime_ns <= after.ctime_ns <= before.seen_ns
        mtime_ns = after.mtime_ns if flushed else before.mtime_ns
        before = before._replace(mtime_ns=mtime_ns, ctime_ns=after.ctime_ns)
    # With no hashes to compare, a write within one tick of the clock leaves no other trace.
    return not before.same_as(after) or bool(flags & pack.WRITTEN)
