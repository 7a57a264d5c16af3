"""web_search: one query to the operator's search service."""

from typing import Annotated

from pydantic import AfterValidator

from geode_sandbox.config.policy import Policy
from geode_sandbox.tools.tool import Order, Word
from geode_sandbox.tools.web import WebTool, request_for
from geode_sandbox.tools.workshop import Workshop

_SILENT_SECONDS = 60
_SECONDS = 120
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
        service, asking = self.service, self.time_to_ask
        where = {"provider": service.provider, "url": service.endpoint, "secret": service.key}
        request = request_for(**where, query=self.query.strip(), patience=_SILENT_SECONDS + asking)
        return Order(request, _SECONDS + asking)
