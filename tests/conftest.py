import os
import subprocess

import pytest
from hypothesis import settings

from geode_sandbox import Session
from geode_sandbox.store.state import open_state
from tests.helpers import containers, docker

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PROVIDER_VARIABLES = (
    "ANTHROPIC_",
    "OPENAI_",
    "ZAI_",
    "OPENROUTER_",
    "TYPESAFE_",
    "GEODE_SANDBOX_",
    "OTEL_",
)


@pytest.fixture(autouse=True)
def no_provider_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(PROVIDER_VARIABLES):
            monkeypatch.delenv(name)


@pytest.fixture
def home(no_provider_variables, tmp_path_factory, monkeypatch):
    """A state folder of the test's own. Whatever containers it leaves are removed."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("GEODE_SANDBOX_HOME", str(folder))
    owner = open_state().owner
    yield folder
    if left := containers(f"geode-sandbox.owner={owner}"):
        docker("rm", "--force", "--volumes", *left)
    for label in (owner, f"{owner}-setup"):
        for image in docker("images", "-q", "-f", f"label=geode-sandbox.owner={label}").split():
            subprocess.run(["docker", "rmi", image], capture_output=True, check=False)


@pytest.fixture
async def session(home):
    async with Session.open() as opened:
        yield opened
