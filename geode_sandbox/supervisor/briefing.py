"""Gathering what a session's model is told."""

from geode_sandbox.agent.prompt import Briefing
from geode_sandbox.config.policy import Policy
from geode_sandbox.store.sessions import SessionRecord
from geode_sandbox.supervisor import networking
from geode_sandbox.supervisor.options import Options


def briefing_for(record: SessionRecord, policy: Policy, options: Options) -> Briefing:
    return Briefing(
        has_repo=bool(record.repo or record.url),
        is_root=(options.launch or record).user in ("root", "0"),
        network=networking.describe(policy, options.launch),
        workdir=options.launch.workdir if options.launch else None,
        check=options.check,
        model=options.model or "",
        time_budget=options.turn_seconds,
        directives=options.directives,
    )
