"""The operator's own defaults, from config.toml. Nothing is ever read from a repository."""

import os
from pathlib import Path

from geode_sandbox.config.folders import config_folder
from geode_sandbox.config.policy import DEFAULT_POLICY
from geode_sandbox.config.toml_files import Table, read_toml, validated

PROJECT_FILES = (".geode-sandbox/config.toml", ".geode-sandbox.toml", "geode-sandbox.toml")


class Settings(Table, frozen=True):
    model: str | None = None
    base_url: str | None = None
    """Used only with `model`, so that another provider's key is never sent there."""
    image: str = "base"
    policy: str = DEFAULT_POLICY


def load_settings() -> Settings:
    path = config_folder() / "config.toml"
    return validated(Settings, read_toml(path), path) if os.path.lexists(path) else Settings()


def ignored_project_files(repo: Path) -> list[Path]:
    return [repo / name for name in PROJECT_FILES if os.path.lexists(repo / name)]
