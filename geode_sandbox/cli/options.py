"""The arguments and options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from geode_sandbox.core.errors import UsageError

SessionName = Annotated[
    str | None, Argument(metavar="[ID]", help="An id, or its start. Default: the latest session.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout, and nothing else.")]
Repo = Annotated[
    str | None,
    Option(
        metavar="DIR|URL",
        help="The folder to copy in. Default: the git work tree around this folder, else none.",
    ),
]
Image = Annotated[str | None, Option(metavar="NAME", help="Any Linux image. Default: base.")]
PolicyName = Annotated[
    str | None, Option(metavar="NAME|FILE", help="Limits and allowed tools. Default: untrusted.")
]
Allow = Annotated[
    list[str] | None,
    Option(metavar="HOST[:PORT]|pip|apt|npm", help="Let the container reach it. Repeatable."),
]
Ask = Annotated[bool, Option("--ask", help="Ask about each other host, instead of refusing it.")]
Network = Annotated[
    str | None, Option(metavar="open", help="No allowlist: it can reach all that this machine can.")
]
Setup = Annotated[
    str | None,
    Option(metavar="CMD", help="Run first, as root, with the package hosts allowed. It is cached."),
]
NoCache = Annotated[bool, Option("--no-cache", help="Run --setup again.")]
Variables = Annotated[
    list[str] | None,
    Option("-e", "--env", metavar="NAME[=VALUE]", help="Set a variable, or pass one of yours in."),
]
Memory = Annotated[str | None, Option(metavar="SIZE", help="The memory limit, such as 4g.")]
Cpus = Annotated[float | None, Option(metavar="N", help="The CPU limit.")]
ChosenId = Annotated[str | None, Option("--id", metavar="ID", help="The new session's id.")]
Remove = Annotated[bool, Option("--rm", help="Remove the container at the end.")]
Backend = Annotated[str | None, Option(metavar="docker", help="Where the container runs.")]
Model = Annotated[
    str | None,
    Option(
        "-m",
        "--model",
        metavar="PROVIDER/MODEL",
        help="anthropic/, openai/, zai/, openrouter/, local/NAME or replay/FILE. "
        "Default: the one in config.toml, else anthropic/claude-opus-5-5.",
    ),
]
BaseUrl = Annotated[str | None, Option(metavar="URL", help="Where the provider's API is.")]
Check = Annotated[
    str | None,
    Option(metavar="CMD", help="Must exit 0, in a fresh process, for an answer to pass."),
]
CheckTimeout = Annotated[
    float | None, Option(metavar="SECONDS", help="How long the check may take. Default: 600.")
]
Judge = Annotated[str | None, Option(metavar="none", help="Who judges the answer, after --check.")]
Budget = Annotated[float | None, Option(metavar="USD", help="Stop at this cost.")]
MaxTurns = Annotated[int | None, Option(metavar="N", help="Stop after this many replies.")]


def repo_folder(repo: str | None) -> str | Path | None:
    if repo is not None:
        return repo
    from geode_sandbox.sandbox.workspace.paths import find_work_tree

    return find_work_tree(Path.cwd())


def variables(settings: list[str] | None) -> dict[str, str] | None:
    chosen = {}
    for setting in settings or ():
        name, has_value, value = setting.partition("=")
        if not has_value and name not in os.environ:
            raise UsageError(f"-e {name}: it is not set here. Write -e {name}=VALUE.")
        chosen[name] = value if has_value else os.environ[name]
    return chosen or None
