"""Choosing how much of a repo's history the container gets, and packing it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pygit2
from pygit2.enums import ObjectType

from geode_sandbox.core.progress import Report
from geode_sandbox.sandbox.workspace.git_index import GITLINK, IndexEntry
from geode_sandbox.sandbox.workspace.objects import HoldsExcluded, MissingObject, Objects
from geode_sandbox.sandbox.workspace.pack_cache import PackCache, Record
from geode_sandbox.sandbox.workspace.patterns import Patterns
from geode_sandbox.sandbox.workspace.repository import Repo, UnusableRepo, read_text

MAX_HISTORY_BYTES = 2 * 2**30
# Each run after a commit adds a small pack to the earlier ones, up to this many.
MAX_PACKS = 8


class History(NamedTuple):
    branch: str | None
    """The full name of HEAD's branch. None if HEAD is detached."""
    head: bytes | None
    """None before the first commit."""
    tags: dict[str, bytes]
    shallow: list[bytes]
    packs: list[str]
    notice: str = ""


class HistoryPacker:
    """Packs the repo that is copied to `place` in the workspace, or only its folder `part`."""

    def __init__(
        self, repo: Repo, *, place: str, part: str, exclude: Sequence[str], cache: Path
    ) -> None:
        self._repo = repo
        self._part = part
        self._lead = place + "/" if place else ""
        self._exclude = Patterns(exclude)
        self._objects = Objects(repo.common_folder / "objects")
        shallow = read_text(repo.common_folder / "shallow").split()
        self._shallow = {bytes.fromhex(line) for line in shallow}
        self.cache = PackCache(cache, [str(repo.common_folder), place, shallow, list(exclude)])

    def pack_history(self, report: Report) -> History:
        branch, head = self._head()
        if self._part:
            why = "is part of a larger repo"
        elif self._packed_bytes() > MAX_HISTORY_BYTES:
            why = f"has a history of over {MAX_HISTORY_BYTES / 2**30:g} GiB"
            return self._last_commit(branch, head, why)
        else:
            tags = self._tags()
            try:
                record = self._walk({*tags.values(), *([head] if head else [])}, report)
            except MissingObject:
                return self._last_commit(branch, head, "lacks some objects of its history")
            if not record.excluded_path:
                held = self._shallow and self._shallow.intersection(self.cache.ids(record.packs))
                return History(branch, head, tags, sorted(held), record.packs)
            why = f"has the excluded path {record.excluded_path!r} in its history"
        return self._fresh_commit(branch, head, why)

    def pack_staged(
        self, index: list[IndexEntry], packs: list[str]
    ) -> tuple[list[IndexEntry], list[str]]:
        """The index entries that may be copied, and a pack of what only they reach."""
        if self._exclude:
            index = [entry for entry in index if not self._is_excluded_entry(entry)]
        unpacked = {entry.oid for entry in index if entry.mode != GITLINK}
        unpacked.difference_update(self.cache.ids(packs))
        # A partial clone can lack a blob, and a sparse folder's tree can hold an excluded path.
        present = {oid for oid in unpacked if self._objects.is_blob(oid)}
        dropped = unpacked - present
        kept = [entry for entry in index if entry.oid not in dropped]
        return kept, self.cache.pack(self._objects, present)

    def _walk(self, tips: set[bytes], report: Report) -> Record:
        if not tips:
            return Record([], [])
        if record := self.cache.find(tips):
            return record
        report("Packing the repo's history")
        reached = self._objects.ancestry(tips, self._shallow)
        earlier = self.cache.find_within(reached, MAX_PACKS - 1) or Record([], [])
        if earlier.excluded_path:
            return self.cache.save(tips, [], earlier.excluded_path)
        packed = set(self.cache.ids(earlier.packs))
        trees = (tree for oid, tree in reached.items() if tree and oid not in packed)
        try:
            wanted = self._objects.below(trees, self._is_excluded).union(reached) - packed
        except HoldsExcluded as found:
            return self.cache.save(tips, [], str(found))
        return self.cache.save(tips, earlier.packs + self.cache.pack(self._objects, wanted))

    def _last_commit(self, branch: str | None, head: bytes | None, why: str) -> History:
        if head:
            with suppress(MissingObject, HoldsExcluded):
                wanted = self._objects.below([self._tree(head)], self._is_excluded) | {head}
                packs = self.cache.pack(self._objects, wanted)
                notice = f"{why}, so the container gets only its last commit."
                return History(branch, head, {}, [head], packs, notice)
        return self._fresh_commit(branch, head, why)

    def _fresh_commit(self, branch: str | None, head: bytes | None, why: str) -> History:
        """HEAD's files as a first commit, so that `git status` still shows uncommitted work."""
        original = head and self._objects.subtree(self._tree(head), self._part)
        if not original:
            return History(branch, None, {}, [], [])
        tree = self._objects.without(original, self._is_excluded)
        # A fixed date gives the same id at every run, and so a pack that is already cached.
        person = "geode-sandbox <sandbox@localhost> 946684800 +0000"
        text = f"tree {tree.hex()}\nauthor {person}\ncommitter {person}\n\nStarting point\n"
        commit = self._objects.make(ObjectType.COMMIT, text.encode())
        wanted = self._objects.below([tree], lambda *_: False) | {commit}
        notice = f"{why}, so the container gets one fresh commit in place of the history."
        return History(branch, commit, {}, [], self.cache.pack(self._objects, wanted), notice)

    def _head(self) -> tuple[str | None, bytes | None]:
        target = self._repo.git.lookup_reference("HEAD").target
        if isinstance(target, pygit2.Oid):
            return None, target.raw
        if not (target.startswith("refs/") and pygit2.reference_is_valid_name(target)):
            raise UnusableRepo(f"its HEAD names {target!r}, which is not a branch")
        return target, None if self._repo.git.head_is_unborn else _target(self._repo.git.head)

    def _tags(self) -> dict[str, bytes]:
        references = self._repo.git.references.iterator(pygit2.enums.ReferenceFilter.TAGS)
        return {
            os.fsdecode(tag.raw_name): tag.raw_target.raw
            for tag in references
            if isinstance(tag.raw_target, pygit2.Oid)
        }

    def _tree(self, commit: bytes) -> bytes:
        tree = self._objects.ancestry([commit], shallow=[commit])[commit]
        if tree is None:
            raise UnusableRepo("its HEAD is not a commit")
        return tree

    def _packed_bytes(self) -> int:
        return sum(path.with_suffix(".pack").stat().st_size for path in self._objects.pack_indexes)

    def _is_excluded(self, path: str, is_folder: bool) -> bool:
        return bool(self._exclude.verdict(self._lead + path, is_folder))

    def _is_excluded_entry(self, entry: IndexEntry) -> bool:
        return self._exclude.covers(self._lead + entry.path.rstrip("/"), entry.is_folder)


def _target(reference: pygit2.Reference) -> bytes:
    return bytes.fromhex(str(reference.target))
