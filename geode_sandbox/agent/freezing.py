"""The system prompt and the tools are frozen, so that each request extends the one before it."""

from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.agent.prompt import Briefing
from geode_sandbox.tools.computer import Computer
from geode_sandbox.tools.plan import Plan


def freeze(conversation: Conversation, briefing: Briefing) -> None:
    state = conversation.state
    state.system, state.facts = briefing.system(), briefing.facts()
    conversation.journal.announce("prompt_assembled", characters=len(state.system))


def keep_current(conversation: Conversation, briefing: Briefing, plan: Plan, model: str) -> None:
    """At a turn's start. New facts are appended, and only new tools start an epoch."""
    state = conversation.state
    if state.model not in ("", model):
        conversation.journal.note("model_switched", before=state.model, after=model)
        state.replies_before_switch = state.replies
        # One model's calls to its provider's own computer tool are refused by one that lacks it.
        if Computer.name in plan.tools:
            conversation.drop_reasoning()
    state.model = model
    if state.plan_hash != plan.hash:
        state.tools, state.plan_hash = plan.schemas(), plan.hash
        state.plan_generation += 1
        freeze(conversation, briefing)
        conversation.drop_reasoning()
    elif news := [fact for fact in briefing.facts() if fact not in state.facts]:
        state.facts, state.window.floor = briefing.facts(), 0  # The window may be a smaller one.
        conversation.say(" ".join(news))
