"""What the operator started the server with. No caller can widen it."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from geode_sandbox.supervisor.modes import MODES

AGENTS_AT_ONCE = 4


@dataclass
class Terms:
    container: dict[str, Any]
    """Keywords of `Session.open`, for every session."""
    agent: dict[str, Any]
    """More of them, for `run_agent`."""
    session: str | None = None
    """The id of the session whose tools are offered."""
    agents: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(AGENTS_AT_ONCE))

    def time_budget(self, wanted: float | None) -> float:
        most = float(self.agent.get("time_budget") or MODES["headless"].time_budget or 0)
        return min(wanted or most, most)
