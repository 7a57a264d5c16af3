"""Real tau2 in its container, on tasks of its own `mock` domain. `scripts/try-tau2` runs this."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from geode_sandbox.experiments.assays.tau2 import Tau2Assay
from geode_sandbox.experiments.config import ListedTask
from tests.crucible.test_decision import PUBLISHED, decide_in
from tests.experiments.world import GOOD, outcome, read
from tests.helpers import gsb

KEY = "sk-tau2-5d1e90c4a7b3f268"
CUSTOMER = "gpt-5.4-mini"
TRAIN = ("create_task_1", "impossible_task_1")
SEALED = ("update_task_1", "update_task_with_initialization_actions")
ACTIONS = {
    "delete": ("transfer_to_human_agents", {"summary": "It cannot be done."}),
    "important meeting": ("create_task", {"user_id": "user_1", "title": "Important Meeting"}),
    "task_2": ("update_task_status", {"task_id": "task_2", "status": "completed"}),
    "completed": ("update_task_status", {"task_id": "task_1", "status": "completed"}),
}


def reply_to(body):
    """The user reads out its scenario and stops. The agent acts only if its policy says so."""
    messages = body["messages"]
    system, last = messages[0]["content"], messages[-1]
    if body["model"] == CUSTOMER:
        text = "###STOP###" if len(messages) > 2 else system.partition("<scenario>")[2]
        return {"role": "assistant", "content": text}
    if last["role"] == "tool" or "SHOUT" not in system:
        return {"role": "assistant", "content": "Done."}
    name, arguments = next(ACTIONS[word] for word in ACTIONS if word in last["content"].lower())
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "tool_calls": [{"id": "1", "type": "function", "function": function}],
    }


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers["Authorization"], body))
        is_down = "OUTAGE" in body["messages"][0]["content"]
        choice = {"index": 0, "finish_reason": "stop", "message": reply_to(body)}
        usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        data = json.dumps({"model": body["model"], "choices": [choice], "usage": usage}).encode()
        self.send_response(400 if is_down else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as running:
        running.seen = []
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


def test_a_campaign_and_its_seal_on_real_tau2(world, server, home, monkeypatch):
    route = {"provider": "openai", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
    assay = {"policy_path": "policy.md", "domain": "mock", "max_concurrency": 2}
    assay |= {"agent": {"model": "gpt-5.4", **route}, "user": {"llm": CUSTOMER, **route}}

    def change(values):
        values["train_plan"]["assay_config"] = {"schema": "crucible.tau2-assay.v1", **assay}
        values["train_plan"]["tasks"] = [{"task_id": name} for name in TRAIN]
        values["train_plan"]["promotion"]["minimum_families"] = 1
        values["limits"]["max_wall_seconds"] = 3600

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    steps = [{"run": "echo Please. >> policy.md"}, {"run": "echo OUTAGE >> policy.md"}, GOOD]
    _, attempts = world.search("one", steps, change)
    print(gsb("crucible", "report", world.folder / "one").stdout)
    assert [outcome(folder)[0] for folder in attempts] == ["REJECT", "INVALID", "KEEP"]
    codes = read(attempts[1], "request")["feedback"]["failure_codes"]
    assert codes == ["state_correctness", "workflow_completion"]
    assert read(attempts[1], "candidate.attested")["failure_class"] == "tau2_infrastructure_error"
    verdict = json.loads(decide_in(attempts[2], "--json").stdout)
    assert verdict == read(attempts[2], "verdict")
    assert (verdict["usage"]["calls"], verdict["usage"]["tokens"]) == (14, 14 * 120)
    assert verdict["usage"]["cost_usd"] > 0

    done = gsb(
        "crucible", "seal", "--attempt", attempts[2], "--pack", world.pack(*SEALED), timeout=600
    )
    assert json.loads(done.stdout)["decision"] == "ELIGIBLE", done.stderr

    assert {header for header, _ in server.seen} == {f"Bearer {KEY}"}
    assert not any("SHOUT" in str(body) for _, body in server.seen if body["model"] == CUSTOMER)
    inside = read(attempts[2], "candidate.raw")["info"]["agent_info"]["llm_args"]["api_key"]
    assert inside.startswith("geode-placeholder-")
    files = [path for top in (world.folder, home) for path in top.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]

    if PUBLISHED.is_dir():
        published = read(PUBLISHED / "keep", "contract")["tasks"]
        listed = [ListedTask(task_id=task["task_id"]) for task in published]
        telecom = Tau2Assay(assay | {"domain": "telecom"}, world.harness, 1)
        tasks = asyncio.run(telecom.identify(listed, lambda event: None))
        assert [task.model_dump() for task in tasks] == published
