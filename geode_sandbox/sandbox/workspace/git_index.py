"""Git's index file, read and written with no I/O.

pygit2 hides an entry's flags (conflict stage, sparse checkout, intent to add), without which
`git status` in the container would differ from the host's.
"""

import hashlib
import stat
import struct
from collections.abc import Sequence
from typing import NamedTuple

from geode_sandbox.sandbox.workspace.packs import read_offset
from geode_sandbox.sandbox.workspace.repository import UnusableRepo

GITLINK = 0o160000

# The stat fields are skipped, and written as zeros: they describe the host's disk.
_ENTRY = struct.Struct(">24xI12x20sH")
_EXTENDED = 0x4000
_STAGE = 0x3000
_NAME_LENGTH = 0x0FFF


class IndexEntry(NamedTuple):
    path: str
    mode: int
    oid: bytes
    stage_bits: int = 0
    extended_flags: bytes = b""

    @property
    def is_folder(self) -> bool:
        """A submodule, or a folder that a sparse checkout left out."""
        return self.mode in (GITLINK, stat.S_IFDIR)


def parse_index(data: bytes) -> list[IndexEntry]:
    try:
        return _parse(data)
    except (struct.error, ValueError, IndexError) as error:
        raise UnusableRepo("its index is damaged (`git reset` rebuilds it)") from error


def _parse(data: bytes) -> list[IndexEntry]:
    magic, version, count = struct.unpack_from(">4sII", data)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("unknown index format")
    entries = []
    start, name = 12, b""
    for _ in range(count):
        mode, oid, flags = _ENTRY.unpack_from(data, start)
        at = start + _ENTRY.size
        extended = data[at : at + 2] if flags & _EXTENDED else b""
        at += len(extended)
        if version == 4:
            dropped, at = read_offset(data, at)
            end = data.index(0, at)
            name = name[: len(name) - dropped] + data[at:end]
            start = end + 1
        else:
            end = data.index(0, at)
            name = data[at:end]
            start += (end - start + 8) & ~7
        if len(name) > _NAME_LENGTH:
            raise ValueError("path too long")
        path = name.decode("utf-8", "surrogateescape")
        if "/../" not in f"/{path}/":
            entries.append(IndexEntry(path, mode, oid, flags & _STAGE, extended))
    while start < len(data) - 20:
        extension, size = struct.unpack_from(">4sI", data, start)
        if extension == b"link":
            raise UnusableRepo("its index is split (`git update-index --no-split-index` joins it)")
        start += 8 + size
    return entries


def format_index(entries: Sequence[IndexEntry]) -> bytes:
    version = 3 if any(entry.extended_flags for entry in entries) else 2
    parts = [struct.pack(">4sII", b"DIRC", version, len(entries))]
    for path, mode, oid, stage_bits, extended in entries:
        name = path.encode("utf-8", "surrogateescape")
        flags = stage_bits | len(name) | (_EXTENDED if extended else 0)
        record = _ENTRY.pack(mode, oid, flags) + extended + name
        parts.append(record + bytes(8 - len(record) % 8))
    if any(entry.mode == stat.S_IFDIR for entry in entries):
        parts.append(b"sdir\0\0\0\0")  # Says that an entry may stand for a whole sparse folder.
    body = b"".join(parts)
    return body + hashlib.sha1(body, usedforsecurity=False).digest()
