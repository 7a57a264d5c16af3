"""web_search: one query to the operator's search service."""

from functools import partial
from typing import Annotated

from pydantic import AfterValidator

from geode_sandbox.config.policy import Policy
from geode_sandbox.tools.notes import about_outcome
from geode_sandbox.tools.tool import Done, Order, Word
from geode_sandbox.tools.web import WebTool, as_data, request_for, time_to_ask
from geode_sandbox.tools.workshop import Workshop

_SILENT_SECONDS = 60
_SECONDS = 240
_MAX_QUERY = 400


def _query(query: str) -> str:
    query.encode()  # Raises for a byte that is not text.
    if not 0 < len(query.strip()) <= _MAX_QUERY:
        raise ValueError(f"it must have from 1 to {_MAX_QUERY} characters")
    return query


class WebSearch(WebTool):
    name = "web_search"
    description = "Search the web. Gives 5 results, each with a title, a URL and a snippet."

    query: Annotated[Word, AfterValidator(_query)]

    @classmethod
    def lack(cls, workshop: Workshop) -> str | None:
        return workshop.settings.search.lack(workshop.policy)

    def order(self, policy: Policy) -> Order:
        return Order(work=partial(_search, self.query.strip()), timeout=_SECONDS)


async def _search(query: str, workshop: Workshop) -> Done:
    service, patience = workshop.settings.search, _SILENT_SECONDS + time_to_ask(workshop.policy)
    where = {"provider": service.provider, "url": service.endpoint, "secret": service.key}
    outcome = await workshop.sandbox.ask(request_for(**where, query=query, patience=patience))
    succeeded = outcome.status == "ok" and not outcome.exit_code
    return Done(
        as_data(outcome.output), "ok" if succeeded else "failed", (), about_outcome(outcome)
    )
