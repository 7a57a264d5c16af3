"""Changes as a git patch. libgit2 writes the hunks; the headers, which it cannot, are ours."""

import os
import re
import stat
from collections.abc import Callable, Sequence
from typing import IO

import pygit2
from pygit2.enums import DiffOption, ObjectType

from geode_sandbox.core.files import Change, Entry
from geode_sandbox.sandbox.workspace.objects import object_id
from geode_sandbox.sandbox.workspace.paths import relative

Content = Callable[[str], bytes]
"""Gives a file's bytes by their SHA-256."""

_NEEDS_ESCAPE = re.compile(rb'["\\]|[^ -~]')
_ESCAPES = {b'"': rb"\"", b"\\": rb"\\", b"\n": rb"\n", b"\t": rb"\t"}
_BODY = re.compile(rb"^(?:@@ |GIT binary patch\n)", re.MULTILINE)
_NO_OBJECT = "0" * 40


def git_mode(entry: Entry) -> int:
    """The mode as git records it: a symlink, or a file with or without its run bit."""
    if entry.is_link:
        return stat.S_IFLNK
    return stat.S_IFREG | (0o755 if entry.mode & stat.S_IXUSR else 0o644)


def write_patch(changes: Sequence[Change], content: Content, out: IO[bytes]) -> None:
    """Write a patch for `git apply`."""
    for change in _visible(changes):
        path, before, after = relative(change.path), change.before, change.after
        if before and after and before.is_link != after.is_link:
            _write_file(path, before, None, content, out)
            _write_file(path, None, after, content, out)
        else:
            _write_file(path, before, after, content, out)


def count_lines(changes: Sequence[Change], content: Content) -> dict[str, tuple[int, int]]:
    """The lines added and removed at each path."""
    counts = {}
    for path, before, after in _visible(changes):
        old, new = _bytes(before, content), _bytes(after, content)
        _, added, removed = pygit2.Patch.create_from(old, new, context_lines=0).line_stats
        counts[path] = added, removed
    return counts


def _visible(changes: Sequence[Change]) -> list[Change]:
    """The changes that git can express, in git's order."""

    def state(entry: Entry | None) -> tuple[int, str, str] | None:
        return entry and (git_mode(entry), entry.digest, entry.target)

    differing = (change for change in changes if state(change.before) != state(change.after))
    return sorted(differing, key=lambda change: os.fsencode(change.path))


def _bytes(entry: Entry | None, content: Content) -> bytes:
    if entry is None:
        return b""
    return os.fsencode(entry.target) if entry.is_link else content(entry.digest)


def _write_file(
    path: str, before: Entry | None, after: Entry | None, content: Content, out: IO[bytes]
) -> None:
    old, new = _bytes(before, content), _bytes(after, content)
    old_name, new_name = _quote("a/" + path), _quote("b/" + path)
    old_mode, new_mode = (f"{git_mode(entry):o}" if entry else "" for entry in (before, after))
    lines = [f"diff --git {old_name} {new_name}"]
    if not before:
        lines.append(f"new file mode {new_mode}")
    elif not after:
        lines.append(f"deleted file mode {old_mode}")
    elif old_mode != new_mode:
        lines += [f"old mode {old_mode}", f"new mode {new_mode}"]
    # `git apply` takes a binary hunk only with both ids in full.
    old_id = object_id(ObjectType.BLOB, old).hex() if before else _NO_OBJECT
    new_id = object_id(ObjectType.BLOB, new).hex() if after else _NO_OBJECT
    if old_id != new_id:
        lines.append(f"index {old_id}..{new_id}" + (f" {new_mode}" if old_mode == new_mode else ""))
    body = _hunks(old, new)
    if body.startswith(b"@@"):
        lines.append(f"--- {old_name if before else '/dev/null'}")
        lines.append(f"+++ {new_name if after else '/dev/null'}")
    out.write("".join(f"{line}\n" for line in lines).encode())
    out.write(body)


def _hunks(old: bytes, new: bytes) -> bytes:
    if old == new:
        return b""
    text = pygit2.Patch.create_from(old, new, flag=DiffOption.SHOW_BINARY).data
    start = _BODY.search(text)
    assert start, "libgit2 writes a hunk for any two contents that differ"
    return text[start.start() :]


def _quote(name: str) -> str:
    """A name in plain ASCII, in git's C-style quotes where it could be misread."""
    raw = os.fsencode(name)
    escaped = _NEEDS_ESCAPE.sub(lambda m: _ESCAPES.get(m[0], b"\\%03o" % ord(m[0])), raw)
    return name if escaped == raw and b" " not in raw else f'"{escaped.decode()}"'
