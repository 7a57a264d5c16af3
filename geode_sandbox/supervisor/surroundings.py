"""What a session takes from its process, and not from its options.

The daemon runs a command's session only where its own surroundings would make no difference.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from geode_sandbox.config.folders import config_folder
from geode_sandbox.config.hosts import PACKAGE_CLIENTS

# Keys, the engine, package hosts, proxies, certificates, and git's ignore rules.
_READ = re.compile(
    r".*_API_KEY|.*_PROXY|.*_CA_BUNDLE|(DOCKER|PIP|NPM_CONFIG|SSL|GIT_SSL|GIT_CONFIG|OTEL)_.*"
    r"|KUBECONFIG|NODE_EXTRA_CA_CERTS|XDG_CONFIG_HOME|HOME",
    re.IGNORECASE,
)


class Surroundings(BaseModel, frozen=True):
    code: str
    config: str
    variables: dict[str, str]
    """A hash of each value, so that no key crosses the socket."""


def surroundings() -> Surroundings:
    variables = {name: _hash(value) for name, value in os.environ.items()}
    return Surroundings(code=_CODE, config=str(config_folder().resolve()), variables=variables)


def difference(theirs: Surroundings, options: dict[str, Any]) -> str | None:
    """Why a session with these options would not be the same in this process."""
    from geode_sandbox.config.settings import load_settings
    from geode_sandbox.supervisor.mcp_roster import Roster, sealed_servers
    from geode_sandbox.supervisor.options import choose_policy

    ours = surroundings()
    if theirs.code != ours.code:
        return "it runs another version, or has not been restarted since an upgrade"
    if theirs.config != ours.config:
        return "it has another config.toml"
    roster = Roster(policy := choose_policy(options.get("policy")))
    roster.add_given(sealed_servers(options.get("mcp_servers")))
    roster.add_configured(load_settings(), None)
    named = {*policy.secrets, *roster.host_variables}
    if options.get("setup") or {*policy.network.allow, *options.get("allow", ())} & {
        *PACKAGE_CLIENTS
    }:
        named |= {"PATH", "VIRTUAL_ENV"}  # They decide which client's settings are found.
    with suppress(OSError):
        named |= set(
            re.findall(r"\$\{(\w+)", (config_folder() / "config.toml").read_text("latin-1"))
        )
    for name in sorted({*theirs.variables, *ours.variables}):
        # A key that only the daemon has is the reason to run one.
        is_lent = name.endswith("_API_KEY") and name not in theirs.variables
        differs = theirs.variables.get(name) != ours.variables.get(name)
        if differs and not is_lent and (name in named or _READ.fullmatch(name)):
            return f"its {name} is not yours"
    return None


def _hash(value: str) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()


# An installer writes every file anew. It is read once, so that a daemon keeps what it started as.
_CODE = f"{Path(__file__).resolve()} {Path(__file__).stat().st_mtime_ns}"
