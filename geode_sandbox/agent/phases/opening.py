"""The start of a turn: what the model has missed, and then the prompt."""

from geode_sandbox.agent.freezing import keep_current
from geode_sandbox.agent.phases.parts import Turn
from geode_sandbox.agent.state import TurnState

_RENEWED = "Your rounds and your time have been renewed, and you can call tools. Go on."


async def prepare_input(turn: Turn, prompt: str | None) -> None:
    conversation = turn.conversation
    if not conversation.messages:
        conversation.state.receipts_told = turn.executor.recorder.log.count
    await turn.catch_up()
    keep_current(conversation, turn.briefing, turn.plan, turn.model.name)
    if prompt is None:
        _go_on(turn)
    else:
        _begin(turn, prompt)
    conversation.journal.announce("turn_started")
    turn.save()


def _begin(turn: Turn, prompt: str) -> None:
    conversation, state = turn.conversation, turn.conversation.state
    for text in () if state.turns else turn.briefing.opening():
        conversation.say(text)
    state.turns += 1
    state.turn = TurnState(
        prompt_at=len(conversation.messages), receipts_before=turn.executor.recorder.log.count
    )
    conversation.journal.announce("user_input", text=prompt)
    conversation.say(prompt)


def _go_on(turn: Turn) -> None:
    progress = turn.progress
    if progress.reason in ("max_rounds", "time_budget_expired"):
        progress.rounds, progress.seconds = 0, 0
        if not progress.candidate:
            turn.conversation.say(_RENEWED)
    progress.reason = progress.error = None
