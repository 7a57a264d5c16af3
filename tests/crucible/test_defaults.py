import pytest

from geode_sandbox.crucible.defaults import default_rule
from tests.crucible.false_keeps import keep_rate


def quick(tasks, **changes):
    return default_rule(tasks).model_copy(update={"bootstrap_samples": 1000, **changes})


@pytest.mark.parametrize("tasks", [6, 10, 20])
def test_equal_agents_are_kept_at_most_one_time_in_twenty(tasks):
    assert keep_rate(quick(tasks), tasks, trials=3, runs=400) <= 0.05


def test_the_simulation_sees_a_loose_rule_and_a_real_gain():
    assert keep_rate(quick(6, confidence_level=0.885), 6, trials=3, runs=300) > 0.08
    assert keep_rate(quick(20), 20, trials=3, runs=50, gain=0.4) > 0.9
