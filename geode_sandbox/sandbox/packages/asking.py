"""Asks a package client on the host about its own configuration."""

import subprocess
from pathlib import Path

from geode_sandbox.core.errors import UsageError

WAIT_SECONDS = 60


class NoClient(UsageError):
    """The host neither has this client nor says where its packages come from."""


def ask(*command: str) -> subprocess.CompletedProcess[str] | None:
    """None if there is no such program. What it prints can hold a password, so never show it."""
    try:
        # In `/`, no file of a repo can configure the client or stand in for one of its modules.
        return subprocess.run(
            command,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=WAIT_SECONDS,
        )
    except FileNotFoundError:
        return None
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"{command[0]} did not report its configuration within {WAIT_SECONDS} s. "
            "Check that it runs, or name the package hosts with --allow HOST."
        ) from None


def settings_text(path: str | Path) -> str:
    """Empty for a file that is missing or not ours to read, as it is to the client."""
    try:
        return Path(path).read_text("utf-8-sig", "replace")
    except OSError:
        return ""


def not_configured(client: str) -> NoClient:
    return NoClient(
        f"`--allow {client}` stands for the hosts that {client} uses on this machine, which has "
        f"neither {client} nor a source configured for it. Set {client} up here, or name each "
        "host with --allow HOST."
    )


def misconfigured(client: str, command: str) -> UsageError:
    return UsageError(
        f"{client} on this machine cannot read its configuration. Run `{command}` to see why, "
        "or name each host with --allow HOST."
    )
