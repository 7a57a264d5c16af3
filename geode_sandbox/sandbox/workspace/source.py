"""What is copied from the user's folder into the container."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.files import Item
from geode_sandbox.core.progress import Report
from geode_sandbox.sandbox.workspace.git_folder import FOLDERS, git_files
from geode_sandbox.sandbox.workspace.git_index import GITLINK, IndexEntry, parse_index
from geode_sandbox.sandbox.workspace.ignore import IgnoreRules
from geode_sandbox.sandbox.workspace.paths import find_work_tree, is_work_tree, parents
from geode_sandbox.sandbox.workspace.patterns import Patterns
from geode_sandbox.sandbox.workspace.repository import (
    Repo,
    UnusableRepo,
    global_excludes,
    open_repo,
    read_text,
)

MAX_FILES = 500_000
MAX_BYTES = 10 * 2**30

_MAX_NAMED = 10


@dataclass
class Source:
    root: Path
    items: list[Item] = field(default_factory=list)
    """Every folder comes before what it holds."""
    ignore: IgnoreRules = field(default_factory=IgnoreRules)
    notices: list[str] = field(default_factory=list)


class _Checkout(NamedTuple):
    """A repo whose files are at `place` in the workspace, or only those of its folder `part`."""

    repo: Repo
    entries: list[IndexEntry]
    place: str
    part: str


def read_source(folder: Path, *, exclude: Sequence[str], cache: Path, report: Report) -> Source:
    """List what the container gets. Nothing but `cache` is written to."""
    root = Path(os.path.realpath(folder))
    if not os.path.isdir(root):
        problem = "is a file, not a folder" if os.path.exists(root) else "does not exist"
        raise UsageError(f"{folder} {problem}. Give --repo the folder to work on.")
    if not os.access(root, os.R_OK | os.X_OK):
        raise UsageError(f"{folder} cannot be read. Check its permissions.")
    reader = _Reader(root, Patterns(exclude), report)
    reader.walk()
    # After the walk, so that a folder over the limits is refused before any packing.
    for checkout in reader.checkouts:
        reader.add_git_folder(checkout, exclude, cache)
    if reader.excluded:
        reader.source.notices.append(_left_out(sorted(reader.excluded)))
    return reader.source


def _left_out(paths: list[str]) -> str:
    rest = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
    named = ", ".join(map(repr, paths[:_MAX_NAMED]))
    return f"Left out of the container by `exclude` in the policy: {named}{rest}."


class _Reader:
    """Walks the disk. The index only filters that walk, so no path in it can lead elsewhere."""

    def __init__(self, root: Path, exclude: Patterns, report: Report) -> None:
        self.source = Source(root)
        self.checkouts: list[_Checkout] = []
        self.excluded: list[str] = []
        self._exclude = exclude
        self._report = report
        self._tracked: set[str] = set()
        self._tracked_folders: set[str] = set()
        self._bytes = 0

    def walk(self) -> None:
        self._report("Reading the workspace")
        pending = [""]
        while pending:
            folder = pending.pop()
            try:
                with os.scandir(os.path.join(self.source.root, folder)) as found:
                    entries = {entry.name: entry for entry in found}
            except (PermissionError, FileNotFoundError):
                self._note_unreadable(folder)
                continue
            except OSError as error:
                raise UsageError(
                    f"Cannot read {error.filename!r}: {error.strerror}. "
                    "Ignore that folder, or add it to `exclude` in the policy."
                ) from error
            self._learn_rules(folder, entries)
            lead = folder + "/" if folder else ""
            for name in sorted(entries):
                if name.lower() != ".git" and self._visit(lead + name, entries[name]):
                    pending.append(lead + name)

    def add_git_folder(self, checkout: _Checkout, exclude: Sequence[str], cache: Path) -> None:
        repo, index, place, part = checkout
        try:
            files, notice = git_files(
                repo,
                index,
                place=place,
                part=part,
                exclude=exclude,
                cache=cache,
                report=self._report,
            )
        except UnusableRepo as why:
            self._note_unusable(place, why)
            return
        if notice:
            self.source.notices.append(f"{self.source.root / place} {notice}")
        top = os.path.join(place, ".git")
        mtime_ns = (self.source.root / place).stat().st_mtime_ns
        folders = {*FOLDERS, *(folder for name in files for folder in parents(name))}
        for path in (top, *(f"{top}/{folder}" for folder in sorted(folders))):
            self._add(Item(path, stat.S_IFDIR | 0o755, 0, mtime_ns, b""))
        for name, data in files.items():
            size = len(data) if isinstance(data, bytes) else data.stat().st_size
            content = data if isinstance(data, bytes) else str(data)
            self._add(Item(f"{top}/{name}", stat.S_IFREG | 0o644, size, mtime_ns, content))

    def _visit(self, path: str, entry: os.DirEntry[str]) -> bool:
        """List one entry if it is to be copied. True for a folder to go into."""
        is_folder = entry.is_dir(follow_symlinks=False)
        tracked = path in (self._tracked_folders if is_folder else self._tracked)
        if not tracked and self.source.ignore.ignores(path, is_folder):
            return False
        if self._exclude.verdict(path, is_folder):
            self.excluded.append(path + "/" * is_folder)
            return False
        try:
            found = entry.stat(follow_symlinks=False)
            target = os.readlink(os.fsencode(entry)) if stat.S_ISLNK(found.st_mode) else b""
        except (PermissionError, FileNotFoundError):
            self._note_unreadable(path)
            return False
        if is_folder or target:
            self._add(Item(path, found.st_mode, len(target), found.st_mtime_ns, target))
        elif stat.S_ISREG(found.st_mode):
            if found.st_mode & 0o444 == 0o444 or os.access(entry, os.R_OK):
                self._add(Item(path, found.st_mode, found.st_size, found.st_mtime_ns, entry.path))
            else:
                self._note_unreadable(path)
        return is_folder

    def _add(self, item: Item) -> None:
        self.source.items.append(item)
        self._bytes += item.size
        if len(self.source.items) > MAX_FILES:
            limit = f"{MAX_FILES:,} files"
        elif self._bytes > MAX_BYTES:
            limit = f"{MAX_BYTES / 2**30:g} GiB"
        else:
            return
        raise UsageError(
            f"{self.source.root} holds more than {limit}, the most that is copied (reached at "
            f"{item.path!r}). Name a smaller folder with --repo, or add the large parts to "
            ".gitignore or to `exclude` in the policy."
        )

    def _learn_rules(self, folder: str, entries: dict[str, os.DirEntry[str]]) -> None:
        text = read_text(entries[".gitignore"].path) if ".gitignore" in entries else ""
        repo = None
        if ".git" in entries and self._may_be_repo(folder):
            repo = self._open(self.source.root / folder, place=folder)
        elif not folder:
            self._join_outer_repo()
        if repo:
            text = _repo_rules(repo, text)
        self.source.ignore.add(folder, text, is_repo=repo is not None)

    def _may_be_repo(self, folder: str) -> bool:
        # Git takes no notice of a `.git` in a folder whose files it tracks itself.
        has_tracked_files = folder in self._tracked_folders and folder not in self._tracked
        return not has_tracked_files and is_work_tree(self.source.root / folder)

    def _open(self, work_tree: Path, *, place: str) -> Repo | None:
        try:
            repo = open_repo(work_tree)
            self._track(_Checkout(repo, _read_index(repo), place, part=""))
        except UnusableRepo as why:
            self._note_unusable(place, why)
            return None
        return repo

    def _join_outer_repo(self) -> None:
        """Take the rules and the tracked files of the repo that the root is a folder of."""
        root = self.source.root
        if (top := find_work_tree(root)) is None:
            return
        try:
            repo = open_repo(top)
            whole = _read_index(repo)
        except UnusableRepo as why:
            self._note_unusable("", why)
            return
        part = root.relative_to(top).as_posix()
        outer = IgnoreRules()
        for folder in ("", *parents(part)):
            text = read_text(top / folder / ".gitignore")
            outer.add(folder, text if folder else _repo_rules(repo, text))
        index = [
            entry._replace(path=entry.path[len(part) + 1 :])
            for entry in whole
            if entry.path.startswith(part + "/")
        ]
        if index:
            self._track(_Checkout(repo, index, place="", part=part))
        # The user named this folder, so a rule that hides all of it (a dotfiles repo) is moot.
        if not outer.ignores(part, is_folder=True):
            for folder, text in outer.files.items():
                below = root.relative_to(top / folder)
                self.source.ignore.add("../" * len(below.parts) + below.as_posix(), text)

    def _track(self, checkout: _Checkout) -> None:
        self.checkouts.append(checkout)
        lead = checkout.place + "/" if checkout.place else ""
        self._tracked.update(lead + entry.path for entry in checkout.entries)
        for entry in checkout.entries:
            path = lead + entry.path
            folder = path if entry.mode == GITLINK else path.rpartition("/")[0]
            while folder and folder not in self._tracked_folders:
                self._tracked_folders.add(folder)
                folder = folder.rpartition("/")[0]

    def _note_unusable(self, place: str, why: UnusableRepo) -> None:
        self.source.notices.append(f"{self.source.root / place} is copied without git: {why}.")

    def _note_unreadable(self, path: str) -> None:
        self.source.notices.append(f"{path!r} cannot be read, and is left out.")


def _read_index(repo: Repo) -> list[IndexEntry]:
    try:
        return parse_index((repo.git_folder / "index").read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UnusableRepo(f"its index cannot be read ({error.strerror})") from error


def _repo_rules(repo: Repo, gitignore: str) -> str:
    """The three sources of rules at a repo's top, weakest first."""
    texts = (global_excludes(), read_text(repo.common_folder / "info/exclude"), gitignore)
    return "\n".join(text for text in texts if text)
