import json
from itertools import pairwise

import pytest

from geode_sandbox import Hook, Session
from geode_sandbox.agent.compaction import Sizes
from geode_sandbox.supervisor.records import Records
from tests.agent.scripts import DONE, bash, call
from tests.mocks.anthropic import MockAnthropic
from tests.mocks.chat import MockChat
from tests.mocks.responses import MockResponses

OVERFLOW = {"status": 400, "error": {"code": "context_length_exceeded", "message": "Too long."}}
TASK = "Count the zebras"


def size(request):
    return len(json.dumps(request))


def rounds(count, used=100):
    return [bash(f"echo {n}", thinking=f"step {n}", usage={"input": used}) for n in range(count)]


def test_the_thresholds_follow_the_window():
    assert Sizes.of(200_000) == (83_616, 150_508, 5, 10_000)
    assert Sizes.of(400_000) == (200_000, 330_508, 8, 12_000)
    assert Sizes.of(1_000_000) == (200_000, 870_508, 10, 12_000)
    assert Sizes.of(8192) == (3072, 5529, 5, 768)


async def test_r24_an_overflow_is_retried_smaller_with_the_task_and_every_call_paired(start):
    script = [bash(*[f"seq {2000 + turn}"] * 3) for turn in range(30)]
    session, mock = await start(*script[:19], OVERFLOW, *script[19:], DONE)
    result = await session.run(TASK)
    assert (result.status, result.rounds, len(session.receipts)) == ("completed", 31, 90)
    refused, retried = mock.requests[19:21]
    assert size(retried) < size(refused) / 4
    assert TASK in json.dumps(retried) and "A summary." in json.dumps(retried)
    assert len(Records.find(session.id).history()) == 62


@pytest.mark.parametrize("server", [MockAnthropic, MockResponses, MockChat])
async def test_each_request_extends_the_last_until_a_compaction_and_after_it(start, server):
    script = *rounds(6), *rounds(1, used=300_000), *rounds(2), DONE, *rounds(1), DONE
    session, mock = await start(*script, server=server)
    await session.run(TASK)
    await session.run("Again")
    bodies = [
        json.dumps([r.get("system"), r.get("instructions"), r["tools"]]) for r in mock.requests
    ]
    turns = [r.get("messages") or r["input"] for r in mock.requests]
    extends = [new[: len(old)] == old for old, new in pairwise(turns)]
    assert extends == [True] * 6 + [False] + [True] * 4
    assert len(set(bodies)) == 1
    assert "step 5" not in json.dumps(turns[7]) and "echo 5" in json.dumps(turns[7])


async def test_the_plan_and_the_window_outlive_a_compaction_and_a_resume(start):
    plan = {"calls": [call("plan", add=[{"id": "a", "name": "Feed the zebras"}])]}
    script = plan, *rounds(6), DONE, DONE
    with MockChat(script) as mock:
        async with Session.open(model=mock.spec, base_url=mock.url, keep=True) as session:
            await session.run(TASK)
            assert await session.compact()
        async with Session.resume(session.id) as session:
            await session.run("And now?")
    opening, *rest = (str(each["content"]) for each in mock.requests[-1]["messages"][1:])
    assert all(part in opening for part in ("A summary.", TASK, "[ready] a: Feed the zebras"))
    assert "echo 0" in json.dumps(mock.asides[1]) and "0\n" not in rest
    assert mock.refusals == []


async def test_a_failed_summary_leaves_the_history_unless_it_is_critical(start):
    session, mock = await start(*rounds(6), *rounds(1, 90_000), *rounds(1, 160_000), DONE)
    mock.summaries = [{"status": 400}] * 2
    assert (await session.run(TASK)).status == "completed"
    assert [len(mock.results(request)) for request in (7, 8)] == [7, 3]
    assert "dropped without a summary" in json.dumps(mock.requests[8])
    assert TASK in json.dumps(mock.requests[8])


async def test_one_huge_round_is_clipped_and_a_third_overflow_ends_the_turn(start):
    session, mock = await start(bash(*["seq 9000"] * 4), OVERFLOW, OVERFLOW, OVERFLOW)
    result = await session.run(TASK)
    assert (result.status, result.exit_code) == ("context_exhausted", 3)
    first, second, third = map(size, mock.requests[1:])
    assert first > 1.5 * second > 2 * third


async def test_a_hook_defers_a_compaction_or_says_how_much_to_keep_but_not_a_critical_one(start):
    answers = iter(["defer", {"decision": "rewrite", "keep_recent": 2}, "defer"])
    compacted = []
    hooks = [Hook("PreCompact", lambda _: next(answers)), Hook("PostCompact", compacted.append)]
    script = *rounds(5), DONE, *rounds(4), OVERFLOW, DONE
    session, mock = await start(*script, hooks=hooks)
    await session.run(TASK)
    assert [await session.compact(), await session.compact()] == [False, True]
    await session.run("More")
    assert [len(mock.results(request)) for request in (6, 10, 11)] == [1, 5, 2]
    assert [each["tokens_after"] > 0 for each in compacted] == [True, True]
