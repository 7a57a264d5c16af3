import pytest


@pytest.fixture
def folder(no_provider_variables, tmp_path, monkeypatch):
    """A home that nothing has opened yet, for tests that make no container."""
    monkeypatch.setenv("GEODE_SANDBOX_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
