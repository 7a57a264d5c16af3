"""Harbor tasks that declare MCP servers."""

import json

import pytest

from geode_sandbox.bench.failures import Invalid
from geode_sandbox.bench.task_servers import task_servers
from tests.bench.making import make_task, outcomes, run
from tests.helpers import write_replay
from tests.mcp_client.serving import ROUGH

BASE = "geode-sandbox/base"
SERVERS = f"""
[[environment.mcp_servers]]
name = "own files"
transport = "stdio"
command = "python"
args = ["-c", {json.dumps(ROUGH)}]

[[environment.mcp_servers]]
name = "side"
transport = "streamable-http"
url = "http://helper:8000/mcp"
"""


async def test_an_agent_gets_a_tasks_servers_and_none_of_the_operators(home, tmp_path):
    (home / "mcp.json").write_text('{"side": {"command": "false"}, "mine": {"command": "false"}}')
    helper = {"image": BASE, "command": ["python", "/server.py", "8000"]}
    helper["volumes"] = ["./server.py:/server.py:ro"]
    compose = json.dumps({"services": {"helper": helper}})
    files = {"environment/docker-compose.yaml": compose, "environment/server.py": ROUGH}
    make_task(
        tmp_path / "tasks/both",
        "grep -qx own written",
        environment=SERVERS,
        image=BASE,
        files=files,
    )
    broken = '[[environment.mcp_servers]]\nname = "gone"\ntransport = "stdio"\ncommand = "absent"'
    make_task(tmp_path / "tasks/broken", environment=broken)
    calls = [
        {"name": "mcp__own_files__write", "arguments": {"text": "own"}},
        {"name": "mcp__side__echo", "arguments": {"text": "from the sidecar"}},
    ]
    model = write_replay(tmp_path / "replay", {"calls": calls}, "Done")
    trials = await run(tmp_path, "geode-sandbox", model=model)
    assert outcomes(trials) == {"both": 1, "broken": ("sandbox", "RuntimeRequestError")}
    assert "'gone' exited with code 127" in trials["broken"].detail
    lines = (tmp_path / "job" / trials["both"].name / "receipts.jsonl").read_text().splitlines()
    receipts = {each["tool"]: each for each in map(json.loads, lines)}
    assert receipts["mcp__side__echo"]["output"] == "from the sidecar"
    assert receipts["mcp_start"]["arguments"] == {"servers": ["own_files", "side"]}


def test_a_task_cannot_choose_where_its_server_is_called_from():
    asked = {"name": "a", "url": "http://localhost:1/", "in_container": False, "pass_env": ["KEY"]}
    (server,) = task_servers([{**asked, "effect": "read"}], ()).values()
    assert (server["in_container"], server["effect"], server["type"]) == (True, "execute", "sse")
    assert "pass_env" not in server


@pytest.mark.parametrize(
    ("declared", "error"),
    [
        ([{"name": "a", "url": "https://mcp.example.org/"}], "UnsupportedTaskError"),
        ([{"name": "a", "url": "http://helper@mcp.example.org/"}], "UnsupportedTaskError"),
        ([{"name": "a", "transport": "stdio"}], "MalformedTaskError"),
        ([{"name": "a", "transport": "pigeon", "url": "http://helper/"}], "MalformedTaskError"),
        ([{"name": "a", "url": "http://helper/"}] * 2, "MalformedTaskError"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(declared, error):
    with pytest.raises(Invalid, match="mcp_servers") as caught:
        task_servers(declared, ["helper"])
    assert caught.value.error == error
