"""Reads a task's Compose file. Compose itself never sees it, since it would do all that it asks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from geode_sandbox.bench.compose_file import ComposeFile
from geode_sandbox.bench.failures import Malformed, Unsupported
from geode_sandbox.bench.task_folder import TaskFolder
from geode_sandbox.bench.variables import interpolated

FILE_NAME = "docker-compose.yaml"
LOG_VOLUME = "harbor-logs-"
"""Starts the name of a volume that stands for one of the host folders that Harbor mounts."""

_LOGS = {"VERIFIER_LOGS": "verifier", "AGENT_LOGS": "agent", "ARTIFACTS": "artifacts"}
_MAX_VALUES = 100_000


def read_compose(folder: TaskFolder, directory: Path, given: Mapping[str, str]) -> ComposeFile:
    import yaml

    # The rest are Harbor's own, which older tasks name.
    variables = {**read_env_file(folder, directory / ".env", missing_ok=True), "TEST_DIR": "/tests"}
    variables |= {**given, "CONTEXT_DIR": str(directory), "MAIN_IMAGE_NAME": ""}
    variables["COMPOSE_PROJECT_NAME"] = "task"
    variables |= {f"HOST_{key}_PATH": LOG_VOLUME + name for key, name in _LOGS.items()}
    variables |= {f"ENV_{key}_PATH": f"/logs/{name}" for key, name in _LOGS.items()}
    room = _MAX_VALUES

    def filled(value: Any) -> Any:
        """Each scalar becomes text, which the model then reads as its field needs."""
        nonlocal room
        if (room := room - 1) < 0:  # A few aliases can stand for any number of values.
            raise Malformed(f"{FILE_NAME} holds over {_MAX_VALUES:,} values.")
        if isinstance(value, dict):
            return {str(key): filled(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        if isinstance(value, bool):
            return str(value).lower()
        return None if value is None else interpolated(str(value), variables)

    try:
        return ComposeFile.model_validate(filled(yaml.safe_load(folder.text(directory, FILE_NAME))))
    except (yaml.YAMLError, RecursionError) as error:
        raise Malformed(f"{FILE_NAME} is not valid YAML: {error}") from error
    except ValidationError as error:
        problems = error.errors()
        keys = [".".join(map(str, each["loc"])) for each in problems]
        if not keys[0]:
            raise Malformed(f"{FILE_NAME} must hold a table, such as `services:`.") from error
        if all(each["type"] in ("extra_forbidden", "literal_error") for each in problems):
            raise Unsupported(
                f"Its {FILE_NAME} sets {', '.join(keys[:10])}, which is not supported."
            ) from error
        raise Malformed(f"{FILE_NAME}: {keys[0]}: {problems[0]['msg']}.") from error


def read_env_file(folder: TaskFolder, path: Path, missing_ok: bool = False) -> dict[str, str]:
    if missing_ok and not path.exists():
        return {}
    lines = (line.strip().removeprefix("export ") for line in folder.text(path).split("\n"))
    pairs = (line.partition("=") for line in lines if "=" in line and not line.startswith("#"))
    return {name.strip(): _unquoted(value.strip()) for name, _, value in pairs}


def _unquoted(value: str) -> str:
    if value[:1] in ("'", '"') and value[0] in value[1:]:
        return value[1 : value.rindex(value[0])]
    return value.partition(" #")[0].rstrip()
