"""Committing a session's changes to a new branch, with the user's checkout left as it is."""

import hashlib
import io
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pygit2
from pygit2.enums import FileMode

from geode_sandbox.core.errors import ApplyRefused, UsageError
from geode_sandbox.core.files import MAX_STORED_FILE, Change, Entry
from geode_sandbox.sandbox.workspace.patch import git_mode
from geode_sandbox.sandbox.workspace.paths import (
    Folders,
    find_work_tree,
    is_work_tree,
    parents,
    relative,
)
from geode_sandbox.sandbox.workspace.refusals import (
    CopyContent,
    copy_verified,
    host_entry,
    refuse,
    same_content,
    unsafe_paths,
)
from geode_sandbox.sandbox.workspace.repository import UnusableRepo, open_repo
from geode_sandbox.sandbox.workspace.transaction import set_owner


def commit_to_branch(
    root: Path, name: str, changes: Sequence[Change], copy_content: CopyContent, message: str
) -> str:
    """Make the branch, one commit ahead of HEAD, and give that commit's id."""
    root = Path(os.path.realpath(root))
    top = find_work_tree(root)
    if top is None:
        raise UsageError(f"{root} is not in a git repository. Apply without --branch.")
    try:
        repo = open_repo(top)
        reference = _new_reference(repo.git, name)
        draft = _Draft(repo.git, top, root)
        refuse(
            draft.problems(changes),
            "Check out the commit that the session started from, or name the other paths with "
            "--only. `diff` and `cp` still give the session's versions.",
        )
        with _new_files_given_to_owner(repo.common_folder):
            commit = draft.commit(changes, copy_content, message)
            repo.git.create_reference_direct(reference, commit, False)
    except UnusableRepo as why:
        raise UsageError(f"{top} cannot take a branch: {why}. Apply without --branch.") from why
    except (pygit2.GitError, OSError, ValueError, KeyError) as error:
        raise ApplyRefused(
            f"The branch {name!r} could not be made in {top}: {error}. "
            "Check the repository's free space and permissions, or apply without --branch."
        ) from error
    return str(commit)


def _new_reference(git: pygit2.Repository, name: str) -> str:
    reference = f"refs/heads/{name}"
    is_odd = name == "HEAD" or name.startswith("-") or not name.isprintable()
    if is_odd or not pygit2.reference_is_valid_name(reference):
        raise UsageError(f"{name!r} is not a valid branch name. Choose one like fix/login.")
    taken = {*map(os.fsdecode, git.raw_listall_references())}
    # HEAD can name a branch that has no commit yet, and making that one would move HEAD.
    taken.add(str(git.lookup_reference("HEAD").target))
    for other in taken:
        if other == reference or other in parents(reference) or reference in parents(other):
            short = other.removeprefix("refs/heads/")
            raise UsageError(f"The branch {short!r} already exists. Choose another name.")
    return reference


