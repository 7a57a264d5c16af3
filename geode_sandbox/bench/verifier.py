"""The verifier's phase. The tests reach a container only here, after the agent has ended."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from geode_sandbox.bench import rewards
from geode_sandbox.bench.environment import VERIFIER_LOGS, Environment, sound
from geode_sandbox.bench.failures import Invalid, Malformed
from geode_sandbox.bench.task_folder import TaskFolder
from geode_sandbox.bench.tasks import Verification
from geode_sandbox.core.errors import ApplyRefused, CallFailed

TESTS = "/tests"

_OUTPUT = f"{VERIFIER_LOGS}/test-stdout.txt"


async def bring_tests(place: Environment, task: TaskFolder, how: Verification) -> None:
    """It ends by clearing the reward files, so that as little as can be happens after that."""
    session = place.session
    try:
        # An agent that could keep the tests from starting would get another try, and not a 0.
        if session.entry(place.workdir) is None:
            await session.script(f"mkdir -p {shlex.quote(place.workdir)}", cwd="/", user="root")
        try:
            await _place_tests(place, task, how, remove=[])
        except CallFailed:
            await _place_tests(place, task, how, remove=[TESTS])
        if not how.tests:
            await session.script(f"chmod +x {TESTS}/test.sh", user="root")
        stale = [_OUTPUT, *(f"{VERIFIER_LOGS}/{name}" for name in rewards.FILES)]
        await session.arrange(remove=stale, folders=[VERIFIER_LOGS])
    except CallFailed as error:
        raise Invalid("sandbox", "AddTestsDirError", str(error)) from error


async def _place_tests(
    place: Environment, task: TaskFolder, how: Verification, remove: list[str]
) -> None:
    await place.session.arrange(remove=remove, folders=[TESTS])
    for tests in how.tests:
        await place.session.place(task.items(tests, "test.sh", not place.is_root(how.user)), TESTS)


async def run_tests(place: Environment, how: Verification, folder: Path) -> dict[str, float]:
    """The exit code is no score. `folder` gets all that the verifier logged."""
    session, command = place.session, f"{TESTS}/test.sh >{_OUTPUT} 2>&1"
    session.allow_hosts(how.hosts)
    user = how.user or place.own_user
    result = sound(await session.script(command, user=user, env=how.env, timeout=how.timeout))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        await place.fetch(VERIFIER_LOGS, folder)
    except (CallFailed, ApplyRefused) as error:
        raise Invalid("verifier", "DownloadVerifierDirError", str(error)) from error
    if result.status == "timeout":
        # Many write a 0 before they start, so a reward file means nothing now.
        detail = f"test.sh took over {how.timeout:g} s. See --timeout-multiplier."
        raise Invalid("verifier", "VerifierTimeoutError", detail)
    try:
        return rewards.read_rewards(folder, place.settings.reward_key)
    except Invalid as error:
        if result.output.strip():  # Our own shell's, which could not start it.
            raise Invalid(error.cause, error.error, f"{error}\n{result.output}") from error
        raise


def has_foreign_reward(task: TaskFolder, how: Verification, folder: Path) -> bool:
    """Whether a reward.json that no test names has overruled the reward.txt that they wrote.

    Code of the agent's that the tests run can write one, and so on their receipt.
    """
    if how.layout or not all((folder / name).is_file() for name in rewards.FILES):
        return False
    return not any("reward.json" in text for text in scripts_of(task, how, "*"))


def scripts_of(task: TaskFolder, how: Verification, glob: str = "*.sh") -> Iterator[str]:
    for path in (path for tests in how.tests for path in tests.rglob(glob)):
        with suppress(Malformed):
            yield task.text(path)
