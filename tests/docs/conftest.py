import pytest

from tests.docs.pages import claimed
from tests.docs.reader import Reader


@pytest.fixture
def blocks(request):
    return [claimed(claim).content for claim in request.function.claims]


@pytest.fixture
def block(blocks):
    (only,) = blocks
    return only


@pytest.fixture
def reader(home, tmp_path, monkeypatch):
    reader = Reader(tmp_path, home)
    monkeypatch.chdir(reader.here)
    yield reader
    reader.leave()
