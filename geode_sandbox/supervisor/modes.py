"""How a session was started, and what follows from that."""

from typing import Literal, NamedTuple

from geode_sandbox.config.policy import Policy

Mode = Literal["interactive", "bench", "ipc", "daemon", "scheduled", "headless", "setup"]


class Rules(NamedTuple):
    may_ask: bool = True
    """Whether an approver that the caller gives is asked."""
    time_budget: float | None = None
    denied: tuple[str, ...] = ()
    is_reproducible: bool = False
    """It gets none of the operator's MCP servers, notes or skills, and no judge by default."""


MODES: dict[Mode, Rules] = {
    "interactive": Rules(),
    "ipc": Rules(),
    "bench": Rules(may_ask=False, is_reproducible=True),
    "daemon": Rules(time_budget=900),
    "scheduled": Rules(may_ask=False, time_budget=1800),
    "headless": Rules(False, 600, ("bash", "terminal", "delegate", "computer")),
    # It runs `--setup` for another session, and is forgotten when that is done.
    "setup": Rules(is_reproducible=True),
}


def in_mode(policy: Policy, mode: Mode) -> Policy:
    """As part of the policy, a denial of bash also limits git and keeps writes out of `.git`."""
    denied = MODES[mode].denied
    return (
        policy.overridden({"tools": {"deny": [*policy.tools.deny, *denied]}}) if denied else policy
    )
