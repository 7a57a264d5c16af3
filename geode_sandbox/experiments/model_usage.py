"""Counting what a model uses."""

from typing import Any

from geode_sandbox.core import messages
from geode_sandbox.core.events import Notice, Observer
from geode_sandbox.core.tasks import in_thread
from geode_sandbox.crucible.evidence import Usage
from geode_sandbox.models.catalog import choose_model
from geode_sandbox.store.journal import read_journal
from geode_sandbox.store.state import open_state

_FREE = ("local", "replay")


async def check_model(name: str, base_url: str | None, emit: Observer) -> bool:
    """Refuses a model that cannot be used. True if its replies come with a cost."""
    choice = choose_model(name, base_url)
    if choice.provider in _FREE:
        return False
    model = await in_thread(choice.load)
    await model.aclose()
    if not model.priced:
        emit(Notice(f"The price of {name} is not known, so max_cost_usd does not count it."))
    return model.priced


def timeline_of(session: str) -> list[dict[str, Any]]:
    return read_journal(open_state(), "timeline", session)


def usage_of(timeline: list[dict[str, Any]], tokens: messages.Usage, cost: float | None) -> Usage:
    """Of one session, with the calls of its helpers and its summaries, and without its time."""
    return Usage(
        wall_seconds=0,
        calls=sum(event["kind"] in ("reply", "side_reply") for event in timeline),
        tokens=tokens.input_tokens + tokens.output_tokens,
        cost_usd=cost or 0,
    )
