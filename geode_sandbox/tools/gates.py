"""The gates that a proposed call must pass. A proposal is not a permission."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import ValidationError

from geode_sandbox.config.policy import Policy, Ruling
from geode_sandbox.core.receipts import Receipt, canonical_json, new_operation
from geode_sandbox.tools.approvals import Approvals, Question
from geode_sandbox.tools.plan import Plan
from geode_sandbox.tools.tool import Tool


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]
    plan: Plan
    operation: str = field(default_factory=new_operation)
    step: int | None = None
    call_id: str | None = None
    problem: str | None = None
    """What was wrong with the arguments before they could even be read."""

    # The gates fill these in.
    ruling: Ruling = field(init=False)
    tool: Tool = field(init=False)

    @cached_property
    def final_arguments(self) -> dict[str, Any]:
        return self.tool.model_dump(exclude_defaults=True)

    @cached_property
    def fingerprint(self) -> str:
        """Without the time-out: with a longer one it is still the same call."""
        arguments = {name: v for name, v in self.final_arguments.items() if name != "timeout"}
        return hashlib.sha256(canonical_json(arguments).encode()).hexdigest()

    def repeats(self, receipt: Receipt) -> bool:
        return (receipt.tool, receipt.arguments_sha256) == (self.name, self.fingerprint)


class Context(NamedTuple):
    policy: Policy
    approvals: Approvals
    unsettled: Mapping[int, Receipt]


class Refusal(NamedTuple):
    error_type: str
    reason: str


async def in_scope(call: Call, context: Context) -> Refusal | None:
    if call.name in call.plan.tools:
        return None
    available = ", ".join(call.plan.tools) or "none"
    reason = f"The tool {call.name!r} is not available in this session. These are: {available}."
    return Refusal("tool_not_available", reason)


async def policy(call: Call, context: Context) -> Refusal | None:
    name = call.plan.tools[call.name].governed_by()
    own = Ruling("allow", "it is the operator's own act")
    call.ruling = context.policy.tools.ruling(name) if name else own
    if call.ruling.decision != "deny":
        return None
    return Refusal("policy_denied", f"The policy denies {name}: {call.ruling.rule}.")


async def schema(call: Call, context: Context) -> Refusal | None:
    if call.problem:
        return Refusal("invalid_tool_input", call.problem)
    tool = call.plan.tools[call.name]
    given = {name: value for name, value in call.arguments.items() if value is not None}
    try:
        call.tool = tool.model_validate(given)
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, each['loc']))}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()[:5]
        )
        takes = ", ".join(tool.model_fields)
        return Refusal("invalid_tool_input", f"{problems}. {call.name} takes: {takes}.")
    return None


async def policy_on_arguments(call: Call, context: Context) -> Refusal | None:
    objection = call.tool.objection(context.policy)
    return Refusal("policy_denied", objection) if objection else None


async def approval(call: Call, context: Context) -> Refusal | None:
    repeats = [number for number, receipt in context.unsettled.items() if call.repeats(receipt)]
    if repeats:
        reason = f"it repeats receipt {repeats[0]}, whose outcome is uncertain and not yet settled"
    elif call.ruling.decision == "ask":
        reason = call.ruling.rule
    else:
        return None
    question = Question(call.name, call.final_arguments, reason)
    if refusal := await context.approvals.refusal(question, each_time=bool(repeats)):
        return Refusal("approval_denied", f"The call needs approval ({reason}), and {refusal}.")
    call.ruling = Ruling("allow", f"a person approved it ({reason})")
    return None


Gate = Callable[[Call, Context], Awaitable[Refusal | None]]

GATES: tuple[Gate, ...] = (
    in_scope,
    policy,
    schema,
    policy_on_arguments,
    approval,  # Last, so that nobody is asked about a call that we would refuse anyway.
)


async def pass_gates(call: Call, context: Context) -> Refusal | None:
    """The first refusal wins. The executor then stores the receipt, takes the locks and sends."""
    for gate in GATES:
        try:
            if refusal := await gate(call, context):
                return refusal
        except Exception as error:  # noqa: BLE001  A gate that fails must not let the call through.
            return Refusal("gate_failed", f"The {gate.__name__} gate failed: {error!r}.")
    return None
