"""The mechanical checks that a candidate answer must pass. No judge or hook overrides them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from geode_sandbox.agent.state import Candidate
from geode_sandbox.core.files import Change
from geode_sandbox.tools.calls.call import Call
from geode_sandbox.tools.calls.executor import Executor
from geode_sandbox.tools.plan import OPERATOR_TOOLS

_TEST_FILE = re.compile(
    r"/(?:tests?|specs?|__tests__|testdata)/|/(?:test_[^/]*|conftest\.py|pytest\.ini|tests?\.\w+)$"
    r"|[._](?:test|spec)\.\w+$|Tests?\.\w+$"
)


class Verdict(NamedTuple):
    verified: bool | None
    """None where nothing checked the answer."""
    problem: str = ""
    feedback: str = ""
    """For the model. Empty where a revision could not help."""
    is_held: bool = False
    """A hook wants the operator to look at it."""


async def check_answer(
    answer: Candidate, executor: Executor, check: str | None, timeout: float
) -> Verdict:
    if not answer.text.strip():
        return Verdict(False, "The answer is empty.", "Your answer was empty. Give one.")
    if answer.is_cut:
        feedback = "Your answer was cut off at the output limit. Give a shorter one."
        return Verdict(False, "The answer was cut off at the output limit.", feedback)
    verdict = await _run_check(executor, check, timeout) if check else Verdict(None)
    if unsettled := list(executor.recorder.log.unsettled):
        return Verdict(
            False,
            f"The outcome of receipt {unsettled[0]} is uncertain. Look at what it changed, then "
            "say whether it took effect with `geode-sandbox settle`.",
        )
    return verdict


def changed_tests(changes: Iterable[Change]) -> list[str]:
    return [change.path for change in changes if _TEST_FILE.search(change.path)]


async def _run_check(executor: Executor, check: str, timeout: float) -> Verdict:
    call = Call("check", {"command": check, "timeout": timeout}, OPERATOR_TOOLS)
    result = await executor.run(call)
    await executor.raise_if_broken([result])
    if result.status == "ok":
        return Verdict(True)
    if result.status == "timeout":
        how = f"did not finish in {timeout:g} s"
    else:
        how = f"exited with code {result.exit_code}" if result.exit_code else "could not be run"
    notes = "".join(f"\n[{note}]" for note in result.notes)
    return Verdict(
        False,
        f"The check {how}.",
        f"The check `{check}` {how}, so the task is not done. Your changes so far are still in "
        f"place: do not repeat them. Find the cause and fix it. It printed:\n"
        f"{result.output.rstrip()}{notes}",
    )
