"""The `[search]` table of config.toml: the service that `web_search` asks."""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import model_validator

from geode_sandbox.config.hosts import (
    PACKAGE_CLIENTS,
    PORTS,
    SUPERVISOR,
    Target,
    parse_rule,
    parse_target,
)
from geode_sandbox.config.policy import Policy, SecretName
from geode_sandbox.config.toml_files import Table

_BRAVE = "https://api.search.brave.com/res/v1/web/search"


class SearchSettings(Table, frozen=True):
    provider: Literal["searxng", "brave"] | None = None
    url: str | None = None
    secret: SecretName | None = None
    """The name of the key, whose value is in the host's environment or was stored."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.provider and (self.url or self.secret):
            raise ValueError('it needs a provider: "searxng" or "brave"')
        if self.provider == "searxng" and not self.url:
            raise ValueError('searxng needs a url, such as "http://localhost:8888"')
        if self.provider:
            try:
                target = self.target
            except (ValueError, KeyError):
                raise ValueError("url must be an http:// or https:// URL with no login") from None
            if self.key and self.endpoint.startswith("http:") and target.host != SUPERVISOR:
                raise ValueError("its key would cross the network in the clear. Use https://")
        return self

    @property
    def key(self) -> str | None:
        return self.secret or ("BRAVE_API_KEY" if self.provider == "brave" else None)

    @property
    def target(self) -> Target:
        url = urlsplit(self.url or _BRAVE)
        return parse_target(url.netloc, PORTS[url.scheme]).in_container

    @property
    def endpoint(self) -> str:
        """As the container must write it."""
        url = urlsplit(self.url or _BRAVE)
        path = url.path.rstrip("/")
        if self.provider == "searxng":
            path = path.removesuffix("/search") + "/search"
        path = path or urlsplit(_BRAVE).path
        return url._replace(netloc=str(self.target), path=path, fragment="").geturl()

    def lack(self, policy: Policy) -> str | None:
        """Why a session under this policy cannot search."""
        if not self.provider:
            return "It needs a search service: set [search] in config.toml."
        if policy.network.mode == "open":
            needs_proxy = self.key or self.target.host == SUPERVISOR
            remedy = "Use `--allow '*'` in place of an open network."
            return f"Its search service is reached only by proxy. {remedy}" if needs_proxy else None
        entries = [*policy.network.allow, *policy.network.ask]
        if not self._is_among([each for each in entries if each not in PACKAGE_CLIENTS]):
            return f"It needs its search service on the allowlist: `--allow {self.target.entry}`."
        bound = policy.secrets.get(self.key or "")
        if self.key and not (bound and self._is_among(bound.hosts)):
            return f"It needs the secret {self.key} for {self.target}, which this session lacks."
        return None

    def with_key(self, policy: Policy) -> Policy:
        """Binds the key to the service's host, for a session that lacks nothing else to search."""
        is_denied = policy.tools.ruling("web_search").decision == "deny"
        if not self.key or self.key in policy.secrets or is_denied or policy.network.mode == "open":
            return policy
        bound = policy.overridden({"secrets": {self.key: {"hosts": [str(self.target)]}}})
        return policy if self.lack(bound) else bound

    def _is_among(self, entries: list[str]) -> bool:
        return any(parse_rule(entry).matches(self.target) for entry in entries)
