import pytest

from tests.experiments.world import World
from tests.mocks.chat import MockChat


@pytest.fixture
def world(home, tmp_path):
    with MockChat() as model:
        yield World(tmp_path, model)
