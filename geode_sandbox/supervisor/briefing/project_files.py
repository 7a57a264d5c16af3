"""A project's files that are meant for a model: those that are trusted, and those that are data."""

import os
import shlex
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from geode_sandbox.config.notes import MAX_NOTE, note_text, shortened
from geode_sandbox.config.policy import Policy
from geode_sandbox.config.project import unchanged_folder
from geode_sandbox.config.project_folder import FOLDER, is_guide, read_prompt_files
from geode_sandbox.config.trust import trusted_prompts
from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.files import WORKSPACE, Entry
from geode_sandbox.sandbox.workspace.patterns import Patterns
from geode_sandbox.store.sessions import Sessions
from geode_sandbox.supervisor.stored.records import Records

MAX_GUIDE = 32_000

Warn = Callable[[str], None]
Copied = tuple[str, int, Callable[[], bytes]]
"""A file at the top of the workspace: its name, its mode, and a way to read it."""


def trusted_files(repo: str | Path | None, policy: Policy, warn: Warn) -> dict[str, bytes]:
    """By their paths from the repo. Empty unless all are just as the operator trusted them."""
    if repo is None:
        return {}
    root = Path(os.path.realpath(repo))
    remedy = f"Read them, then run `geode-sandbox trust {shlex.quote(str(root))}`."
    if not (digest := trusted_prompts().get(str(root))):
        if any(os.path.lexists(root / FOLDER / n) for n in ("skills", "rules", "MEMORY.md")):
            warn(f"The skills and notes in {root / FOLDER} are not trusted, so not used. {remedy}")
        return {}
    if not (found := unchanged_folder(root, digest, read_prompt_files)):
        warn(f"The project's guide, skills or notes have changed since they were trusted. {remedy}")
        return {}
    excluded = Patterns(policy.workspace.exclude)
    return {path: data for path, data in found.files.items() if not excluded.covers(path)}


def copied_in(records: Records) -> Iterable[Copied]:
    """From the stored base, so it is the same for a URL, and nothing that was left out is there."""
    if not (records.record.repo or records.record.url):
        return
    for path, state in Sessions(records.state).base(records.record)["states"]:
        if state and is_guide(name := path.removeprefix(f"{WORKSPACE}/")):
            entry = Entry(*state)

            def read(entry: Entry = entry) -> bytes:
                if not entry.stored:
                    return bytes(MAX_NOTE + 1) if entry.size > MAX_NOTE else b""
                with records.log.blobs.open(entry.digest) as file:
                    return file.read(MAX_NOTE + 1)

            yield name, entry.mode, read


def guides_as_data(files: Iterable[Copied], warn: Warn, redact: Callable[[str], str]) -> list[str]:
    """Each with its name on the first line. Of a name's hundreds of spellings, one counts."""
    texts: dict[str, str] = {}
    for name, mode, read in sorted(files, key=lambda file: file[0]):
        if name.lower() in texts:
            continue
        try:
            if stat.S_ISLNK(mode):
                warn(f"{name} is a symlink, which is not followed, so the model is not shown it.")
            elif stat.S_ISREG(mode) and (text := note_text(read(), name)):
                texts[name.lower()] = f"{name}\n\n{shortened(redact(text), MAX_GUIDE)}"
        except UsageError as error:
            warn(f"{error} The model is not shown it.")
    return list(texts.values())
