"""config.toml and policy files, as people save them."""

import pytest

from geode_sandbox.config.policy import load_policy
from geode_sandbox.config.settings import load_settings
from geode_sandbox.core.errors import UsageError


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("GEODE_SANDBOX_HOME", str(tmp_path))
    return tmp_path / "config.toml"


def test_a_bom_and_crlf_change_nothing(config, tmp_path):
    config.write_bytes(b'\xef\xbb\xbfmodel = "openai/"\r\nimage = "mine"\r\n')
    assert (load_settings().model, load_settings().image) == ("openai/", "mine")
    policy = tmp_path / "p.toml"
    policy.write_bytes(b'\xef\xbb\xbfextends = "untrusted"\r\n[container]\r\nmemory = "1g"\r\n')
    assert load_policy(policy) == load_policy("untrusted").overridden(
        {"extends": "untrusted", "container": {"memory": 2**30}}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[container]\nmemroy = 1", "key 'container.memroy'. The nearest valid one is 'memory'"),
        (b"[tool]", "key 'tool'. The nearest valid one is 'tools'"),
        (b'tools = ["bash"]', "tools must be a table. Write [tools]."),
        (b'[tools]\ndeny = ["bsh"]', "The nearest is 'bash'"),
        (b"[container]\nmemory = 4g", "line 2"),
        ("[tools]".encode("utf-16"), "Save it again as UTF-8"),
    ],
)
def test_a_wrong_policy_is_named_with_its_cause(tmp_path, content, message):
    (policy := tmp_path / "p.toml").write_bytes(content)
    with pytest.raises(UsageError) as raised:
        load_policy(policy)
    assert str(raised.value).startswith(str(policy)) and message in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('base-url = "x"', "The nearest valid one is 'base_url'"),
        ('base_url = "http://127.0.0.1:1"', "used only with model"),
    ],
)
def test_a_setting_that_would_do_nothing_is_an_error(config, content, message):
    config.write_text(content)
    with pytest.raises(UsageError, match=message):
        load_settings()


def test_paths_in_the_config_start_at_its_own_folder_and_not_at_a_repo(config, tmp_path):
    config.write_text('policy = "mine.toml"\nmodel = "replay/r.jsonl"')
    settings = load_settings()
    assert settings.policy == f"{tmp_path}/mine.toml"
    assert settings.model == f"replay/{tmp_path}/r.jsonl"
    config.write_text('policy = "untrusted"')
    assert load_settings().policy == "untrusted"
