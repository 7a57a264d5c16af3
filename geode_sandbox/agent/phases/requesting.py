"""One request to the model: whether it may be made, and making it."""

from functools import partial

from geode_sandbox.agent.asking import ending_for
from geode_sandbox.agent.endings import Ending
from geode_sandbox.agent.phases.parts import Turn
from geode_sandbox.agent.sizes import reply_tokens
from geode_sandbox.agent.steps import Step, through_middleware
from geode_sandbox.core.events import ModelSaid, ModelText, Notice, Working
from geode_sandbox.models.base import ModelError, Reply, Request

_OVERFLOW_RECOVERIES = 2
_LAST_ROUND = (
    "This is your last reply, and no tool can be called in it. Say what is done and what is not."
)


async def prepare_call(turn: Turn) -> bool:
    """Gives whether this round may call tools."""
    turn.budgets.check()
    turn.budgets.check_handoff()
    await turn.compactor.fit()
    turn.budgets.purse.check()
    if limit := turn.budgets.why_last_round():
        turn.emit(Notice(f"This is the last round that {limit} allows: it has no tools."))
        turn.conversation.say(_LAST_ROUND)
    return not limit


async def call_provider(turn: Turn, may_call: bool) -> Reply:
    reply = await _ask_until_it_fits(turn, may_call)
    turn.progress.rounds += 1
    if reply.stop == "refusal":
        raise Ending("model_refusal", f"The model refused the task. {reply.detail}".strip())
    turn.conversation.add_reply(reply.message, reply.usage)
    if reply.message.calls and reply.message.text.strip():
        turn.emit(ModelSaid(reply.message.text))
    return reply


async def _ask_until_it_fits(turn: Turn, may_call: bool) -> Reply:
    """Two refusals are mended by changing the conversation."""
    purpose, overflows = "child" if turn.child else "turn", 0
    while True:
        step = await through_middleware(_snapshot(turn, may_call), turn.middleware)
        turn.emit(Working(f"Waiting for {turn.model.name}"))
        try:
            return await turn.asker.ask(turn.model, step.request, purpose, partial(_stream, turn))
        except ModelError as error:
            if error.kind == "stale_reasoning" and turn.conversation.has_reasoning:
                turn.conversation.drop_reasoning()
            elif error.kind == "context_overflow" and overflows < _OVERFLOW_RECOVERIES:
                await turn.compactor.recover(overflows := overflows + 1)
            else:
                raise ending_for(error) from error
        turn.budgets.purse.check()


def _snapshot(turn: Turn, may_call: bool) -> Step:
    state = turn.conversation.state
    request = Request(
        system=state.system,
        messages=turn.conversation.visible(),
        tools=state.tools,
        allow_tools=may_call,
        max_output_tokens=reply_tokens(turn.model.context_window),
        effort=turn.effort,
        cache_key=turn.session,
    )
    return Step(
        session=turn.session,
        turn=state.turns,
        number=turn.steps + 1,
        round=turn.progress.rounds + 1,
        verify_attempt=turn.progress.revisions + 1,
        model=turn.model.name,
        plan_hash=state.plan_hash,
        plan_generation=state.plan_generation,
        seconds_left=turn.budgets.seconds_left(),
        budget=turn.budgets.purse.budget,
        request=request,
    )


def _stream(turn: Turn, text: str) -> None:
    if not turn.verifier.may_hold:
        turn.emit(ModelText(text))
