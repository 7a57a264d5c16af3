"""The providers, and the models that we list for each. A list is no proof of access."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

UNLISTED_WINDOW = 200_000

_MILLION = 1_000_000


@dataclass(frozen=True)
class Provider:
    name: str
    key_variable: str
    base_url: str | None
    windows: dict[str, int]
    """The context window of each listed model. The first is the provider's default."""


_ANTHROPIC = Provider(
    "anthropic",
    "ANTHROPIC_API_KEY",
    "https://api.anthropic.com",
    {
        "claude-opus-5-5": _MILLION,
        "claude-sonnet-5": _MILLION,
        "claude-haiku-4-5-20251001": 200_000,
        "claude-opus-5-6": _MILLION,
        "claude-sonnet-5-6": _MILLION,
        "claude-sonnet-5-5": _MILLION,
        "claude-haiku-5-5": _MILLION,
        "claude-fable-5-2": _MILLION,
        "claude-fable-5-1": _MILLION,
        "claude-fable-5": _MILLION,
        "claude-opus-5": _MILLION,
        "claude-opus-4-8": _MILLION,
        "claude-opus-4-7": _MILLION,
        "claude-opus-4-6": _MILLION,
        "claude-opus-4-5": 200_000,
        "claude-sonnet-4-6": _MILLION,
        "claude-sonnet-4-5-20250929": 200_000,
    },
)
_OPENAI = Provider(
    "openai",
    "OPENAI_API_KEY",
    "https://api.openai.com/v1",
    {
        "gpt-6-sol": _MILLION,
        "gpt-6-astra": _MILLION,
        "gpt-6-luna": _MILLION,
        "gpt-6.3-astra": _MILLION,
        "gpt-6.2-astra": _MILLION,
        "gpt-6.2-sol": _MILLION,
        "gpt-6.1-sol": _MILLION,
        "gpt-6.1-terra": _MILLION,
        "gpt-5.6-sol": _MILLION,
        "gpt-5.6-terra": _MILLION,
        "gpt-5.6-luna": _MILLION,
        "gpt-5.5": _MILLION,
        "gpt-5.4": _MILLION,
        "gpt-5.4-mini": 400_000,
        "gpt-5.4-nano": 400_000,
        "gpt-5.3-codex": 400_000,
    },
)
_ZAI = Provider(
    "zai",
    "ZAI_API_KEY",
    "https://api.z.ai/api/paas/v4",
    {
        "glm-5.3": _MILLION,
        "glm-5.3-flash": _MILLION,
        "glm-5.3-flashx": _MILLION,
        "glm-5.2": _MILLION,
        "glm-5.1": 200_000,
        "glm-5": 200_000,
        "glm-4.7": 200_000,
        "glm-4.7-flashx": 200_000,
        "glm-4.7-flash": 200_000,
    },
)
_OPENROUTER = Provider("openrouter", "OPENROUTER_API_KEY", "https://openrouter.ai/api/v1", {})
_LOCAL = Provider("local", "GEODE_SANDBOX_LOCAL_API_KEY", None, {})

PROVIDERS = {p.name: p for p in (_ANTHROPIC, _OPENAI, _ZAI, _OPENROUTER, _LOCAL)}

TYPESAFE = Provider("typesafe", "TYPESAFE_API_KEY", "https://api.typesafe.ai/v1", {})
"""It only judges."""

KEY_VARIABLES = [provider.key_variable for provider in (*PROVIDERS.values(), TYPESAFE)]


@dataclass(frozen=True)
class Endpoint:
    """All that an adapter needs to reach one model."""

    provider: Provider
    model: str
    base_url: str
    key: str = field(repr=False)
    """Empty for a local server that needs none."""
    context_window: int
    idle_seconds: float

    @property
    def name(self) -> str:
        return f"{self.provider.name}/{self.model}"

    @property
    def address(self) -> str:
        """The base URL for messages: a query string may hold a token."""
        return urlsplit(self.base_url)._replace(query="", fragment="").geturl()
