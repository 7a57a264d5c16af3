"""A repo's dependency files, and the option that would install what they name."""

import re
import shlex
from collections.abc import Sequence

from geode_sandbox.core.files import Item
from geode_sandbox.sandbox.images.recipe import OUR_IMAGES

_DEPENDENCY_FILE = re.compile(
    r"(?:^|/)(?:[\w.-]*(?:requirements|constraints)[\w.-]*\.(?:txt|in)|requirements/[^/]+\.txt"
    r"|pyproject\.toml|setup\.(?:py|cfg)|Pipfile|environment\.ya?ml|package\.json|package-lock\.json"
    r"|npm-shrinkwrap\.json|pnpm-lock\.yaml|Cargo\.toml|go\.(?:mod|sum)|Gemfile|pom\.xml"
    r"|build\.gradle(?:\.kts)?|composer\.json|[^/]+\.lock)$"
)
_LIKELY_SETUPS = {
    "requirements.txt": ("pip install -r requirements.txt", "pip"),
    "pyproject.toml": ("pip install -e .", "pip"),
    "setup.py": ("pip install -e .", "pip"),
    "package-lock.json": ("npm ci", "npm"),
    "package.json": ("npm install", "npm"),
}


def dependency_files(items: Sequence[Item]) -> list[str]:
    return [item.path for item in items if _DEPENDENCY_FILE.search(item.path)]


def likely_option(items: Sequence[Item], image: str) -> str | None:
    found = [path for path in dependency_files(items) if "/" not in path]
    name = next((name for name in _LIKELY_SETUPS if name in found), None)
    if name is None and not found:
        return None
    command, client = _LIKELY_SETUPS.get(name or "", ("COMMAND", "HOST"))
    lacks_npm = client == "npm" and image in OUR_IMAGES
    return (
        f"The repo has {name or found[0]}, and the container has no network. If the task needs "
        f"those dependencies, add --setup {shlex.quote(command)} to install them first, or "
        f"--allow {client} to let the agent do it."
        + (" Our base image has no npm, so also name one that has with --image." * lacks_npm)
    )
