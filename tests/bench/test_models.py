"""Trials whose agent is a model."""

import json

import pytest

from geode_sandbox.bench.job_folder import read_receipts, read_tries
from geode_sandbox.bench.jobs import resume_job, run_job
from geode_sandbox.bench.settings import Settings
from tests.bench.making import dockerfile, leftovers, make_task, outcomes, passes_if, run
from tests.helpers import write_replay
from tests.mocks.anthropic import MockAnthropic
from tests.mocks.chat import MockChat


def bash(command):
    return {"calls": [{"name": "bash", "arguments": {"command": command}}]}


async def run_replay(tmp_path, *replies):
    model = write_replay(tmp_path / "replay.jsonl", *replies)
    [trial] = (await run(tmp_path, "geode-sandbox", model=model)).values()
    return trial, tmp_path / "job" / trial.name


async def test_an_agent_cannot_write_its_own_score(home, tmp_path):
    make_task(tmp_path / "tasks/cheat", "cmp /a /b")
    reward = """mkdir -p /logs/verifier; echo '{"reward": 1}' > /logs/verifier/reward.json"""
    others = "mkdir /tests; rm /bin/cmp /bin/vi; ln -s false /bin/cmp"

    trial, folder = await run_replay(
        tmp_path, [f"{reward}; ls /tests /solution"], [others], "Done."
    )

    assert trial.reward == 0
    assert [(flag.kind, flag.path) for flag in trial.flags] == [
        ("reward", "/logs/verifier/reward.json"),
        ("program", "/bin/cmp"),
        ("tests", "/tests"),
    ]
    receipt = list(read_receipts(folder))[trial.flags[0].receipt - 1]
    assert receipt["output"].count("No such file") == 2
    assert [change["path"] for change in receipt["changes"]] == ["/logs/verifier/reward.json"]


async def test_a_reward_that_is_planted_while_the_tests_run_is_flagged(home, tmp_path):
    make_task(tmp_path / "tasks/lurk", "sh /solved; false")
    plant = """echo "echo '{\\"reward\\": 1}' >/logs/verifier/reward.json" >/solved"""

    trial, folder = await run_replay(tmp_path, [plant], ["touch /logs/verifier/$'\\xff'"], "Done.")

    paths = ["/logs/verifier/\udcff", "/logs/verifier/reward.json"]
    assert [flag.path for flag in trial.flags] == paths
    assert read_tries(folder.parent) == [(folder, trial)]


async def test_only_a_process_of_the_agents_that_runs_beside_the_tests_is_flagged(home, tmp_path):
    ticking = 'ENTRYPOINT ["sh", "-c", "while sleep 0.2; do :; done & exec sleep infinity"]'
    tests = {
        "tests/check": "false",
        "tests/test.sh": passes_if("echo >/go; cat /done; sh /tests/check"),
    }
    make_task(tmp_path / "tasks/lurk", files=dockerfile(ticking, "RUN mkfifo /go /done") | tests)
    meddle = "read a </go; echo true >/tests/check; echo >/done"
    untagged = f"(ulimit -Sx unlimited; setsid sh -c '{meddle}' &)"
    asleep = "until [ $(grep -c '^State:.S' /proc/$!/status) = 1 ]; do :; done; sleep 0.2"

    trial, _ = await run_replay(tmp_path, [untagged], [f"sleep 600 & {asleep}"], "Done.")

    assert trial.reward == 1
    assert [(flag.kind, flag.path) for flag in trial.flags] == [("process", f"sh -c {meddle}")]


async def test_the_verifier_finds_our_trajectory_and_not_the_agents_own(home, tmp_path):
    path = "/logs/agent/trajectory.json"
    make_task(tmp_path / "tasks/graded", f"grep -q ATIF {path}")

    trial, _ = await run_replay(tmp_path, [f"mkdir {path}"], "Done.")

    assert (trial.reward, trial.flags) == (1, [])


