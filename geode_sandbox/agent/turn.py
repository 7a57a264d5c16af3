"""One user prompt, from the first request to the verified answer. Each step is in `phases/`."""

from geode_sandbox.agent.phases.acting import observe, process_tools
from geode_sandbox.agent.phases.answering import accept_or_revise, propose
from geode_sandbox.agent.phases.opening import prepare_input
from geode_sandbox.agent.phases.parts import Turn
from geode_sandbox.agent.phases.requesting import call_provider, prepare_call
from geode_sandbox.agent.phases.stopping import recording_the_ending, within_the_time_budget
from geode_sandbox.agent.state import Candidate


async def run_turn(turn: Turn, prompt: str | None) -> None:
    """With no prompt, it goes on with the last turn.

    Any step can end it by raising `Ending`, as an accepted answer does. The conversation keeps the
    outcome.
    """
    with recording_the_ending(turn):
        await prepare_input(turn, prompt)
        async with within_the_time_budget(turn):
            while True:
                candidate = await _rounds(turn)
                await accept_or_revise(turn, candidate)


async def _rounds(turn: Turn) -> Candidate:
    """A resumed turn may have its candidate already."""
    while not (candidate := turn.progress.candidate):
        may_call = await prepare_call(turn)
        reply = await call_provider(turn, may_call)
        if reply.message.calls:
            batch = await process_tools(turn, reply.message.calls, may_call)
            await observe(turn, batch)
        else:
            propose(turn, reply, may_call)
    return candidate
