"""Which projects' `.geode-sandbox` folders the operator has trusted, and with what content."""

import json
import os
from pathlib import Path

from geode_sandbox.config.folders import config_folder
from geode_sandbox.config.private_files import changing, read_private, replace_private
from geode_sandbox.core.errors import StorageError

_VERSION = 1


def trusted_projects() -> dict[str, str]:
    """The digest that was trusted, by the project's resolved path."""
    data = read_private(_path())
    try:
        stored = {"version": _VERSION, "projects": {}} if data is None else json.loads(data)
    except ValueError:
        stored = None
    match stored:
        case {"version": version, "projects": dict(projects)} if version == _VERSION:
            return projects
    raise StorageError(
        f"{_path()} is damaged, or was written by a newer geode-sandbox. Upgrade, or remove it and "
        "run `geode-sandbox trust` in each project again."
    )


def trusted_digest(repo: Path) -> str | None:
    return trusted_projects().get(os.path.realpath(repo))


def grant(repo: Path, digest: str) -> None:
    with changing(_path()):
        _store(trusted_projects() | {os.path.realpath(repo): digest})


def revoke(repo: Path) -> bool:
    """False if it was not trusted."""
    with changing(_path()):
        projects = trusted_projects()
        if projects.pop(os.path.realpath(repo), None) is None:
            return False
        _store(projects)
    return True


def _path() -> Path:
    return config_folder() / "trust.json"


def _store(projects: dict[str, str]) -> None:
    text = json.dumps({"version": _VERSION, "projects": projects}, indent=2, sort_keys=True)
    replace_private(_path(), f"{text}\n".encode())
