"""A session's Docker container, from its making to its removal. Every method blocks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, cast

from docker.errors import APIError, NotFound
from docker.types import Mount, Ulimit

from geode_sandbox.config.policy import ContainerPolicy
from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.progress import Report
from geode_sandbox.guest.places import SCRATCH, TOOLBOX, WORKSPACE
from geode_sandbox.sandbox.engine import Engine
from geode_sandbox.sandbox.toolbox import GUEST_COMMAND, fill_toolbox, toolbox_mount, toolbox_name

SESSION_LABEL = "geode-sandbox.session"
OWNER_LABEL = "geode-sandbox.owner"

_GUEST_CAPABILITIES = ["SETUID", "SETGID", "KILL", "CHOWN", "DAC_OVERRIDE", "FOWNER"]
_LOADER_VARIABLES = ("LD_", "GLIBC_", "GCONV_", "LOCPATH", "MALLOC_")


class Blueprint(NamedTuple):
    session: str
    owner: str
    image: str
    image_variables: Iterable[str]
    policy: ContainerPolicy


def labels_for(session: str, owner: str) -> dict[str, str]:
    return {SESSION_LABEL: session, OWNER_LABEL: owner}


class Condition(NamedTuple):
    state: Literal["running", "stopped", "gone"]
    has_our_guest: bool = True
    """False for a container that another version made, whose guest may speak differently."""


class Container:
    def __init__(self, engine: Engine, identity: str) -> None:
        """With no id, it is one that we have removed, and the engine knows none by this name."""
        self.engine, self.id = engine, identity or "geode-sandbox-removed"

    @classmethod
    def create(cls, engine: Engine, blueprint: Blueprint) -> "Container":
        try:
            return cls(engine, _create(engine, blueprint, blueprint.policy.cpus))
        except APIError as error:
            # Asking first would cost every start a call.
            if blueprint.policy.cpus <= engine.cpus:
                raise error
        return cls(engine, _create(engine, blueprint, engine.cpus))

    def start(self, report: Report) -> bool:
        """False where the toolbox had to be filled first: attach and start again."""
        try:
            self.engine.api.start(self.id)
        except APIError as error:
            if GUEST_COMMAND[0] not in str(error.explanation):
                raise
            fill_toolbox(self.engine, report)
            return False
        return True

    def condition(self) -> Condition:
        try:
            details = self.engine.api.inspect_container(self.id)
        except NotFound:
            return Condition("gone")
        if details["State"]["Status"] in ("removing", "dead"):
            return Condition("gone")
        current = any(mount.get("Name") == toolbox_name() for mount in details["Mounts"])
        return Condition("running" if details["State"]["Running"] else "stopped", current)

    def stop(self) -> None:
        with suppress(NotFound):
            self.engine.api.stop(self.id, timeout=0)

    def remove(self) -> None:
        try:
            self.engine.api.remove_container(self.id, force=True, v=True)
        except NotFound:
            return
        except APIError as error:
            if "already in progress" not in str(error.explanation):
                raise

    def archive(self, path: str) -> Iterator[bytes]:
        """A tar of what is at the path, or of what a link there leads to. It may be stopped."""
        try:
            pieces, status = self.engine.api.get_archive(self.id, path)
            if status and status["linkTarget"]:
                pieces, _ = self.engine.api.get_archive(self.id, status["linkTarget"])
        except NotFound as error:
            if self.condition().state == "gone":
                raise UsageError(
                    "The session's container has been removed, so its files cannot be copied. "
                    "`diff` and `apply` still give the workspace's changes."
                ) from error
            raise UsageError(f"The container has no {path!r}. Check the path.") from error
        return cast("Iterator[bytes]", pieces)

    def commit(self, labels: dict[str, str]) -> str:
        """An image of the container's files, without its volumes."""
        api = self.engine.api
        return str(api.commit(self.id, conf={"Labels": labels})["Id"])

    def copy_volumes_to(self, other: "Container") -> None:
        for mount in self.engine.api.inspect_container(self.id)["Mounts"]:
            if mount["Type"] == "volume" and mount["Destination"] != TOOLBOX:
                pieces = self.archive(mount["Destination"] + "/.")
                self.engine.api.put_archive(other.id, mount["Destination"], pieces)


def _create(engine: Engine, blueprint: Blueprint, cpus: float) -> str:
    policy = blueprint.policy
    labels = labels_for(blueprint.session, blueprint.owner)
    unprivileged = policy.user == "sandbox"
    host_config = engine.api.create_host_config(
        # A volume is quicker than the overlay, and no hard link can cross its edge.
        mounts=[toolbox_mount(), Mount(WORKSPACE, None, labels=labels)],
        tmpfs={SCRATCH: "size=96m,mode=755"},
        network_mode="none",
        cap_drop=["ALL"] if unprivileged else None,
        cap_add=_GUEST_CAPABILITIES if unprivileged else None,
        security_opt=["no-new-privileges"],
        mem_limit=policy.memory,
        memswap_limit=policy.memory,
        nano_cpus=int(cpus * 10**9),
        pids_limit=policy.pids,
        # The host's own handler would be given a core dump.
        ulimits=[Ulimit(name="core", soft=0, hard=0)],
        init=False,
        # The engine would otherwise write the whole channel to its log.
        log_config={"type": "none"},  # type: ignore[arg-type]
    )
    loader_variables = (v for v in blueprint.image_variables if v.startswith(_LOADER_VARIABLES))
    created = engine.api.create_container(
        blueprint.image,
        name=f"geode-sandbox-{blueprint.session}-{os.urandom(3).hex()}",
        entrypoint=GUEST_COMMAND,
        command=[],
        user="0:0",
        working_dir="/",
        hostname="sandbox",
        environment=dict.fromkeys(loader_variables, ""),
        labels=labels,
        # An image's health check would run as root, outside any call.
        healthcheck={"Test": ["NONE"]},
        stdin_open=True,
        detach=True,
        use_config_proxy=False,
        host_config=host_config,
    )
    return str(created["Id"])
