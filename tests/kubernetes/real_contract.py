"""The sandbox contract, on a cluster and with only the shipped Role."""

import pytest

from tests.kubernetes.clusters import new_space
from tests.sandbox.test_contract import *  # noqa: F403


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    with (
        new_space(tmp_path_factory.mktemp("space")) as space,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("KUBECONFIG", space.kubeconfig())
        yield space
