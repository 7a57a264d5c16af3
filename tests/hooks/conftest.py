from tests.agent.conftest import start  # noqa: F401
