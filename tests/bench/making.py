"""Task folders for tests, on an image that has only BusyBox."""

from geode_sandbox.bench.jobs import run_job
from geode_sandbox.bench.settings import Settings
from geode_sandbox.store.state import open_state
from tests import images
from tests.helpers import docker

REWARD = "/logs/verifier/reward.txt"


def passes_if(condition):
    return f"#!/bin/sh\nif {condition}\nthen r=1; else r=0; fi\necho $r >{REWARD}\n"


def make_task(folder, check="true", *, toml="", environment="", solve="true", image=None, files=()):
    """`toml` goes before [environment]. In `files`, None leaves a usual file out."""
    files = dict(files)
    is_built = "environment/Dockerfile" in files and not image
    prebuilt = "" if is_built else f'docker_image = "{image or images.busybox()}"'
    usual = {
        "task.toml": f"{toml}\n[environment]\n{prebuilt}\n{environment}\n",
        "instruction.md": "Do it.\n",
        "tests/test.sh": passes_if(check),
        "solution/solve.sh": f"#!/bin/sh\n{solve}\n",
    }
    for name, content in (usual | files).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def dockerfile(*lines):
    return {"environment/Dockerfile": "\n".join([f"FROM {images.busybox()}", *lines])}


async def run(top, agent="oracle", **settings):
    """Every task below `top`/tasks. Gives each one's last trial, by name."""
    chosen = Settings(**{"agent": agent, "retries": 0, **settings})
    result = await run_job([top / "tasks"], top / "job", chosen)
    return {trial.task: trial for trial in result.trials}


def outcomes(trials):
    return {
        name: trial.reward if trial.status == "scored" else (trial.cause, trial.error)
        for name, trial in trials.items()
    }


def leftovers():
    label = f"label=geode-sandbox.owner={open_state().owner}"
    listings = (["ps", "-a"], ["network", "ls"], ["volume", "ls"])
    return [name for each in listings for name in docker(*each, "-q", "-f", label).split()]
