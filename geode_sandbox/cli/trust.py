"""trust: let a project's own config narrow the policy."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from geode_sandbox.cli import options as o
from geode_sandbox.cli.printing import complain, print_json, say
from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.text import counted, one_line


def trust(
    folder: Annotated[
        str | None, Argument(metavar="[DIR]", help="Default: the work tree around this folder.")
    ] = None,
    revoke: Annotated[bool, Option("--revoke", help="Take the trust back.")] = False,
    show_all: Annotated[bool, Option("--list", help="List the trusted projects.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what it would do.")] = False,
    policy: o.PolicyName = None,
    json: o.Json = False,
) -> None:
    """Let a project's .geode-sandbox folder, as it is now, narrow the policy."""
    if revoke + show_all + dry_run > 1 or (show_all and folder):
        raise UsageError("Give only one of --revoke, --dry-run and --list, and no DIR with --list.")
    if folder == "":
        raise UsageError("DIR is empty. Give the project's folder, or leave it out.")
    if show_all:
        _list(json)
        return
    repo = Path(os.path.realpath(o.repo_folder(folder) or Path.cwd()))
    _revoke(repo, json) if revoke else _grant(repo, policy, dry_run, json)


def _grant(repo: Path, policy_name: str | None, dry_run: bool, json: bool) -> None:
    from geode_sandbox.config.narrowing import narrow
    from geode_sandbox.config.project import CONFIG, project_policy, project_servers
    from geode_sandbox.config.project_folder import FOLDER, read_project_folder
    from geode_sandbox.config.trust import grant
    from geode_sandbox.supervisor.options import choose_policy

    if not os.path.lexists(repo / FOLDER):
        raise UsageError(f"{repo} has no {FOLDER} folder to trust. Its config goes in {CONFIG}.")
    folder, policy = read_project_folder(repo), choose_policy(policy_name)
    result, ignored = narrow(policy, project_policy(repo, folder))
    changes = list(_changes(policy.model_dump(), result.model_dump()))
    servers = {name: each.summary for name, each in project_servers(repo, folder).items()}
    if not dry_run:
        grant(repo, folder.digest)
    if json:
        effect: dict[str, Any]
        effect = {"files": sorted(folder.files), "changes": changes, "ignored": ignored}
        effect |= {"mcp_servers": servers} if servers else {}
        print_json({"path": str(repo), "trusted": not dry_run, "digest": folder.digest, **effect})
        return
    say(one_line(f"{repo / FOLDER} holds {counted(len(folder.files), 'file')}."))
    say("It narrows the policy:" if changes else "It changes nothing in the policy.")
    for change in changes:
        say(one_line(f"  {change['key']}: {_described(**change)}"))
    if ignored:
        say(one_line(f"Ignored, since it would widen the policy: {', '.join(ignored)}."))
    for name, summary in servers.items():
        say(one_line(f"It adds the MCP server {name}: {summary}"))
    say("Nothing was stored." if dry_run else "Trusted, until anything in that folder changes.")


def _changes(old: dict[str, Any], new: dict[str, Any], lead: str = "") -> Iterator[dict[str, Any]]:
    for key, before in old.items():
        after = new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _changes(before, after, f"{lead}{key}.")
        elif _described(key, before, after):
            yield {"key": lead + key, "before": before, "after": after}


def _described(key: str, before: Any, after: Any) -> str:
    """Empty where nothing has changed."""
    if before == after:
        return ""
    if isinstance(before, list):
        added = [f"+{entry}" for entry in after if entry not in before]
        return " ".join(added + [f"-{entry}" for entry in before if entry not in after])
    if key.endswith(("memory", "disk", "max_stored")):
        return f"{before / 2**20:g}m to {after / 2**20:g}m"
    return "removed" if after is None else f"{before} to {after}"


def _revoke(repo: Path, json: bool) -> None:
    from geode_sandbox.config.trust import revoke

    if not revoke(repo):
        raise UsageError(f"{repo} is not trusted. `geode-sandbox trust --list` shows what is.")
    print_json({"path": str(repo), "trusted": False}) if json else say(f"No longer trusted: {repo}")


def _list(json: bool) -> None:
    from geode_sandbox.config.project import unchanged_folder
    from geode_sandbox.config.trust import trusted_projects

    states = {
        path: "trusted" if unchanged_folder(Path(path), digest) else "changed"
        for path, digest in sorted(trusted_projects().items())
    }
    if json:
        print_json([{"path": path, "status": state} for path, state in states.items()])
    elif states:
        say("\n".join(f"{state}  {one_line(path)}" for path, state in states.items()))
    else:
        complain("No project is trusted.")
