"""glob: the paths that match a pattern."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator

from .. import wire
from ..places import UNRECORDED
from .job import Job, Refusal, in_git

# `**` stays out of these, which would crowd out the project's own files. Name one to search it.
_BULKY = frozenset({".git", "node_modules", ".venv", "__pycache__"})
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 256


def glob(job: Job) -> wire.Fields:
    if not os.path.isdir(job.path):
        raise Refusal(f"{job.path} is not a folder.")
    found: set[str] = set()
    for pattern in _alternatives(job.request["pattern"]):
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        paths = _match("/" if pattern.startswith("/") else job.path, parts)
        found.update(filter(os.path.isdir, paths) if pattern.endswith("/") else paths)
    if job.request["outside_git"]:
        found = {path for path in found if not in_git(os.path.realpath(path))}
    return {"paths": sorted(found)[: job.request["limit"]], "count": len(found)}


def _alternatives(pattern: str) -> list[str]:
    pending, done = [pattern], []
    while pending:
        pattern = pending.pop()
        if braces := _BRACES.search(pattern):
            head, tail = pattern[: braces.start()], pattern[braces.end() :]
            pending += [head + choice + tail for choice in braces[1].split(",")]
        else:
            done.append(pattern)
        if len(done) > _MAX_ALTERNATIVES:
            raise Refusal(f"The pattern has over {_MAX_ALTERNATIVES} alternatives. Split it.")
    return done


def _match(folder: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield folder
        return
    part, rest = parts[0], parts[1:]
    if part == "**":
        while rest[:1] == ["**"]:
            rest = rest[1:]
        yield from _match_at_any_depth(folder, rest or ["*"])
    elif not any(mark in part for mark in "*?["):
        if os.path.lexists(path := os.path.join(folder, part)):
            yield from _match(path, rest)
    else:
        matches = _matcher(part)
        for entry in _entries(folder):
            if matches(entry.name):
                yield from _match(entry.path, rest)


def _match_at_any_depth(top: str, parts: list[str]) -> Iterator[str]:
    matches, folders = _matcher(parts[0]), [top]
    while folders:
        for entry in _entries(folders.pop()):
            if matches(entry.name):
                yield from _match(entry.path, parts[1:])
            wanted = entry.name not in _BULKY and entry.path not in UNRECORDED
            if wanted and entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)


def _matcher(part: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(part)).match


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
