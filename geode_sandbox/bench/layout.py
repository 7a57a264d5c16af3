"""The containers that a task's environment asks for, checked against what the operator allows."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from geode_sandbox.bench import compose
from geode_sandbox.bench.compose_file import BuildTable, ComposeFile, Service, Volume
from geode_sandbox.bench.failures import Malformed, Unsupported
from geode_sandbox.bench.settings import Settings
from geode_sandbox.bench.task_file import MAIN, Environment
from geode_sandbox.bench.task_folder import TaskFolder
from geode_sandbox.bench.task_servers import task_servers
from geode_sandbox.bench.topology import Topology
from geode_sandbox.bench.variables import resolved
from geode_sandbox.config.policy import ContainerPolicy
from geode_sandbox.sandbox.images.builds import Build
from geode_sandbox.sandbox.launch import HARMLESS_OPTIONS, USUAL_CAPABILITIES, Fittings, Mount

_UNSTATED_MEMORY = 2**30
_LEAST_MEMORY = 64 * 2**20


@dataclass
class Member:
    """One container. Its networks and volumes still have the task's own names."""

    service: Service
    source: Build | str
    env: dict[str, str]
    fittings: Fittings
    files: dict[str, Path]
    limits: ContainerPolicy
    reserved: int
    """The memory that it is counted as using."""
    beside: str | None = None
    """The service whose network it shares."""


@dataclass
class Layout:
    config: Environment
    members: dict[str, Member] = field(default_factory=dict)
    """In the order in which they start."""
    networks: dict[str, bool] = field(default_factory=dict)
    """Each with whether it may lead to the internet."""
    is_cut_off: bool = False
    """The Compose file gives the agent's container no way to the internet."""
    uploads: Path | None = None
    """A folder to copy into the working folder, for want of a Dockerfile."""
    mcp_servers: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def memory(self) -> int:
        return sum(member.reserved for member in self.members.values())


def lay_out(
    folder: TaskFolder, directory: Path, config: Environment, settings: Settings, is_limited: bool
) -> Layout:
    """`is_limited` says that some phase has less than the whole internet."""
    _refuse_what_we_lack(config)
    return _Planner(folder, directory, config, settings).plan(is_limited)


def _is_log(volume: Volume) -> bool:
    return (volume.source or "").startswith(compose.LOG_VOLUME)


def _refuse_what_we_lack(config: Environment) -> None:
    lacking = {
        f"os = {config.os!r}": config.os != "linux",
        "GPUs (gpus)": config.gpus,
        "a TPU (tpu)": config.tpu,
    }
    if names := [name for name, is_wanted in lacking.items() if is_wanted]:
        raise Unsupported(f"It needs {' and '.join(names)}, which is not supported.")


