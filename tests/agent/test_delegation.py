import asyncio
import json

import pytest

from geode_sandbox import Hook, Session
from geode_sandbox.core.events import CallStarted
from geode_sandbox.store.checkpoints import Checkpoints
from geode_sandbox.store.state import open_state
from tests.agent.scripts import DONE, bash, call
from tests.helpers import gsb, write_replay


def delegating(**arguments):
    return {"calls": [call("delegate", **arguments)]}


def tools_of(request):
    return {tool["function"]["name"] for tool in request["tools"]}


async def test_a_child_has_a_fresh_conversation_and_a_subset_of_the_tools(start, tmp_path):
    (policy := tmp_path / "p.toml").write_text('extends = "untrusted"\n[tools]\ndeny = ["grep"]')
    nested = {"calls": [call("delegate", task="Deeper"), call("bash", command="touch kid")]}
    script = [delegating(task="Help"), nested, {"text": "helped"}]
    script += [delegating(task="Read", role="reviewer"), bash("touch no"), {"text": "read"}, DONE]
    events = []
    hooks = [Hook(event, events.append) for event in ("SubagentStart", "SubagentStop")]
    session, mock = await start(*script, policy=policy, hooks=hooks)
    result = await session.run("Secret plan")
    parent, child, reviewer = (tools_of(mock.requests[number]) for number in (0, 1, 4))
    assert (parent - child, child - parent) == ({"delegate", "plan", "use_skill"}, set())
    assert reviewer == {"read_file", "glob"}
    assert "Secret plan" not in json.dumps(mock.requests[1])
    assert "not available" in mock.results(2)[0] and "not available" in mock.results(5)[0]
    (receipt,) = session.receipts
    assert all(part in mock.results()[0] for part in ("completed", "helped", receipt.operation))
    assert (receipt.child, result.rounds, result.usage.input_tokens) == (1, 3, 800)
    assert [(each["event"][8:], each["child"]) for each in events] == [
        *(("Start", 1), ("Stop", 1), ("Start", 2), ("Stop", 2))
    ]


async def test_four_children_run_at_once_and_a_session_has_fifteen(start):
    running = most = 0

    async def count(payload):
        nonlocal running, most
        running += 1 if payload["event"] == "SubagentStart" else -1
        most = max(most, running)

    def answer(request):
        return {"text": f"did {request['messages'][-1]['content'][-2:]}", "delay": 0.5}

    tasks = [f"t{number}" for number in range(6)]
    script = delegating(tasks=tasks), *[answer] * 6, delegating(tasks=["x"] * 10), DONE
    hooks = [Hook("SubagentStart", count), Hook("SubagentStop", count)]
    session, mock = await start(*script, hooks=hooks)
    await session.run("Go")
    reports, refusal = mock.results()
    assert [line[4:] for line in reports.splitlines() if line.startswith("did")] == tasks
    assert (most, "has 9 left" in refusal) == (4, True)


async def test_cancelling_the_parent_kills_the_childs_call_and_tells_of_its_changes(start):
    started = asyncio.Event()

    def watch(event):
        if isinstance(event, CallStarted) and "sleep" in str(event.arguments):
            started.set()

    script = delegating(task="Help"), bash("touch half", delay=0.2), bash("sleep 600"), DONE
    session, mock = await start(*script, on_event=watch)
    turn = asyncio.create_task(session.run("Go"))
    await started.wait()
    stored = Checkpoints(open_state(), session.id)
    assert stored.loop_state()["seconds"] >= stored.of_child(1).loop_state()["seconds"]
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn
    assert (await session.run()).status == "completed"
    assert "still in place" in mock.results()[0]
    assert "half (created)" in str(mock.requests[-1]["messages"][-1])


async def test_a_childs_approvals_go_to_the_parents_approver(start, tmp_path):
    (policy := tmp_path / "p.toml").write_text('extends = "untrusted"\n[tools]\nask = ["bash"]')
    asked = []

    async def approver(question):
        asked.append(question.arguments)
        return "no"

    script = delegating(task="Help"), bash("touch m"), {"text": "refused"}, DONE
    session, _ = await start(*script, policy=policy, approver=approver)
    assert ((await session.run("Go")).changed, asked) == ([], [{"command": "touch m"}])


async def test_a_replay_holds_the_children_and_rm_removes_their_checkpoints(home, tmp_path):
    replies = delegating(tasks=["a", "b"]), ["touch a"], "a done", "b done", "done"
    async with Session.open(model=write_replay(tmp_path / "r", *replies)) as session:
        assert (await session.run("Go")).answer == "done"
    assert gsb("log", "--replay").stdout == (tmp_path / "r").read_text()
    gsb("rm", session.id)
    assert open_state().checkpoints.query("SELECT * FROM messages") == []
