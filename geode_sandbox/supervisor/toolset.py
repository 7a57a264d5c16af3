"""Which tools a session has."""

from collections.abc import Sequence

from geode_sandbox.tools.plan import AGENT_TOOLS, Plan
from geode_sandbox.tools.tool import Tool
from geode_sandbox.tools.workshop import Workshop


class Toolset:
    def __init__(self, workshop: Workshop, extra: Sequence[type[Tool]]) -> None:
        self._workshop, self._extra = workshop, extra
        self._plan: Plan | None = None

    async def plan(self, refresh: bool = False) -> Plan:
        """A turn starts with a refresh, and keeps that plan to its end."""
        if refresh or self._plan is None:
            everything = Plan([*AGENT_TOOLS.tools.values(), *self._extra])
            self._plan = everything.bound_to(self._workshop.policy).usable_in(self._workshop)
        return self._plan