class _Planner:
    def __init__(
        self, folder: TaskFolder, directory: Path, config: Environment, settings: Settings
    ) -> None:
        self._folder, self._directory, self._config = folder, directory, config
        self._settings, self._layout = settings, Layout(config)
        self._env = resolved(config.env, settings.variables)
        self._has_compose = (directory / compose.FILE_NAME).exists()
        self._file = ComposeFile()
        if self._has_compose:
            self._file = compose.read_compose(folder, directory, self._compose_variables())
        self._services = {MAIN: Service(), **self._file.services}
        volumes = (each for service in self._services.values() for each in service.volumes)
        self._binds = [each for each in volumes if each.type == "bind" and not _is_log(each)]

    def plan(self, is_limited: bool) -> Layout:
        layout, topology = self._layout, Topology(self._services, self._file.networks, is_limited)
        if (self._directory / "docker-compose.yml").exists() and not self._has_compose:
            layout.notes.append("Like Harbor, we read docker-compose.yaml and not its .yml.")
        for name in topology.order():
            layout.members[name] = self._member(name, self._services[name], topology)
        layout.networks, layout.is_cut_off = topology.networks(), topology.is_cut_off
        layout.mcp_servers = task_servers(self._config.mcp_servers, topology.all_names())
        has_recipe = self._has_compose or (self._directory / "Dockerfile").exists()
        if not has_recipe and self._directory.is_dir():
            layout.uploads = self._directory
        return layout

    def _compose_variables(self) -> dict[str, str]:
        limits, config = self._settings.policy.container, self._config
        own = {"CPUS": config.cpus or limits.cpus, "MEMORY": config.memory_bytes or limits.memory}
        own_text = {name: str(value) for name, value in own.items()}
        own_text["PREBUILT_IMAGE_NAME"] = config.docker_image or ""
        return {**self._settings.variables, **self._env, **own_text}

    def _member(self, name: str, service: Service, topology: Topology) -> Member:
        env: dict[str, str] = {}
        for file in service.env_file:
            env |= compose.read_env_file(self._folder, self._directory / file)
        env |= self._given(service.environment) | (self._env if name == MAIN else {})
        mounts, files = self._storage(name, service)
        fittings = Fittings(
            mounts=mounts,
            **service.model_dump(include=set(Fittings.model_fields)) | topology.fittings(name),
        )
        self._check_privileges(name, fittings)
        source, limits = self._source(name, service), self._limits(name, service)
        return Member(service, source, env, fittings, files, *limits, topology.beside.get(name))

    def _given(self, pairs: dict[str, str | None]) -> dict[str, str]:
        """A name with no value stands for the host's variable, and is left out if that is unset."""
        passed = {**self._settings.variables, **self._env}
        values = {name: passed.get(name) if v is None else v for name, v in pairs.items()}
        unset = (name for name, value in values.items() if value is None)
        self._layout.notes += [f"It would take the host's {n}, with -e {n}." for n in unset]
        return {name: value for name, value in values.items() if value is not None}

    def _source(self, name: str, service: Service) -> Build | str:
        table = service.build or (BuildTable() if name == MAIN else None)
        prebuilt = service.image or (self._config.docker_image if name == MAIN else None)
        if table:
            context = self._folder.path(self._directory, table.context)
            dockerfile = self._folder.path(context, table.dockerfile)
            is_prebuilt = name == MAIN and self._config.docker_image and not service.build
            if dockerfile.is_file() and (self._settings.force_build or not is_prebuilt):
                arguments = tuple(sorted(self._given(table.args).items()))
                return Build(context, dockerfile, arguments, table.target)
        if not prebuilt:
            place = os.path.relpath(self._directory, self._folder.top)
            what = "docker_image" if name == MAIN else f"image for the service {name}"
            raise Malformed(f"It has no Dockerfile in {place}/, and no {what}.")
        return prebuilt

    def _storage(self, name: str, service: Service) -> tuple[list[Mount], dict[str, Path]]:
        mounts = [Mount(type="tmpfs", target=each.partition(":")[0]) for each in service.tmpfs]
        files: dict[str, Path] = {}
        for volume in service.volumes:
            source = volume.source or ""
            if _is_log(volume):
                continue
            if volume.type != "bind":
                mounts.append(Mount(**volume.model_dump()))
            elif self._can_be_copied(volume):
                files[volume.target] = self._folder.path(self._directory, source)
            elif self._settings.allow_mounts:
                path = str(self._host_path(volume))
                mounts.append(Mount(**{**volume.model_dump(), "source": path}))
            else:
                raise Unsupported(
                    f"Its service {name} mounts the host's {source}. "
                    "If you trust the task, pass --allow-mounts."
                )
        return [*mounts, *self._shared_logs(name, service)], files

    def _can_be_copied(self, volume: Volume) -> bool:
        """A part of the task, unless services are meant to see each other's writes to it."""
        path = self._host_path(volume)
        others = (self._host_path(each) for each in self._binds if each is not volume)
        is_shared = any(path.is_relative_to(each) or each.is_relative_to(path) for each in others)
        return (volume.read_only or not is_shared) and self._folder.holds(path) and path.exists()

    def _host_path(self, volume: Volume) -> Path:
        return Path(os.path.realpath(self._directory / os.path.expanduser(volume.source or "/")))

    def _shared_logs(self, name: str, service: Service) -> list[Mount]:
        """The agent's container needs a volume for a log folder only if a sidecar has it too."""
        sidecars = [each for key, each in self._services.items() if key != MAIN]
        volumes = (v for each in (sidecars if name == MAIN else [service]) for v in each.volumes)
        logs = {str(each.source): each.target for each in volumes if _is_log(each)}
        if name == MAIN:
            logs = {source: f"/logs/{source.removeprefix(compose.LOG_VOLUME)}" for source in logs}
        return [Mount(type="volume", source=source, target=to) for source, to in logs.items()]

    def _check_privileges(self, name: str, fittings: Fittings) -> None:
        wanted = {
            "privileged mode": fittings.privileged,
            "more capabilities (cap_add)": {
                each.upper().removeprefix("CAP_") for each in fittings.cap_add
            }.difference(USUAL_CAPABILITIES),
            "security_opt": set(fittings.security_opt).difference(HARMLESS_OPTIONS),
        }
        names = [what for what, is_wanted in wanted.items() if is_wanted]
        if names and not self._settings.allow_privileged:
            raise Unsupported(
                f"Its service {name} asks for {' and '.join(names)}. "
                "If you trust the task with this machine, pass --allow-privileged."
            )

    def _limits(self, name: str, service: Service) -> tuple[ContainerPolicy, int]:
        most, stated = self._settings.policy.container, service.deploy.resources.limits
        own = self._config if name == MAIN else Environment()
        memory = service.mem_limit or stated.memory or own.memory_bytes
        wanted = {
            "memory": memory and max(memory, _LEAST_MEMORY),
            "cpus": service.cpus or stated.cpus or own.cpus,
            "pids": service.pids_limit,
            "disk": own.storage_bytes,
        }
        chosen = {key: min(value, getattr(most, key)) for key, value in wanted.items() if value}
        self._layout.notes += [
            f"It asks for more than the policy's container.{key}, and gets the policy's."
            for key, value in chosen.items()
            if value != wanted[key]
        ]
        limits = most.model_copy(update=chosen)
        return limits, limits.memory if memory else min(limits.memory, _UNSTATED_MEMORY)
