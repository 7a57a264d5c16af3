"""The `[daemon]` table of config.toml."""

from typing import Annotated, Any, Literal

from pydantic import Field

from geode_sandbox.config.channels import Channel, PlatformName
from geode_sandbox.config.policy import ToolName
from geode_sandbox.config.toml_files import Table

RepoName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Seconds = Annotated[float, Field(gt=0, le=365 * 86400)]
Url = Annotated[str, Field(pattern=r"^https?://")]
Door = Literal["socket", "http"]
"""How a request came: over the owner's Unix socket, or over TCP with the token."""


class DaemonSettings(Table, frozen=True):
    http: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    hosts: list[str] = Field(default_factory=list)
    """Names that a Host header may hold, besides the address in `http` and loopback's."""

    policy: str = "daemon"
    allow_tools: list[ToolName] = Field(default_factory=list)
    repos: dict[RepoName, str] = Field(default_factory=dict)
    approvers: list[Door] = Field(default_factory=list)
    session: dict[str, Any] = Field(default_factory=dict)
    """Options of `run` for every session, such as `model`, `image` and `budget`."""

    channels: dict[RepoName, Channel] = Field(default_factory=dict)
    messenger_urls: dict[PlatformName, Url] = Field(default_factory=dict)
    """In place of each service's own API, as for a Telegram server of one's own."""

    turns: int = Field(8, ge=1)
    messenger_turns: int = Field(4, ge=1)
    queue: int = Field(256, ge=0)
    """How many turns may wait for a lane."""
    session_wait_seconds: Seconds = 300
    lane_wait_seconds: Seconds = 30
    live_sessions: int = Field(128, ge=1)
    idle_seconds: Seconds = 300
    drain_seconds: float = Field(60, ge=0, le=86400)
    pool: int = Field(0, ge=0, le=256)