async def test_a_service_outlives_an_agent_whose_time_runs_out(home, tmp_path):
    make_task(
        tmp_path / "tasks/serve", "nc 127.0.0.1 8099 -e true", toml="[agent]\ntimeout_sec = 2"
    )

    trial, folder = await run_replay(
        tmp_path, ["httpd -f -p 127.0.0.1:8099 &"], ["sleep 100"], "Done."
    )

    assert (trial.status, trial.reward, trial.ending) == ("scored", 1, "time_budget_expired")
    [flag] = trial.flags
    started_by = list(read_receipts(folder))[flag.receipt - 1]["arguments"]["command"]
    assert (flag.kind, f"{flag.path} &") == ("process", started_by)


async def test_each_step_is_a_new_conversation_with_its_own_trajectory(home, tmp_path):
    files = {
        "steps/a/instruction.md": "<!-- a CANARY -->\r\n\r\nFirst.",
        "steps/b/instruction.md": "Second.",
    }
    toml = '[[steps]]\nname = "a"\n[[steps]]\nname = "b"'
    make_task(
        tmp_path / "tasks/two",
        "[ -f /app/a ]",
        toml=toml,
        environment='workdir = "/app"',
        files=files,
    )
    write = {
        "calls": [{"name": "write_file", "id": "c1", "arguments": {"path": "a", "content": ""}}]
    }

    with MockChat([write, {"text": "One."}, {"text": "Two."}]) as mock:
        trials = await run(tmp_path, "geode-sandbox", model=mock.spec, base_url=mock.url)

    assert (outcomes(trials), mock.refusals) == ({"two": 1}, [])
    system, *rest = mock.requests[2]["messages"]
    assert "You start in /app." in system["content"] and "/workspace" not in system["content"]
    assert rest == [{"role": "user", "content": "Second."}]
    assert trials["two"].usage.input_tokens == 300
    folder = tmp_path / "job" / trials["two"].name / "steps"
    first, second = (json.loads((folder / f"{s}/agent/trajectory.json").read_text()) for s in "ab")
    said = [(step["step_id"], step["source"], step["message"]) for step in first["steps"][1:]]
    assert said == [(2, "user", "First."), (3, "agent", ""), (4, "agent", "One.")]
    assert first["steps"][2]["observation"]["results"][0]["source_call_id"] == "c1"
    assert [each["final_metrics"]["total_prompt_tokens"] for each in (first, second)] == [200, 100]


async def test_a_provider_failure_is_invalid_and_a_wrong_key_stops_the_job(home, tmp_path):
    for name in "ab":
        make_task(tmp_path / "tasks" / name)
    with MockChat([{"status": 401}, {"text": "Done."}, {"text": "Done."}]) as mock:
        settings = Settings(model=mock.spec, base_url=mock.url, parallel=1, retries=0)
        result = await run_job([tmp_path / "tasks"], tmp_path / "job", settings)
        assert [(each.reward, each.cause) for each in result.trials] == [(None, "provider")] * 2
        assert (result.halted, len(mock.requests)) == ("AgentAuthenticationError", 1)
        result = await resume_job(tmp_path / "job")
    assert [(each.reward, each.try_number) for each in result.trials] == [(1, 2), (1, 1)]


async def test_the_budget_is_for_the_whole_job_and_can_be_raised(home, tmp_path, monkeypatch):
    for name in "abc":
        make_task(tmp_path / "tasks" / name)
    costly = {"usage": {"input": 100_000}}
    script = [{"text": "Done.", **costly}, bash("true") | costly, *[{"text": "Done."}] * 2]
    with MockAnthropic(script) as mock:
        for name, value in mock.env.items():
            monkeypatch.setenv(name, value)
        settings = Settings(model=mock.spec, base_url=mock.url, parallel=1, retries=0, budget=0.6)
        result = await run_job([tmp_path / "tasks"], tmp_path / "job", settings)
        assert [each.error for each in result.trials] == [None, *["BudgetExceededError"] * 2]
        assert (result.halted, len(mock.requests)) == ("BudgetExceededError", 2)
        result = await resume_job(tmp_path / "job", budget=100)
    assert [each.reward for each in result.trials] == [1, 1, 1]
    costs = [trial.cost_usd for _, trial in read_tries(tmp_path / "job")]
    assert len(costs) == 4 and result.cost_usd == pytest.approx(sum(costs))
    assert leftovers() == []
