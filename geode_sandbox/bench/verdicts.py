"""Which tasks failed their own solution, remembered by checksum so that later jobs can say so."""

from pathlib import Path

from geode_sandbox.bench.job_folder import Trial
from geode_sandbox.bench.writing import write_file
from geode_sandbox.store.state import open_state


def judge_solution(checksum: str, trial: Trial) -> str | None:
    """Remember an oracle's trial. One that never reached the verifier says nothing of the task."""
    if trial.passed or not checksum:
        _path(checksum).unlink(missing_ok=True)
    elif trial.reward is not None:
        write_file(_path(checksum), f"Its own solution scored {trial.reward:g}.")
    elif trial.cause == "verifier":
        write_file(_path(checksum), f"Its verifier failed on its own solution: {trial.error}.")
    return why_broken(checksum)


def why_broken(checksum: str) -> str | None:
    try:
        return _path(checksum).read_text()
    except FileNotFoundError:
        return None


def _path(checksum: str) -> Path:
    return open_state().subfolder("broken-tasks") / (checksum or "unknown")
