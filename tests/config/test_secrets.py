from concurrent.futures import ThreadPoolExecutor

import pytest

from geode_sandbox.config.secrets import (
    list_secrets,
    remove_secret,
    seal,
    secret_value,
    set_secret,
    unseal,
)
from geode_sandbox.core.errors import StorageError, UsageError


@pytest.fixture(autouse=True)
def folder(no_provider_variables, tmp_path, monkeypatch):
    monkeypatch.setenv("GEODE_SANDBOX_HOME", str(tmp_path))
    return tmp_path


def test_the_environment_comes_before_the_store(monkeypatch):
    with pytest.raises(UsageError, match=r"Set the variable MY_TOKEN.*secret set MY_TOKEN"):
        secret_value("MY_TOKEN")
    set_secret("MY_TOKEN", "from-the-store")
    monkeypatch.setenv("MY_TOKEN", "")
    assert secret_value("MY_TOKEN") == "from-the-store"
    monkeypatch.setenv("MY_TOKEN", "from-the-variable")
    assert secret_value("MY_TOKEN") == "from-the-variable"


@pytest.mark.parametrize("value", ["short", "two\nlong lines", " padded value", "pässword1"])
def test_a_value_that_cannot_be_sent_or_redacted_is_refused_unshown(value, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", value)
    for act in (lambda: secret_value("MY_TOKEN"), lambda: set_secret("MY_TOKEN", value)):
        with pytest.raises(UsageError, match="MY_TOKEN") as caught:
            act()
        assert value not in str(caught.value)


def test_the_files_are_private_and_show_neither_name_nor_value(folder):
    set_secret("MY_TOKEN", "canary-value")
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    content = b"".join(path.read_bytes() for path in files)
    assert (b"canary" in content, b"MY_TOKEN" in content) == (False, False)


def test_writers_at_the_same_time_lose_nothing():
    names = [f"S{number:02}" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: set_secret(name, name * 4), names))
    remove_secret(names.pop())
    assert {name: secret_value(name) for name in list_secrets()} == {n: n * 4 for n in names}


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("secrets.enc", lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged"),
        ("secrets.enc", lambda path: path.write_bytes(b""), "damaged"),
        ("state/secrets.key", lambda path: path.write_bytes(b"x"), "damaged"),
        ("state/secrets.key", lambda path: path.unlink(), "missing"),
    ],
)
def test_damage_is_named_and_nothing_is_overwritten(folder, name, spoil, cause):
    def snapshot():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    set_secret("A", "first-value")
    spoil(folder / name)
    before = snapshot()
    for act in (list_secrets, lambda: set_secret("B", "other-value"), lambda: remove_secret("A")):
        with pytest.raises(StorageError, match=cause):
            act()
    assert snapshot() == before


def test_sealed_data_comes_back_only_unchanged():
    sealed = seal(b"\0data")
    assert (unseal(sealed), sealed == seal(b"\0data")) == (b"\0data", False)
    with pytest.raises(StorageError, match="damaged"):
        unseal(sealed[:-1] + bytes([sealed[-1] ^ 1]))


def test_sealing_does_not_replace_a_lost_key(folder):
    set_secret("A", "first-value")
    (folder / "state/secrets.key").unlink()
    with pytest.raises(StorageError, match="missing"):
        seal(b"data")
