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


async def test_a_failed_response_keeps_its_usage(connect):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    response = {"error": {"code": "server_error"}, "usage": usage}
    _, model = connect(
        MockResponses, {"events": [{"type": "response.failed", "response": response}]}
    )
    error = await failure_of(model)
    assert (error.kind, error.cost_usd) == ("server", pytest.approx(1000 * 2e-6 + 100 * 10e-6))


async def test_commentary_is_shown_and_sent_back_but_is_no_part_of_the_final_answer(connect):
    events, pieces = [], []
    for phase, text in ("commentary", "Let me see."), ("final_answer", "{}"):
        content = [{"type": "output_text", "text": text}]
        item = {"type": "message", "role": "assistant", "phase": phase, "content": content}
        events.append({"type": "response.output_item.added", "item": {"type": "message"}})
        events.append({"type": "response.output_text.delta", "delta": text})
        events.append({"type": "response.output_item.done", "item": item})
    events.append({"type": "response.completed", "response": {}})
    _, model = connect(MockResponses, {"events": events})
    message = (await model.complete(request(), pieces.append)).message
    assert ("".join(pieces), message.text) == ("Let me see.\n\n{}", "{}")
    assert [item["phase"] for item in message.native.items] == ["commentary", "final_answer"]
