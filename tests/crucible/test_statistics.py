import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geode_sandbox.crucible.statistics import bounded_mean, paired_difference, seed_of

DELTAS = [0.113, -0.271, 0.737, 0.059, 0.419, 0.0, 0.883]


def test_the_published_bootstrap_values():
    assert seed_of(sorted(DELTAS)) == 11670135661273072489
    assert bounded_mean(DELTAS, 0.95, 1000).low == 0.05414285714285714
    assert bounded_mean(DELTAS, 0.885, 10000).low == 0.10285714285714286


@settings(max_examples=15)
@given(st.lists(st.floats(-1, 1), min_size=2, max_size=17, unique=True))
def test_the_picks_are_those_of_randrange(deltas):
    ordered, size = sorted(deltas), len(deltas)
    generator = random.Random(seed_of(ordered))
    means = sorted(
        math.fsum(ordered[generator.randrange(size)] for _ in ordered) / size for _ in range(1000)
    )
    assert bounded_mean(deltas, 0.95, 1000)[1:] == (means[50], means[-51])


def test_equal_differences_are_their_own_interval():
    assert paired_difference([(0, 1), (0.5, 1.5)]) == (1.0, 1.0, 1.0)


def test_the_two_sided_interval_agrees_with_the_normal_one_on_many_pairs():
    generator = random.Random(1)
    found = paired_difference((0, generator.gauss(0.3, 1)) for _ in range(100))
    assert found.low < found.mean < found.high
    assert found.high - found.low == pytest.approx(2 * 1.96 / 10, rel=0.15)
