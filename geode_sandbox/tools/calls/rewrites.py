"""What a rewrite of a call, by middleware or a hook, may not do."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from geode_sandbox.config.policy import Policy
from geode_sandbox.tools.calls.call import Call
from geode_sandbox.tools.tool import STRICTNESS, BadArguments, Effect


@dataclass(frozen=True)
class ToolRequest:
    """What request middleware is given. It returns another, or None to leave the call alone."""

    name: str
    arguments: dict[str, Any]


def downgrade(old: Call, new: Call, policy: Policy) -> tuple[str, str] | None:
    """The error type, and what was weakened. Both calls are in scope."""
    before, after = old.plan.tools[old.name], new.plan.tools[new.name]
    if before.personal and not after.personal:
        return "privacy_downgrade", "turn a call with personal data into a public one"
    if STRICTNESS[after.ruling(policy).decision] < STRICTNESS[before.ruling(policy).decision]:
        return "policy_downgrade", "lower the approval that a call needs"
    if after.in_child and not before.in_child:
        return "policy_downgrade", "lift a call's restriction on children"
    was, becomes = _effect(old, policy), _effect(new, policy)
    if was == "refused" and becomes != "refused":
        return "policy_downgrade", "get a call past a rule that denies it"
    if was not in (None, "read") and becomes not in (None, "refused", was):
        return "policy_downgrade", f"change a call's effect from {was} to {becomes}"
    return None


def _effect(call: Call, policy: Policy) -> Effect | str | None:
    """None where the arguments are wrong, which the schema gate will say."""
    with suppress(BadArguments):
        tool = call.plan.tools[call.name].parse(call.arguments)
        return "refused" if tool.objection(policy) else tool.effect()
    return None
