"""web_search: one query to the operator's search service."""

from functools import cache
from typing import Annotated, ClassVar

from pydantic import AfterValidator

from geode_sandbox.config.policy import Policy
from geode_sandbox.config.search_settings import SearchSettings
from geode_sandbox.tools.tool import Order, Tool, Word
from geode_sandbox.tools.web import WebTool, request_for, time_to_ask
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
    service: ClassVar[SearchSettings]

    query: Annotated[Word, AfterValidator(_query)]

    @classmethod
    def lack(cls, workshop: Workshop) -> str | None:
        return workshop.settings.search.lack(workshop.policy)

    @classmethod
    def fitted_to(cls, workshop: Workshop) -> type[Tool]:
        return _asking(workshop.settings.search)

    def order(self, policy: Policy) -> Order:
        service, patience = self.service, _SILENT_SECONDS + time_to_ask(policy)
        where = {"provider": service.provider, "url": service.endpoint, "secret": service.key}
        return Order(request_for(**where, query=self.query.strip(), patience=patience), _SECONDS)


@cache
def _asking(chosen: SearchSettings) -> type[Tool]:
    class Fitted(WebSearch):
        service = chosen

    return Fitted
