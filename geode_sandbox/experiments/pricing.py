"""A cost limit cannot see a model with no known price, so the operator is told of one."""

from geode_sandbox.core.events import Notice, Observer
from geode_sandbox.core.tasks import in_thread
from geode_sandbox.models.catalog import choose_model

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
