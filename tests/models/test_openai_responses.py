import json

import pytest

from tests.mocks.responses import MockResponses
from tests.models.conversation import DONE, LS, answered, failure_of, request


@pytest.mark.parametrize(
    ("name", "effort"),
    [("gpt-6-sol", "max"), ("gpt-5.6-luna", "max"), ("gpt-5.4", "xhigh"), ("gpt-4.1", None)],
)
async def test_each_model_gets_an_effort_that_it_takes(name, effort, connect):
    mock, model = connect(MockResponses, DONE, spec=f"openai/{name}")
    await model.complete(request(effort="max", cache_key="session-1"))
    sent = mock.requests[0]
    assert sent.get("reasoning", {}).get("effort") == effort
    assert (sent["instructions"], sent["prompt_cache_key"]) == ("Be brief.", "session-1")


async def test_items_are_sent_back_in_order_and_an_error_result_says_so(connect):
    mock, model = connect(MockResponses, {"text": "Looking.", "calls": [LS]}, DONE)
    reply = await model.complete(request())
    await model.complete(request(*answered(reply, "Denied.", is_error=True)))
    _, *items, _ = mock.requests[1]["input"]
    assert [item["id"] for item in items] == ["rs_1_0", "msg_1_0", "fc_1_0"]
    assert (items[1]["phase"], mock.results()) == ("commentary", ["[error] Denied."])


async def test_errors_inside_the_stream(connect):
    events = [
        {"type": "error", "code": "rate_limit_exceeded", "message": "Slow down."},
        {"type": "error", "error": {"code": "context_length_exceeded"}},
        {"type": "response.failed", "response": {"error": {"code": "bio_policy"}}},
        {"type": "response.failed", "response": {"error": None}},
    ]
    _, model = connect(MockResponses, *[{"events": [event]} for event in events])
    kinds = [(await failure_of(model)).kind for _ in events]
    assert kinds == ["rate_limit", "context_overflow", "bad_request", "unknown"]


async def test_a_content_filter_is_a_refusal(connect):
    response = {"output": None, "incomplete_details": {"reason": "content_filter"}}
    event = {"type": "response.incomplete", "response": response}
    _, model = connect(MockResponses, {"events": [event]})
    reply = await model.complete(request())
    assert (reply.stop, reply.detail) == ("refusal", "content_filter")


async def test_reasoning_sealed_for_another_account_is_dropped(connect):
    stale = {"status": 400, "error": {"code": "invalid_encrypted_content"}}
    mock, model = connect(MockResponses, {"calls": [LS]}, stale, DONE)
    await model.complete(request(*answered(await model.complete(request()))))
    assert ["sealed" in json.dumps(sent) for sent in mock.requests] == [False, True, False]
