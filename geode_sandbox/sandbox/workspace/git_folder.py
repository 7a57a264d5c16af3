"""The `.git` that the container gets. We write every file of it, and copy none."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

import pygit2

from geode_sandbox.core.progress import Report
from geode_sandbox.sandbox.workspace.git_index import IndexEntry, format_index
from geode_sandbox.sandbox.workspace.history import History, HistoryPacker
from geode_sandbox.sandbox.workspace.ignore import BUILT_IN
from geode_sandbox.sandbox.workspace.repository import Repo, UnusableRepo

# Git does not take a folder for a repo without these, even when they are empty.
FOLDERS = ("objects", "refs")

# The settings without which `git status` would call unchanged files modified.
_SWITCHES = ("filemode", "symlinks", "autocrlf")


def git_files(
    repo: Repo,
    index: list[IndexEntry],
    *,
    place: str,
    part: str,
    exclude: Sequence[str],
    cache: Path,
    report: Report,
) -> tuple[dict[str, bytes | Path], str]:
    """Each file's content by its path in `.git`, and a notice if the history is not whole."""
    try:
        packer = HistoryPacker(repo, place=place, part=part, exclude=exclude, cache=cache)
        history = packer.pack_history(report)
        index, staged = packer.pack_staged(index, history.packs)
        config = _config(repo.git.config)
    except (pygit2.GitError, OSError, ValueError, LookupError, struct.error) as error:
        raise UnusableRepo(f"its git data cannot be read ({error})") from error
    files: dict[str, bytes | Path] = {
        **_references(history),
        "config": config,
        "index": format_index(index),
        "info/exclude": "".join(f"{name}\n" for name in BUILT_IN).encode(),
    }
    for path in packer.cache.files(history.packs + staged):
        files[f"objects/pack/{path.name}"] = path
    return files, history.notice


def _references(history: History) -> dict[str, bytes]:
    head = history.head.hex() if history.head else ""
    texts = {"HEAD": f"ref: {history.branch}\n" if history.branch else f"{head}\n"}
    if history.branch and head:
        texts[history.branch] = f"{head}\n"
    if history.tags:
        lines = (f"{oid.hex()} {name}\n" for name, oid in sorted(history.tags.items()))
        texts["packed-refs"] = "".join(lines)
    if history.shallow:
        texts["shallow"] = "".join(f"{oid.hex()}\n" for oid in history.shallow)
    return {name: os.fsencode(text) for name, text in texts.items()}


def _config(host: pygit2.Config) -> bytes:
    lines = ["[core]", "\trepositoryformatversion = 0", "\tbare = false"]
    for name in _SWITCHES:
        if f"core.{name}" in host and (value := host[f"core.{name}"]) in ("true", "false", "input"):
            lines.append(f"\t{name} = {value}")
    # A background repack would show in receipts as changes that no call made.
    lines += ["[gc]", "\tauto = 0", "[maintenance]", "\tauto = false"]
    lines += ["[submodule]", "\tactive = ."]
    return "".join(f"{line}\n" for line in lines).encode()
