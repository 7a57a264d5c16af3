"""Which changes `apply` takes, by `--only` and the policy's `protect`."""

from collections.abc import Sequence

from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.files import WORKSPACE, Change, from_workspace
from geode_sandbox.sandbox.workspace.paths import fold, parents, relative
from geode_sandbox.sandbox.workspace.patterns import Patterns, literally


class _Protection:
    def __init__(self, lines: list[str]) -> None:
        self._lines, self._patterns = lines, Patterns(lines)

    def holds(self, path: str, change: Change) -> bool:
        if self._patterns.covers(fold(path)):
            return True
        # A symlink in a folder's place would supply all that is below that folder.
        if not (change.after and change.after.is_link):
            return False
        spellings = f"{fold(path)}/", f"{literally(fold(path))[1:]}/"
        return self._holds_all_of(path) or any(
            line.lstrip("/").startswith(spellings) for line in self._lines
        )

    def within(self, folder: str) -> "_Protection":
        """Naming a folder lifts only the lines for all of it, so no added line can lift another."""
        if folder == WORKSPACE or not self._holds_all_of(folder):
            return self
        return _Protection([n for n in self._lines if not _Protection([n])._holds_all_of(folder)])

    def _holds_all_of(self, folder: str) -> bool:
        # Only a wildcard or a rule for the folder can match a name that no file can have.
        return self._patterns.covers(f"{fold(folder)}/\0")


def select(
    changes: Sequence[Change], *, only: Sequence[str], protect: Sequence[str]
) -> tuple[list[Change], list[Change]]:
    """The changes to apply, and the protected ones that are held back.

    To release a protected path, `only` must name it, or a folder that is protected as a whole.
    `--only .` or `--only src` is no sign that the user has noticed it.
    """
    protection = _Protection([fold(pattern) for pattern in protect])
    named = {_normalise(name): name for name in ([only] if isinstance(only, str) else only)}
    within = {name: protection.within(name) for name in named}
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
        is_held = protection.holds(path, change) and all(
            name != path and within[name].holds(path, change) for name in names
        )
        (held_back if is_held else chosen).append(change)
    if unmatched:
        raise UsageError(
            f"The session changed nothing at {', '.join(map(repr, unmatched.values()))}. "
            "Give --only a path that `diff` shows, relative to the top of the workspace."
        )
    return chosen, held_back


def _normalise(name: str) -> str:
    return relative(from_workspace(name))
