import json

import pytest

from tests.browser import browser, page  # noqa: F401
from tests.cli.commands import started


@pytest.fixture
def address(home):
    with started("view", "--json") as process:
        yield json.loads(process.stdout.readline() or process.stderr.read())["url"]
