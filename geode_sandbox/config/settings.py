"""The operator's own defaults, from config.toml. Nothing is ever read from a repository."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field

from geode_sandbox.config.daemon import DaemonSettings
from geode_sandbox.config.folders import config_folder
from geode_sandbox.config.hook_settings import HookSettings, ObserverSettings
from geode_sandbox.config.kubernetes import BackendName, KubernetesSettings
from geode_sandbox.config.mcp_servers import McpSettings
from geode_sandbox.config.policy import DEFAULT_POLICY, our_policies
from geode_sandbox.config.search_settings import SearchSettings
from geode_sandbox.config.toml_files import Table, read_toml, validated
from geode_sandbox.core.errors import UsageError


class Settings(Table, frozen=True):
    model: str | None = None
    base_url: str | None = None
    """Used only with `model`, so that another provider's key is never sent there."""
    image: str = "base"
    backend: BackendName = "docker"
    policy: str = DEFAULT_POLICY
    judge: Literal["llm", "jev", "none"] | None = None
    judge_model: str | None = None
    judge_base_url: str | None = None
    approval_timeout: float | None = Field(None, gt=0, allow_inf_nan=False)
    hooks: list[HookSettings] = Field(default_factory=list)
    observers: list[ObserverSettings] = Field(default_factory=list)
    opentelemetry: bool = False
    mcp: McpSettings = Field(default_factory=McpSettings)
    kubernetes: KubernetesSettings = KubernetesSettings()
    daemon: DaemonSettings = Field(default_factory=DaemonSettings)
    search: SearchSettings = SearchSettings()


_last_sound: list[Settings] = []


def load_settings() -> Settings:
    try:
        return read_settings()
    except UsageError:
        if not _last_sound:
            raise
        return _last_sound[0]


def fall_back_on(settings: Settings) -> None:
    """For a process that must outlast a slip in the editing of config.toml."""
    _last_sound[:] = [settings]


def read_settings() -> Settings:
    path = config_folder() / "config.toml"
    if not os.path.lexists(path):
        return Settings()
    settings = validated(Settings, read_toml(path), path)
    if settings.base_url and not settings.model:
        raise UsageError(f"{path}: base_url is used only with model. Set both, or neither.")
    return settings.model_copy(update=_anchored(settings, path.parent))


def _anchored(settings: Settings, folder: Path) -> dict[str, str]:
    """A relative path must not start at the current folder, which may be an untrusted repo."""
    paths = {}
    if settings.policy not in our_policies():
        paths["policy"] = str(folder / os.path.expanduser(settings.policy))
    provider, _, file = (settings.model or "").strip().partition("/")
    if provider == "replay" and file:
        paths["model"] = f"replay/{folder / os.path.expanduser(file)}"
    return paths
