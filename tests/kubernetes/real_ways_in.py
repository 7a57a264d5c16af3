"""Each command that takes --backend, on a real cluster and with no Docker engine in reach."""

import asyncio
import json

import pytest

from geode_sandbox import Session
from tests.daemon.puppet import Puppet
from tests.daemon.running import serving
from tests.experiments.world import GOOD, World, outcome
from tests.helpers import gsb, write_replay
from tests.kubernetes.clusters import until
from tests.mocks.chat import MockChat

ON_CLUSTER = "--backend", "kubernetes"


@pytest.fixture
def only_by_option(space, home, tmp_path, monkeypatch):
    (home / "config.toml").write_text(space.settings)
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
        yield space


def test_a_finished_session_is_rebuilt_for_each_command(only_by_option, tmp_path):
    model = write_replay(tmp_path / "replay", ["echo 1 > a; mkdir .venv; touch .venv/b"], "done")
    done = gsb("run", "Write", "-m", model, "--id", "one", *ON_CLUSTER)
    assert done.returncode == 0 and "cp one:." in done.stdout + done.stderr
    again = gsb("exec", "--session", "one", "--", "cat", "a")
    assert again.stdout == "1\n" and "rebuilt from the receipts" in again.stderr
    assert "not ignored" in gsb("cp", "one:.venv", tmp_path).stderr
    assert gsb("cp", "one:a", tmp_path).returncode == 0 and (tmp_path / "a").read_text() == "1\n"
    assert "has no fork" in gsb("fork").stderr
    assert "cannot move" in gsb("resume", "one", "More", "--backend", "docker").stderr
    assert gsb("undo", "--to", "0").returncode == 0 and gsb("diff").stdout == ""
    assert gsb("gc", *ON_CLUSTER).returncode == gsb("rm", "one").returncode == 0


def test_a_chat(only_by_option, tmp_path):
    model = write_replay(tmp_path / "replay", ["echo 1 > a"], "Written.")
    done = gsb("chat", "-m", model, *ON_CLUSTER, input="Write\n")
    assert "Written." in done.stdout and "+1" in gsb("diff").stdout


def test_the_daemon_goes_on_after_a_sessions_pod_is_deleted(only_by_option):
    space = only_by_option
    options = "--allow-tool", "bash", "--pool", "1", *ON_CLUSTER
    with Puppet() as model, serving(*model.options, *options) as served:
        session = served.new()
        served.turn(session, "$ echo 1 > a")
        space.destroy(session.rpartition("/")[2])
        # Either the loss is seen first, or the node ends the pod under this call.
        assert served.turn(session, "$ sleep 20")["status"] in ("completed", "internal_error")
        assert served.turn(session, "$ cat a")["answer"].startswith("1\n")
        served.stop()
    assert space.pods() == []


def test_a_campaign(space, home, tmp_path):
    (home / "config.toml").write_text(space.settings)
    with MockChat() as model:
        world = World(tmp_path, model)
        done = gsb("crucible", "search", world.config("c", [GOOD]), *ON_CLUSTER, timeout=600)
    assert done.returncode == 0, done.stderr
    assert outcome(world.attempts("c")[0])[0] in ("KEEP", "REJECT")
    sessions = len(json.loads(gsb("ls", "--json").stdout))
    scheduled = space.kubectl("get", "events", "--field-selector=reason=Scheduled", "--output=name")
    assert len(scheduled.split()) == sessions == 5


async def test_sessions_past_a_quota_wait_for_our_own_to_end(space):
    space.kubectl("create", "quota", "one", "--hard=pods=1")
    until(lambda: "used" in space.kubectl("get", "quota/one", "--output=jsonpath={.status}"))

    async def echo():
        async with Session.open() as session:
            return (await session.call("bash", command="echo 1")).output

    assert await asyncio.gather(echo(), echo()) == ["1\n"] * 2


async def test_root_is_held_to_the_limit_on_processes_too(space, tmp_path):
    (policy := tmp_path / "few.toml").write_text('extends = "benchmark"\n[container]\npids = 32')
    async with Session.open(policy=policy) as session:
        forks = "for i in $(seq 64); do sleep 600 & done; wait"
        result = await session.call("bash", command=forks, timeout=60)
        assert result.status == "error" and "processes" in " ".join(result.notes)
