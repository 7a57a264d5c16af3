"""How to run an image as its author meant it, and not as a home for a copied workspace."""

from typing import Literal

from pydantic import BaseModel, Field


class Mount(BaseModel, frozen=True, extra="forbid"):
    type: Literal["bind", "volume", "tmpfs"]
    source: str | None = None
    target: str
    read_only: bool = False


class Fittings(BaseModel, frozen=True, extra="forbid"):
    """What the engine gives a container beyond its limits. Several of these weaken the sandbox."""

    networks: dict[str, list[str]] = {}
    """The engine's networks to join, each with the container's names on it."""
    mounts: list[Mount] = []
    hostname: str | None = None
    extra_hosts: dict[str, str] = {}
    shm_size: int | None = None
    cap_add: list[str] = []
    cap_drop: list[str] = []
    security_opt: list[str] = []
    privileged: bool = False


class Launch(BaseModel, frozen=True, extra="forbid"):
    """The image keeps its own folders, accounts and PATH, and there is no workspace."""

    workdir: str = Field("/", pattern="^/")
    user: str = "root"
    hosts: list[str] = []
    """Allowed beside the policy's. They are not the operator's word, so never a private address."""
    neighbours: list[str] = []
    """Names that are reached directly, and not through the proxy."""
    fittings: Fittings = Fittings()
