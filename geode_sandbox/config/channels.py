"""`[daemon.channels.NAME]`: a chat channel that the daemon listens and posts to."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from geode_sandbox.config.policy import ToolName
from geode_sandbox.config.toml_files import Table

PlatformName = Literal["slack", "discord", "telegram"]
EVERYONE = "*"

# Names are refused: they can be changed, and then taken by someone else.
_CHANNEL_IDS = {
    "slack": (r"[CDG][A-Z0-9]+", "C0123ABCD"),
    "discord": (r"[1-9][0-9]*", "1191168914227200000"),
    "telegram": (r"-?[1-9][0-9]*", "-1001234567890"),
}
_USER_IDS = _CHANNEL_IDS | {
    "slack": (r"[UW][A-Z0-9]+", "U0123ABCD"),
    "telegram": (r"[1-9][0-9]*", "123456789"),
}

_Id = Annotated[str, BeforeValidator(lambda id: str(id) if type(id) is int else id)]


class Channel(Table, frozen=True):
    platform: PlatformName
    id: _Id
    senders: list[_Id]
    """It has no default, so that nobody opens a channel to everyone by leaving it out."""
    approvers: list[_Id] = Field(default_factory=list)
    require_mention: bool = False
    auto_respond: bool = True
    """False runs each turn, and posts no reply."""
    tools: list[ToolName] | None = None
    time_budget: float | None = Field(None, gt=0, allow_inf_nan=False)
    repo: str | None = None

    @field_validator("id")
    @classmethod
    def _is_a_channel(cls, id: str, info: ValidationInfo) -> str:
        _check_id(id, "channel", _CHANNEL_IDS, info)
        return id

    @field_validator("senders", "approvers")
    @classmethod
    def _are_users(cls, ids: list[str], info: ValidationInfo) -> list[str]:
        for id in ids:
            if (id, info.field_name) != (EVERYONE, "senders"):
                _check_id(id, "user", _USER_IDS, info)
        return ids

    def hears(self, sender: str) -> bool:
        return sender in self.senders or EVERYONE in self.senders


def _check_id(id: str, kind: str, forms: dict[str, tuple[str, str]], info: ValidationInfo) -> None:
    if platform := info.data.get("platform"):
        pattern, example = forms[platform]
        if not re.fullmatch(pattern, id):
            raise ValueError(f"{id!r} is not a {platform} {kind}'s id. Give one such as {example}")