class _Draft:
    """The next commit. Of HEAD, it looks only at the folders that the changes are in."""

    def __init__(self, git: pygit2.Repository, top: Path, root: Path) -> None:
        self._git = git
        self._root, self._folders = root, Folders(root)
        self._lead = "" if root == top else root.relative_to(top).as_posix() + "/"
        self._head = None if git.head_is_unborn else git.head.peel(pygit2.Commit)
        self._listing = cache(self._list)
        self._is_other_repo = cache(self._is_repo)

    def problems(self, changes: Sequence[Change]) -> dict[str, str]:
        problems = unsafe_paths(self._root, changes)
        changed = {self._lead + relative(change.path) for change in changes}
        for change in changes:
            path = relative(change.path)
            if path in problems:
                continue
            if self._is_submodule(path) or any(map(self._is_other_repo, parents(path))):
                problems[path] = "is in a submodule or a nested repository"
            elif change.after and not changed.issuperset(self._in_the_way(self._lead + path)):
                problems[path] = "clashes with a file, a symlink or a folder in HEAD"
            elif self._conflicts(path, change):
                problems[path] = "is not in HEAD, nor in your folder, as the session found it"
        return problems

    def commit(
        self, changes: Sequence[Change], copy_content: CopyContent, message: str
    ) -> pygit2.Oid:
        index = pygit2.Index()
        if self._head:
            index.read_tree(self._head.tree)
        for change in changes:
            if self._file(path := self._lead + relative(change.path)) is not None:
                index.remove(path)
        for change in changes:
            if after := change.after:
                path = self._lead + relative(change.path)
                blob = self._store(change, after, copy_content)
                index.add(pygit2.IndexEntry(path, blob, self._mode(path, change, after)))
        tree = index.write_tree(self._git)
        author = self._author()
        parent_ids = [self._head.id] if self._head else []
        text = message.rstrip("\n") + "\n"
        return self._git.create_commit(None, author, author, text, tree, parent_ids)

    def _list(self, folder: str) -> dict[str, pygit2.Object]:
        """What HEAD has in a folder, by whole path."""
        if folder:
            tree = self._listing(os.path.dirname(folder)).get(folder)
        else:
            tree = self._head.tree if self._head else None
        entries = tree if isinstance(tree, pygit2.Tree) else ()
        return {os.path.join(folder, os.fsdecode(each.raw_name or b"")): each for each in entries}

    def _file(self, path: str) -> pygit2.Object | None:
        """HEAD's file, symlink or submodule at a path."""
        entry = self._listing(os.path.dirname(path)).get(path)
        return None if isinstance(entry, pygit2.Tree) else entry

    def _in_the_way(self, path: str) -> Iterator[str]:
        """HEAD's files above a path, at it and below it."""
        yield from (folder for folder in parents(path) if self._file(folder) is not None)
        pending = [path]
        while pending:
            if self._file(name := pending.pop()) is None:
                pending += self._listing(name)
            else:
                yield name

    def _is_submodule(self, path: str) -> bool:
        entry = self._file(self._lead + path)
        return entry is not None and entry.filemode == FileMode.COMMIT

    def _is_repo(self, folder: str) -> bool:
        here = self._root / folder
        return self._is_submodule(folder) or (is_work_tree(here) and not here.is_symlink())

    def _conflicts(self, path: str, change: Change) -> bool:
        def is_known(entry: Entry | None) -> bool:
            return same_content(entry, change.before) or same_content(entry, change.after)

        # Where HEAD differs but the folder does not, the session began from uncommitted work.
        return not is_known(host_entry(self._folders, path)) and not is_known(self._committed(path))

    def _committed(self, path: str) -> Entry | None:
        entry = self._file(self._lead + path)
        if entry is None:
            return None
        content = self._git[entry.id].read_raw()
        if entry.filemode == FileMode.LINK:
            return Entry(stat.S_IFLNK, target=os.fsdecode(content))
        return Entry(stat.S_IFREG, digest=hashlib.sha256(content).hexdigest())

    def _mode(self, path: str, change: Change, after: Entry) -> FileMode:
        """HEAD's run bit, unless the session changed it. Some disks show every file as runnable."""
        entry = self._file(path)
        unchanged = change.before and after.is_file and git_mode(change.before) == git_mode(after)
        if unchanged and entry is not None and entry.filemode != FileMode.LINK:
            return FileMode(entry.filemode)
        return FileMode(git_mode(after))

    def _store(self, change: Change, after: Entry, copy_content: CopyContent) -> pygit2.Oid:
        if after.is_link:
            return self._git.create_blob(os.fsencode(after.target))
        if after.size <= MAX_STORED_FILE:
            copy_verified(change, copy_content, content := io.BytesIO())
            return self._git.create_blob(content.getvalue())
        with tempfile.NamedTemporaryFile() as file:
            copy_verified(change, copy_content, file)
            return self._git.create_blob_fromdisk(file.name)

    def _author(self) -> pygit2.Signature:
        config = self._git.config
        if all(key in config and config[key] for key in ("user.name", "user.email")):
            return self._git.default_signature
        return pygit2.Signature("geode-sandbox", "sandbox@localhost")


@contextmanager
def _new_files_given_to_owner(git_folder: Path) -> Iterator[None]:
    """Folders of root's in `.git` would make the owner's own next commit fail."""
    owner = git_folder.stat()
    if os.geteuid() != 0 or owner.st_uid == 0:
        yield
        return

    def listing() -> set[Path]:
        tops = [git_folder / name for name in ("objects", "refs", "logs")]
        return {path for top in tops if top.exists() for path in (top, *top.rglob("*"))}

    before = listing()
    try:
        yield
    finally:
        for path in listing() - before:
            set_owner(path, owner.st_uid, owner.st_gid)
