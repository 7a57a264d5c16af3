"""diff, apply and cp."""

import io
import sys
from typing import Annotated

import typer

from geode_sandbox.cli import options as o
from geode_sandbox.cli.printing import complain, ignored_names, print_json, say, short_path
from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.text import counted, one_line

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_PATHS_NAMED = 20


def diff(session: o.SessionName = None, json: o.Json = False) -> None:
    """Print the workspace's changes as a git patch."""
    from geode_sandbox.supervisor.stored.records import Records

    records = Records.find(session)
    files, ignored = records.workspace_changes()
    patch = io.BytesIO()
    is_piped = not (json or sys.stdout.isatty())
    # Under PYTHONUNBUFFERED, sys.stdout would pass over a write that a full disk cut short.
    with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        left_out = records.write_patch(files, stdout if is_piped else patch)
    text = patch.getvalue().decode(errors="surrogateescape")
    if json:
        groups = {"changed": files, "ignored": ignored, "not_stored": left_out}
        listed = {name: [each.to_json() for each in group] for name, group in groups.items()}
        print_json({"session": records.record.id, "patch": text, **listed})
    elif text:
        typer.echo("\n".join(map(_coloured, text.removesuffix("\n").split("\n"))))
    gone = "" if records.record.container else "lost with the container"
    if ignored:
        names = ignored_names(ignored, _PATHS_NAMED)
        complain(f"Ignored, so not in the patch ({gone or '`cp` fetches them'}): {names}")
    if left_out:
        is_lost = any(e and e.is_file and not e.stored for _, _, e in left_out)
        fate = gone if gone and is_lost else "`apply` fetches them"
        complain(f"Too large for the patch ({fate}): {_named([c.path for c in left_out])}")
    if warning := records.blind_spot():
        complain(warning)


def apply(
    session: o.SessionName = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Just this file or folder. Repeatable.")
    ] = None,
    branch: Annotated[
        str | None, typer.Option(metavar="NAME", help="Commit to this new branch instead.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Write the changes into your repo: all of them, or none."""
    from geode_sandbox.supervisor.stored import applying
    from geode_sandbox.supervisor.stored.records import Records

    records = Records.find(session)
    paths, held_back, commit = applying.apply(records, only or (), branch)
    if json:
        fields = {"applied": paths, "held_back": held_back, "branch": branch, "commit": commit}
        print_json({"session": records.record.id, "repo": records.record.repo, **fields})
    elif commit:
        say(f"Committed {counted(len(paths), 'file')} to the branch {branch}, as {commit[:10]}.")
    elif paths:
        say(f"Applied {counted(len(paths), 'file')} to {records.record.repo}.")
    else:
        say("There is nothing to apply.")
    if held_back:
        complain(
            "Held back, because your own tools might run them. Review each, then name it with "
            f"--only: {', '.join(map(one_line, held_back))}"
        )
    if warning := records.blind_spot():
        complain(warning)


def copy(
    source: Annotated[
        str, typer.Argument(metavar="ID:PATH", help="With no ID, the latest session.")
    ],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new name, or a folder.")],
    json: o.Json = False,
) -> None:
    """Copy a file or a folder out of a session's container."""
    from geode_sandbox.supervisor.stored import applying
    from geode_sandbox.supervisor.stored.records import Records

    name, colon, path = source.partition(":")
    if not colon or not path:
        raise UsageError(f"{source!r} is not ID:PATH. For the latest session, write :PATH.")
    records = Records.find(name or None)
    written, skipped = applying.copy_out(records, path, destination)
    if json:
        print_json({"session": records.record.id, "path": str(written), "skipped": skipped})
    if skipped:
        kinds = "links that lead outside, special files, git's settings or your own .git"
        complain(f"Skipped, as {kinds}: {_named(skipped)}")


def _named(paths: list[str]) -> str:
    more = f" and {len(paths) - _PATHS_NAMED} more" * (len(paths) > _PATHS_NAMED)
    return ", ".join(map(short_path, paths[:_PATHS_NAMED])) + more


def _coloured(line: str) -> str:
    # Control codes are spelled out: removing them would hide a part of what is being reviewed.
    shown = "\t".join(map(one_line, line.split("\t")))
    return typer.style(shown, _COLOURS.get(line[:1]), bold=line.startswith("diff "))
