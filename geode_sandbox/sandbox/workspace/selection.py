"""Which changes `apply` takes, by `--only` and the policy's `protect`."""

import posixpath
from collections.abc import Sequence

from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.files import WORKSPACE, Change
from geode_sandbox.sandbox.workspace.paths import fold, parents, relative
from geode_sandbox.sandbox.workspace.patterns import Patterns


def select(
    changes: Sequence[Change], *, only: Sequence[str], protect: Sequence[str]
) -> tuple[list[Change], list[Change]]:
    """The changes to apply, and the protected ones that are held back.

    To release a protected path, `only` must name it, or a folder that is protected as a whole.
    `--only .` or `--only src` is no sign that the user has noticed it.
    """
    patterns = [fold(pattern) for pattern in protect]
    protected = Patterns(patterns)

    def is_whole_folder_protected(folder: str) -> bool:
        # Only a wildcard or a rule for the folder can match a name that no file can have.
        return protected.covers(f"{fold(folder)}/\0")

    def is_protected(path: str, change: Change) -> bool:
        if protected.covers(fold(path)):
            return True
        # A symlink in a folder's place would supply all that is below that folder.
        return bool(change.after and change.after.is_link) and (
            is_whole_folder_protected(path)
            or any(pattern.lstrip("/").startswith(fold(path) + "/") for pattern in patterns)
        )

    named = {_normalise(name): name for name in only}
    unmatched = dict(named)
    chosen: list[Change] = []
    held_back: list[Change] = []
    for change in changes:
        path = relative(change.path)
        names = [name for name in (WORKSPACE, *parents(path), path) if name in named]
        if only and not names:
            continue
        for name in names:
            unmatched.pop(name, None)
        released = any(
            name == path or (name != WORKSPACE and is_whole_folder_protected(name))
            for name in names
        )
        (held_back if not released and is_protected(path, change) else chosen).append(change)
    if unmatched:
        raise UsageError(
            f"The session changed nothing at {', '.join(map(repr, unmatched.values()))}. "
            "Give --only a path that `diff` shows, relative to the top of the workspace."
        )
    return chosen, held_back


def _normalise(name: str) -> str:
    return relative(posixpath.normpath(posixpath.join(WORKSPACE, name)))
