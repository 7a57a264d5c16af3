"""What `serve` was told, by config.toml and its options. A mistake stops the start."""

import os
from pathlib import Path
from typing import Any

from geode_sandbox.config.daemon import DaemonSettings
from geode_sandbox.config.folders import config_folder, shipped
from geode_sandbox.config.policy import Policy
from geode_sandbox.config.settings import read_settings
from geode_sandbox.config.toml_files import validated
from geode_sandbox.core.errors import UsageError
from geode_sandbox.daemon.terms import Terms
from geode_sandbox.supervisor.options import Options, choose_policy, default_model, given

_NOT_THE_OPERATORS = (*("mode", "task", "title", "keep", "guarded_by", "own_tools", "launch"),)
_OF_THE_POLICY = ("policy", "allow", "ask", "network", "memory", "cpus")


def configure(changes: dict[str, Any], chosen: dict[str, Any]) -> tuple[DaemonSettings, Terms]:
    """From the command line come keys of `[daemon]`, and the options that it shares with `run`."""
    options = {key: value for key, value in chosen.items() if key in Options.model_fields}
    rules = {key: value for key, value in chosen.items() if key not in options}
    values = _anchored((configured := read_settings()).daemon)
    for key, value in given(changes).items():
        adds = isinstance(value, list | dict)
        values[key] = _joined(values[key], value) if adds else value
    settings = validated(DaemonSettings, values, "The options")
    policy = _with_tools(choose_policy(settings.policy, **rules), settings.allow_tools)
    repos = {name: _checked_repo(name, where) for name, where in settings.repos.items()}
    is_chosen = "model" in {**settings.session, **options} or configured.model is not None
    return settings, Terms(policy, _session_options(settings.session, options), repos, is_chosen)


def _anchored(settings: DaemonSettings) -> dict[str, Any]:
    """A relative path in config.toml starts at that file, wherever the daemon is started."""

    def anchor(path: str | None) -> str | None:
        return path and str(config_folder() / os.path.expanduser(path))

    values = settings.model_dump()
    values |= {key: anchor(values[key]) for key in ("tls_cert", "tls_key")}
    values["repos"] = {k: v if _is_url(v) else anchor(v) for k, v in settings.repos.items()}
    if not (shipped("policies") / f"{settings.policy}.toml").is_file():
        values["policy"] = anchor(settings.policy)
    for key, value in settings.session.items():
        if key == "mcp_servers" and isinstance(value, str):
            values["session"][key] = anchor(value)
        elif key.endswith("model") and str(value).startswith("replay/"):
            values["session"][key] = f"replay/{anchor(value.removeprefix('replay/'))}"
    return values


def _joined(configured: Any, added: Any) -> Any:
    return configured + added if isinstance(added, list) else configured | added


def _with_tools(policy: Policy, tools: list[str]) -> Policy:
    policy = policy.overridden({"tools": {"allow": [*policy.tools.allow, *tools]}})
    for tool in tools:
        if (ruling := policy.tools.ruling(tool)).decision == "deny":
            raise UsageError(
                f"daemon.allow_tools, or --allow-tool, lists {tool}, but the policy's "
                f"{ruling.rule}. Remove one of the two."
            )
    return policy


def _checked_repo(name: str, where: str) -> str:
    if _is_url(where):
        return where
    if not where or not Path(where).expanduser().is_dir():
        raise UsageError(f"daemon.repos.{name}, or --repo: {where!r} is not a folder. Check it.")
    return os.path.realpath(os.path.expanduser(where))  # As a session's record has it.


def _is_url(where: str) -> bool:
    return "://" in where


def _session_options(configured: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    source = f"{config_folder() / 'config.toml'}: [daemon.session]"
    if fixed := [key for key in _NOT_THE_OPERATORS if key in configured]:
        raise UsageError(f"{source}: the daemon sets {fixed[0]} itself. Remove it.")
    if ruled := [key for key in _OF_THE_POLICY if key in configured]:
        raise UsageError(f"{source}: {ruled[0]} belongs in the file that daemon.policy names.")
    validated(Options, {"image": "base", **configured}, source)
    if "model" in chosen:  # An address goes only with its own model, and so with its own key.
        configured = {key: value for key, value in configured.items() if key != "base_url"}
    options = {**configured, **chosen}
    model, base_url = default_model(options.get("model"), options.get("base_url"))
    options |= given({"model": model, "base_url": base_url})
    validated(Options, {"image": "base", **options}, "The options")
    return options
