import pytest
from hypothesis import given

from geode_sandbox.core.errors import ApplyRefused, UsageError
from geode_sandbox.sandbox.workspace.branch import commit_to_branch
from tests.sandbox.workspace.trees import (
    Edit,
    Link,
    commit,
    git,
    give_away,
    make_repo,
    needs_root,
    quick,
    read_tree,
    scratch,
    trees,
    write_tree,
)


def branch(folder, before, after, name="agent/fix"):
    edit = Edit(before, after)
    return commit_to_branch(folder, name, edit.changes, edit.copy, "Fix it")


@quick(40)
@given(trees, trees)
def test_the_branch_holds_the_new_tree_and_no_existing_file_changes(before, after):
    with scratch() as top:
        repo = make_repo(top / "repo", before)
        untouched = read_tree(repo, with_git=True)
        made = branch(repo, before, after)
        assert read_tree(repo, with_git=True).items() >= untouched.items()
        assert read_tree(repo) == before
        git(repo, "checkout", "-q", "agent/fix")
        assert (
            git(repo, "rev-parse", "HEAD", "HEAD~") == f"{made}\n{git(repo, 'rev-parse', 'main')}"
        )
        assert read_tree(repo) == after


def test_uncommitted_work_in_a_changed_file_is_included(repo):
    dirty = {"a": b"base\nmine\n", "draft": b"mine\n"}
    write_tree(repo, dirty | {"src/b": b"not touched by the session"})
    git(repo, "config", "user.name", "Ada")
    git(repo, "config", "user.email", "ada@example.org")
    branch(repo, dirty, {"a": b"base\nmine\nagent\n"})
    assert git(repo, "show", "--format=%an: %s", "--name-only", "agent/fix") == "Ada: Fix it\n\na"
    assert git(repo, "show", "agent/fix:a") == "base\nmine\nagent"


def test_a_later_commit_conflicts_only_if_it_changed_the_same_file(repo):
    commit(repo, {"a": b"moved on\n"})
    with pytest.raises(ApplyRefused, match="'a' is not in HEAD"):
        branch(repo, {"a": b"base\n"}, {"a": b"agent\n"})
    branch(repo, {"src/b": b"two\n"}, {"src/b": b"agent\n"})
    assert git(repo, "diff", "--name-only", "main", "agent/fix") == "src/b"


@pytest.mark.parametrize(
    "name", ["main", "main/x", "topic", "a b", "../x", "", "-x", "HEAD", "a\0"]
)
def test_a_taken_or_invalid_name_is_refused(repo, name):
    git(repo, "branch", "topic/one")
    with pytest.raises(UsageError, match="Choose"):
        branch(repo, {}, {"n": b""}, name)


def test_a_plain_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="not in a git repository"):
        branch(tmp_path, {}, {"n": b""})


@pytest.mark.parametrize("path", ["../x", ".GIT/config", "sub/x", "nested/x", "link/x", "src"])
def test_an_unsafe_or_clashing_path_is_refused(repo, path):
    make_repo(repo / "sub", {"s": b""})
    commit(repo, {"link": Link("src")})
    make_repo(repo / "nested", {})
    untouched = read_tree(repo, with_git=True)
    with pytest.raises(ApplyRefused, match=repr(path)):
        branch(repo, {}, {path: b""})
    assert read_tree(repo, with_git=True) == untouched


def test_a_folder_of_a_linked_worktree_commits_at_its_place(repo, tmp_path):
    git(repo, "worktree", "add", "-q", tmp_path / "linked")
    commit(tmp_path / "linked", {"c": b""})
    branch(tmp_path / "linked/src", {"b": b"two\n"}, {"b": b"agent\n"})
    assert git(repo, "diff", "--name-only", "linked", "agent/fix") == "src/b"


def test_an_empty_repo_gets_a_first_commit_and_head_stays_unborn(tmp_path):
    git(tmp_path, "init", "-qb", "main")
    with pytest.raises(UsageError, match="already exists"):
        branch(tmp_path, {}, {"n": b""}, "main")
    made = branch(tmp_path, {}, {"n": b""})
    assert git(tmp_path, "rev-list", "--all") == made


@needs_root
def test_root_leaves_everything_in_git_to_the_repos_owner(repo):
    give_away(repo, 1234)
    branch(repo, {}, {"n": b"new"})
    assert {path.lstat().st_uid for path in repo.rglob("*")} == {1234}
