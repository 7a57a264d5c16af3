"""The system prompt and the tools are frozen, so that each request extends the one before it."""

from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.agent.prompt import Briefing
from geode_sandbox.tools.plan import Plan


def freeze(conversation: Conversation, briefing: Briefing) -> None:
    state = conversation.state
    state.system, state.facts = briefing.system(), briefing.facts()
    conversation.journal.announce("prompt_assembled", characters=len(state.system))


def keep_current(conversation: Conversation, briefing: Briefing, plan: Plan, model: str) -> None:
    """At a turn's start. New facts are appended, and only new tools start an epoch."""
    state, window = conversation.state, conversation.state.window
    if state.model not in ("", model):
        conversation.journal.note("model_switched", before=state.model, after=model)
    state.model = model
    if state.plan_hash != plan.hash:
        state.tools, state.plan_hash = plan.schemas(), plan.hash
        state.plan_generation += 1
        freeze(conversation, briefing)
        conversation.move_window(window.opening, window.start, window.clip)
    elif news := [fact for fact in briefing.facts() if fact not in state.facts]:
        state.facts, window.floor = briefing.facts(), 0  # The window may be a smaller one.
        conversation.say(" ".join(news))
