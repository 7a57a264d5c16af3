import json

import pytest
from typer.testing import CliRunner

from geode_sandbox.cli.app import app
from geode_sandbox.core.errors import UsageError
from tests.helpers import gsb

POLICY = """
[network]
allow = ["*.a.invalid"]
ask = ["b.invalid"]
[tools]
allow = ["g*", "read_file"]
ask = ["write_file"]
deny = ["grep"]
"""


@pytest.fixture
def file(no_provider_variables, tmp_path, monkeypatch):
    monkeypatch.setenv("GEODE_SANDBOX_HOME", str(tmp_path))
    (tmp_path / "policy.toml").write_text(POLICY)
    return tmp_path / "policy.toml"


def explain(file, *arguments):
    command = ["policy", "explain", *arguments, "--policy", str(file), "--json"]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


def test_check_exits_2_for_a_policy_that_is_not_valid(file):
    assert "Tools allowed: read_file, glob, git" in gsb("policy", "check", file).stdout
    file.write_text("[tools]\nalow = []")
    done = gsb("policy", "check", file, "--json")
    assert done.returncode == 2
    assert "nearest valid one is 'allow'" in json.loads(done.stdout)["error"]


@pytest.mark.parametrize(
    ("arguments", "decision", "rule"),
    [
        (["read_file"], "allow", "tools.allow lists 'read_file'"),
        (["bash"], "deny", "no list in [tools] names it"),
        (["grep", '{"pattern": "x"}'], "deny", "tools.deny lists 'grep'"),
        (["mcp__a__b"], "deny", "no list in [tools] names it"),
        (["write_file"], "ask", "tools.ask lists 'write_file'"),
        (["write_file", '{"path": "a", "content": ""}'], "ask", "tools.ask lists 'write_file'"),
        (["read_file", '{"file": "a"}'], "deny", "read_file takes: path"),
        (["git", '{"args": ["log"]}'], "allow", "tools.allow lists 'g*'"),
        (["git", '{"args": ["push"]}'], "deny", "Without bash"),
        (["network", "x.a.invalid"], "allow", "network.allow lists '*.a.invalid'"),
        (["network", "x.a.invalid:81"], "deny", "--allow x.a.invalid:81"),
        (["network", "b.invalid:80"], "ask", "network.ask lists 'b.invalid'"),
        (["network", "c.invalid", "--allow", "c.invalid"], "allow", "lists 'c.invalid'"),
        (["network", "index.invalid", "--allow", "pip"], "allow", "network.allow lists 'pip'"),
    ],
)
def test_explain_gives_the_decision_and_its_rule(file, monkeypatch, arguments, decision, rule):
    monkeypatch.setenv("PIP_INDEX_URL", "https://index.invalid/simple")
    found = explain(file, *arguments)
    assert found["decision"] == decision
    assert rule in found["rule"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bsah"], "nearest is 'bash'"),
        (["bash", "ls"], "not JSON"),
        (["bash", "[]"], "not a JSON object"),
        (["network"], "Name the host"),
        (["network", "https://a.invalid/"], "no scheme"),
    ],
)
def test_explain_names_what_is_wrong_with_its_arguments(file, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        explain(file, *arguments)
