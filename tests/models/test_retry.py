import time
from types import SimpleNamespace

import pytest

from geode_sandbox.models import retry
from geode_sandbox.models.base import ModelError
from tests.models.conversation import request


class Failing:
    """Fails with each error in turn, then answers."""

    def __init__(self, *errors):
        self.errors = list(errors)

    async def complete(self, request, on_text):
        if self.errors:
            raise self.errors.pop(0)
        return "reply"


@pytest.fixture
def waits(monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(retry, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(retry, "random", SimpleNamespace(uniform=max))
    return waits


async def test_waits_grow_and_each_is_reported(waits):
    model, reports = Failing(*[ModelError("server", "Down.")] * 5), []
    reply = await retry.complete_with_retries(
        model, request(), on_retry=lambda _, attempt, wait: reports.append((attempt, wait))
    )
    assert (reply, waits) == ("reply", [2, 4, 8, 16, 30])
    assert reports == list(enumerate(waits, 1))


async def test_the_sixth_failure_is_the_last(waits):
    model = Failing(*[ModelError("server", "Down.")] * 6)
    with pytest.raises(ModelError, match=r"Down\. Gave up after 6 attempts\.") as caught:
        await retry.complete_with_retries(model, request())
    assert (caught.value.kind, caught.value.retryable, len(waits)) == ("server", False, 5)


async def test_retry_after_is_the_wait(waits):
    model = Failing(*[ModelError("rate_limit", "Busy.", retry_after=wait) for wait in (0, 120)])
    await retry.complete_with_retries(model, request())
    assert waits == [0, 120]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ModelError("rate_limit", "Busy.", retry_after=121), "a wait of 121 s"),
        (ModelError("rate_limit", "Busy.", retry_after=90), "time budget"),
        (ModelError("server", "Down.", final=True), "Down"),
        (ModelError("billing", "No credit."), "No credit"),
    ],
)
async def test_a_hopeless_wait_is_not_begun(error, words, waits):
    with pytest.raises(ModelError, match=words):
        await retry.complete_with_retries(Failing(error), request(), deadline=time.monotonic() + 60)
    assert waits == []
