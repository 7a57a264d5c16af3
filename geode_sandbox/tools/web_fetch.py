"""web_fetch: one page, as Markdown."""

from typing import Annotated

from pydantic import AfterValidator, Field

from geode_sandbox.config.policy import Policy
from geode_sandbox.tools.tool import Order, Word
from geode_sandbox.tools.web import WebTool, request_for
from geode_sandbox.tools.workshop import Workshop

_PART = 8000
_SILENT_SECONDS = 10
_SECONDS = 30
_MAX_URL = 8000


def _web_address(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("it must start with http:// or https://")
    if len(url) > _MAX_URL:
        raise ValueError(f"it is over {_MAX_URL} characters")
    return url


class WebFetch(WebTool):
    name = "web_fetch"
    description = (
        f"GET a URL and read it as text, {_PART} characters at a time. HTML becomes Markdown; no "
        "script runs. It follows redirects, and reaches only allowed hosts."
    )

    url: Annotated[Word, AfterValidator(_web_address)]
    offset: int = Field(0, ge=0, description="The character to start at.")

    @classmethod
    def lack(cls, workshop: Workshop) -> str | None:
        network = workshop.policy.network
        if network.mode == "open" or network.allow or network.ask:
            return None
        return "It needs the network, which is off. `--allow HOST` would permit a host."

    def order(self, policy: Policy) -> Order:
        asking = self.time_to_ask
        part = {"url": self.url, "offset": self.offset, "size": _PART}
        return Order(request_for(**part, patience=_SILENT_SECONDS + asking), _SECONDS + asking)
