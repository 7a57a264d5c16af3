"""A reply's calls: checkpointed, then run, then watched for circles."""

import asyncio
import time
from typing import NamedTuple

from geode_sandbox.agent.catching_up import close_batch, open_batch, up_to_date
from geode_sandbox.agent.endings import Ending
from geode_sandbox.agent.phases.parts import Turn
from geode_sandbox.core.messages import ToolCall
from geode_sandbox.core.receipts import new_operation
from geode_sandbox.core.results import CallResult

_PAUSE_WHEN_FAILING = 1
_OVER_LIMIT = CallResult("error", "The run had reached its limit, so this call did not run.")


class Batch(NamedTuple):
    calls: tuple[ToolCall, ...]
    results: list[CallResult]
    seconds: float


async def process_tools(turn: Turn, calls: tuple[ToolCall, ...], may_call: bool) -> Batch:
    conversation, executor, began = turn.conversation, turn.executor, time.monotonic()
    conversation.state.pending = [new_operation() for _ in calls]
    opened = open_batch(conversation, turn.plan, turn.steps, turn.child)
    conversation.personal.update(str(call.call_id) for call in opened if call.is_personal)
    turn.save()
    try:
        turn.budgets.check()
        if not may_call:
            raise turn.budgets.expiry()
    except Ending:
        close_batch(conversation, [_OVER_LIMIT] * len(calls))
        raise
    conversation.journal.announce("act", tools=[call.name for call in calls])
    done = await executor.run_batch(opened)
    # A rewrite may have made a call personal.
    conversation.personal.update(str(call.call_id) for call in opened if call.is_personal)
    await executor.raise_if_broken(list(done.values()))
    results = [await up_to_date(executor, done[call.operation]) for call in opened]
    close_batch(conversation, results)
    conversation.state.receipts_told = executor.recorder.log.count
    return Batch(calls, results, time.monotonic() - began)


async def observe(turn: Turn, batch: Batch) -> None:
    conversation, guards = turn.conversation, turn.progress.guards
    conversation.journal.announce("observe", statuses=[each.status for each in batch.results])
    is_personal = any(call.id in conversation.personal for call in batch.calls)
    if warning := guards.observe(batch.calls, batch.results, batch.seconds, is_personal):
        conversation.say(warning)
    turn.save()
    if guards.is_failing:
        await asyncio.sleep(_PAUSE_WHEN_FAILING)
