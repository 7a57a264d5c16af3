"""The part of Compose's format that we keep to. Any other key is refused by name."""

import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from geode_sandbox.config.policy import Size

# Nothing in a trial can tell whether these were followed. No port is published on the host.
_WITHOUT_EFFECT = (
    *("version", "name", "expose", "ports", "tty", "stdin_open", "init", "labels"),
    *("logging", "pull_policy", "stop_grace_period", "stop_signal", "start_interval"),
    *("cache_from", "mem_reservation", "memswap_limit"),
)
_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = r"(\d+(?:\.\d+)?)(us|ms|s|m|h)"


def _seconds(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", value):
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, value))
    return value


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _many(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _pairs(value: object) -> object:
    if isinstance(value, list):
        split = (str(each).partition("=") for each in value)
        return {name: rest if sign else None for name, sign, rest in split}
    return value


def _hosts(value: object) -> object:
    if isinstance(value, list):
        return dict(re.split("[=:]", str(each), maxsplit=1) for each in value)
    return value


def _tables(value: object) -> object:
    """A list of names, or a map in which a name may have nothing under it."""
    value = dict.fromkeys(map(str, value)) if isinstance(value, list) else value
    return {name: each or {} for name, each in value.items()} if isinstance(value, dict) else value


def _build(value: object) -> object:
    return {"context": value} if isinstance(value, str) else value


def _volume(value: object) -> object:
    if not isinstance(value, str):
        return value
    source, target, modes = [*value.split(":"), "", ""][:3]
    if not target:
        return {"target": source}
    kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    return {"type": kind, "source": source, "target": target, "read_only": "ro" in modes.split(",")}


Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]*$", max_length=63)]
Duration = Annotated[float, BeforeValidator(_seconds), Field(ge=0, lt=10**8)]
Words = Annotated[list[str] | None, BeforeValidator(_words)]
Many = Annotated[list[str], BeforeValidator(_many)]
Pairs = Annotated[dict[str, str | None], BeforeValidator(_pairs)]


class _Table(BaseModel, extra="forbid", allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _drop_the_harmless(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        kept = (key for key in values if key not in _WITHOUT_EFFECT and not key.startswith("x-"))
        return {key: values[key] for key in kept if values[key] is not None}


class BuildTable(_Table):
    context: str = "."
    dockerfile: str = "Dockerfile"
    args: Pairs = {}
    target: str | None = None


class Health(_Table):
    test: str | list[str] | None = None
    interval: Duration = 30
    timeout: Duration = 30
    start_period: Duration = 0
    retries: int = 3
    disable: bool = False


class Volume(_Table):
    type: Literal["bind", "volume", "tmpfs"] = "volume"
    source: str | None = None
    target: str = Field(pattern="^/")
    read_only: bool = False


class Dependency(_Table):
    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = (
        "service_started"
    )
    required: bool = True


class Membership(_Table):
    aliases: list[str] = []


class Limits(_Table):
    cpus: float | None = Field(None, ge=0.01)
    memory: Size | None = None


class Resources(_Table):
    limits: Limits = Limits()
    reservations: Limits = Limits()


class Deploy(_Table):
    resources: Resources = Resources()


class Service(_Table):
    image: str | None = None
    build: Annotated[BuildTable | None, BeforeValidator(_build)] = None
    entrypoint: Words = None
    command: Words = None
    environment: Pairs = {}
    env_file: Many = []
    user: str | None = None
    working_dir: str | None = None
    hostname: str | None = None
    container_name: str | None = None
    healthcheck: Health | None = None
    depends_on: Annotated[dict[str, Dependency], BeforeValidator(_tables)] = {}
    network_mode: str | None = None
    networks: Annotated[dict[Name, Membership], BeforeValidator(_tables)] = {}
    extra_hosts: Annotated[dict[str, str], BeforeValidator(_hosts)] = {}
    volumes: list[Annotated[Volume, BeforeValidator(_volume)]] = []
    tmpfs: Many = []
    shm_size: Size | None = None
    mem_limit: Size | None = None
    cpus: float | None = Field(None, ge=0.01)
    pids_limit: int | None = Field(None, ge=8)
    deploy: Deploy = Deploy()
    restart: str = "no"
    privileged: bool = False
    cap_add: list[str] = []
    cap_drop: list[str] = []
    security_opt: list[str] = []


class Network(_Table):
    driver: Literal["bridge"] = "bridge"
    internal: bool = False


class NamedVolume(_Table):
    driver: Literal["local"] = "local"


class ComposeFile(_Table):
    services: Annotated[dict[Name, Service], BeforeValidator(_tables)] = Field({}, max_length=32)
    networks: Annotated[dict[Name, Network], BeforeValidator(_tables)] = Field({}, max_length=8)
    volumes: Annotated[dict[Name, NamedVolume], BeforeValidator(_tables)] = {}
