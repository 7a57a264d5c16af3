import pytest

from tests.experiments.world import World, killing
from tests.mocks.chat import MockChat


@pytest.fixture
def killed_before(world):
    with killing() as kill:
        yield kill


@pytest.fixture
def world(home, tmp_path):
    with MockChat() as model:
        yield World(tmp_path, model)
