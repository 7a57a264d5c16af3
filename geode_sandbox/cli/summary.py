"""What a person sees when a turn ends: the answer, the diff in brief, the cost, the next step."""

import sys

from geode_sandbox.cli.printing import KIND_MARKS, say, short_path
from geode_sandbox.cli.progress import Progress
from geode_sandbox.core.results import RunResult
from geode_sandbox.core.text import counted, printable
from geode_sandbox.supervisor.records import Records

_FILES_SHOWN = 20


def show_summary(result: RunResult, progress: Progress, with_answer: bool) -> None:
    records = Records.find(result.session)
    progress.pause()
    progress.line()
    if with_answer and result.answer:
        _show_answer(result.answer)
        progress.line()
    _show_changes(result, records, progress)
    verdict = {True: ", and the check passed", False: "", None: ""}[result.verified]
    colour = "green" if result.exit_code == 0 else "red"
    progress.line(
        (result.status.replace("_", " ").capitalize() + verdict, f"bold {colour}"), _cost(result)
    )
    if result.error:
        progress.line((printable(result.error), colour))
    if result.verified and result.changed_tests:
        names = ", ".join(map(short_path, result.changed_tests[:5]))
        progress.line((f"The agent changed test files, so review them: {names}", "yellow"))
    for command, purpose in _next_steps(result, records):
        progress.line("  ", (f"geode-sandbox {command}", "cyan"), (f"  # {purpose}", "dim"))


def _show_answer(answer: str) -> None:
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        # Entities such as &#27; are decoded after `printable` has looked, so none is left.
        Console().print(Markdown(printable(answer).replace("&#", "&\u200b#"), hyperlinks=False))
    else:
        say(answer)


def _show_changes(result: RunResult, records: Records, progress: Progress) -> None:
    progress.line((f"{counted(len(result.changed), 'file')} changed", "bold"))
    shown = result.changed[:_FILES_SHOWN]
    counts = records.line_counts(shown)
    for change in shown:
        mark, colour = KIND_MARKS[change.kind]
        added, removed = counts.get(change.path, (0, 0))
        lines = [(f"  +{added}", "green"), (f" -{removed}", "red")] if added or removed else []
        progress.line((f"  {mark} ", colour), short_path(change.path), *lines)
    if len(result.changed) > len(shown):
        progress.line((f"  … {len(result.changed) - len(shown)} more", "dim"))


def _cost(result: RunResult) -> str:
    cost = (
        "cost unknown"
        if result.cost_usd is None
        else f"${result.cost_usd:.{2 if result.cost_usd >= 0.1 else 4}f}"
    )
    tokens = f"{result.usage.input_tokens:,} tokens in, {result.usage.output_tokens:,} out"
    return f" · {counted(result.rounds, 'round')} · {tokens} · {cost}"


def _next_steps(result: RunResult, records: Records) -> list[tuple[str, str]]:
    name = result.session
    steps = (
        [(f"log {name}", "see the receipts")]
        if not result.changed
        else [(f"diff {name}", "review the changes")]
    )
    if result.changed and records.record.repo:
        steps.append((f"apply {name}", "write them into the repo"))
    if result.exit_code > 1 and records.record.container:
        steps.append((f"resume {name}", "go on with the task"))
    return steps
