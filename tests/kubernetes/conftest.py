import pytest

from tests.kubernetes.clusters import new_space


@pytest.fixture
def space(home, tmp_path, monkeypatch):
    """A namespace of the test's own on the real cluster, in which sessions then run."""
    with new_space(tmp_path) as made:
        (home / "config.toml").write_text(made.config)
        monkeypatch.setenv("KUBECONFIG", made.kubeconfig())
        yield made
