from concurrent.futures import ThreadPoolExecutor

from geode_sandbox.config.token import load_token


def test_servers_that_start_together_agree_on_the_first_token(tmp_path, monkeypatch):
    monkeypatch.setenv("GEODE_SANDBOX_HOME", str(tmp_path))
    with ThreadPoolExecutor(16) as threads:
        tokens = set(threads.map(lambda _: load_token(), range(16)))
    assert tokens == {(tmp_path / "token").read_text().strip()}
