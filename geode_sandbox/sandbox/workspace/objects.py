"""A repo's own objects, and what a commit reaches. An id is 20 raw bytes throughout."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import pygit2
from pygit2.enums import ObjectType

from geode_sandbox.sandbox.workspace.repository import UnusableRepo

# A few small trees that name each other can spell billions of paths.
MAX_FOLDERS = 500_000
MAX_DEPTH = 200

Excluded = Callable[[str, bool], bool]
"""Takes a path and whether it is a folder."""

_TREE_ENTRY = re.compile(rb"[0-7]++ [^\0]++\0.{20}", re.DOTALL)
_COMMIT_HEAD = re.compile(rb"tree ([0-9a-f]{40})\n((?:parent [0-9a-f]{40}\n)*)")
_FOLDER_MODES = (b"40000", b"040000")
_GITLINK_MODE = b"160000"


class MissingObject(UnusableRepo):
    def __init__(self) -> None:
        super().__init__(
            "some of its objects are missing or lie in another repo (`git repack -a` brings in "
            "borrowed ones)"
        )


class HoldsExcluded(Exception):
    """The history has an excluded path, which is the argument."""


class Objects:
    """Reads the objects in one folder. It follows no alternates, which could name any repo."""

    def __init__(self, folder: Path) -> None:
        self.pack_indexes = [
            path for path in sorted(folder.glob("pack/*.idx")) if path.with_suffix(".pack").exists()
        ]
        self._odb = pygit2.Odb()
        self._odb.add_backend(pygit2.OdbBackendPack(str(folder)), 2)
        self._odb.add_backend(pygit2.OdbBackendLoose(str(folder), -1, False), 1)
        self._made: dict[bytes, tuple[int, bytes]] = {}
        self._folders_seen = 0

    def __contains__(self, oid: bytes) -> bool:
        return self._odb.exists(pygit2.Oid(raw=oid))

    def is_blob(self, oid: bytes) -> bool:
        return oid in self and self._odb.read_header(pygit2.Oid(raw=oid))[0] == ObjectType.BLOB

    def read(self, oid: bytes) -> tuple[int, bytes]:
        try:
            return self._made.get(oid) or self._odb.read(pygit2.Oid(raw=oid))
        except KeyError as error:
            raise MissingObject from error

    def make(self, kind: ObjectType, content: bytes) -> bytes:
        """Add an object, in memory only."""
        oid = object_id(kind, content)
        self._made[oid] = (kind, content)
        return oid

    def ancestry(
        self, tips: Iterable[bytes], shallow: Collection[bytes]
    ) -> dict[bytes, bytes | None]:
        """The tips and every commit behind them, each with its tree if it has one."""
        found: dict[bytes, bytes | None] = {}
        pending = list(tips)
        while pending:
            oid = pending.pop()
            if oid in found:
                continue
            kind, content = self.read(oid)
            found[oid] = oid if kind == ObjectType.TREE else None
            if kind == ObjectType.TAG:
                pending.append(bytes.fromhex(content[7:47].decode()))
            elif kind == ObjectType.COMMIT:
                if not (head := _COMMIT_HEAD.match(content)):
                    raise UnusableRepo(f"its commit {oid.hex()} is damaged")
                found[oid] = bytes.fromhex(head[1].decode())
                if oid not in shallow:
                    pending += (bytes.fromhex(word.decode()) for word in head[2].split()[1::2])
        return found

    def below(self, trees: Iterable[bytes], excluded: Excluded) -> set[bytes]:
        """The trees and all that they hold. Raises `HoldsExcluded` at an excluded path."""
        found = set(trees)
        pending = [("", tree) for tree in found]
        # Versions of one folder share most entries, and a set difference drops those at C speed.
        seen: defaultdict[str, set[bytes]] = defaultdict(set)
        allowed: set[tuple[str, bytes]] = set()
        while pending:
            folder, tree = pending.pop()
            if folder not in seen:
                self._count_folder(folder)
            entries = set(_TREE_ENTRY.findall(self.read(tree)[1])) - seen[folder]
            seen[folder] |= entries
            for entry in entries:
                mode, path, oid = _split(folder, entry)
                if (folder, entry[:-20]) not in allowed:
                    if excluded(path, mode in (*_FOLDER_MODES, _GITLINK_MODE)):
                        raise HoldsExcluded(path)
                    allowed.add((folder, entry[:-20]))
                if mode in _FOLDER_MODES:
                    pending.append((path + "/", oid))
                if mode != _GITLINK_MODE:
                    found.add(oid)
        return found

    def subtree(self, tree: bytes, folder: str) -> bytes | None:
        for name in folder.split("/") if folder else ():
            entries = (_split("", entry) for entry in _TREE_ENTRY.findall(self.read(tree)[1]))
            folders = {path: oid for mode, path, oid in entries if mode in _FOLDER_MODES}
            if name not in folders:
                return None
            tree = folders[name]
        return tree

    def without(self, tree: bytes, excluded: Excluded, folder: str = "") -> bytes:
        """A tree like this one, less what is excluded or missing."""
        self._count_folder(folder)
        kept = []
        for entry in _TREE_ENTRY.findall(self.read(tree)[1]):
            mode, path, oid = _split(folder, entry)
            if excluded(path, mode in (*_FOLDER_MODES, _GITLINK_MODE)):
                continue
            if mode != _GITLINK_MODE and oid not in self:
                continue
            if mode in _FOLDER_MODES:
                oid = self.without(oid, excluded, path + "/")
                if not self.read(oid)[1]:
                    continue
            kept.append(entry[:-20] + oid)
        return self.make(ObjectType.TREE, b"".join(kept))

    def _count_folder(self, folder: str) -> None:
        self._folders_seen += 1
        if self._folders_seen > MAX_FOLDERS or folder.count("/") > MAX_DEPTH:
            raise UnusableRepo(
                f"its history has over {MAX_FOLDERS:,} folders, or nests them over {MAX_DEPTH} deep"
            )


def object_id(kind: ObjectType, content: bytes) -> bytes:
    """Several times quicker than libgit2, whose SHA-1 also looks for collisions."""
    digest = hashlib.sha1(f"{kind.name.lower()} {len(content)}\0".encode(), usedforsecurity=False)
    digest.update(content)
    return digest.digest()


def _split(folder: str, entry: bytes) -> tuple[bytes, str, bytes]:
    mode, _, name = entry[:-21].partition(b" ")
    return mode, folder + os.fsdecode(name), entry[-20:]
