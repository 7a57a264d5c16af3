from contextlib import AsyncExitStack

import pytest

from geode_sandbox import Session
from tests.mocks.chat import MockChat


@pytest.fixture
async def start(home, monkeypatch):
    """Opens a session whose model follows a script. No request of it may be malformed."""
    mocks = []
    async with AsyncExitStack() as stack:

        async def start(*script, server=MockChat, **options):
            mocks.append(mock := stack.enter_context(server(script)))
            for name, value in mock.env.items():
                monkeypatch.setenv(name, value)
            opening = Session.open(model=mock.spec, base_url=mock.url, **options)
            return await stack.enter_async_context(opening), mock

        yield start
    assert [refusal for mock in mocks for refusal in mock.refusals] == []
