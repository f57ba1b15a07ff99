import random

import pytest

from nbcpu.experiments.search.statistics import can_reach, estimate, noise, ratio
from nbcpu.model.tuning import Estimate


def test_one_run_has_no_interval_and_none_has_no_estimate():
    assert estimate([]) is None
    assert estimate([2.0]) == Estimate(2.0)
    assert estimate([3.0, 1.0, 2.0]) == Estimate(2.0, 1.0, 3.0)


def test_the_interval_of_a_median_is_the_tabulated_one():
    assert estimate(range(1, 10)) == Estimate(5, 2, 8)
    assert estimate(range(1, 21)) == Estimate(10.5, 6, 15)


def test_the_interval_of_a_ratio_covers_the_truth_as_often_as_it_says():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        before, after = ([scale * rng.lognormvariate(0, 0.2) for _ in range(8)] for scale in (3, 2))
        _, low, high = ratio(before, after)
        covered += low <= 1.5 <= high
    assert 930 <= covered <= 975


def test_one_wild_run_moves_neither_ratio_nor_noise():
    value, low, _ = ratio([2.0] * 8, [1.0] * 7 + [10.0])
    assert (value, low) == (2.0, 2.0)
    assert noise([[1.0, 1.0, 1.0, 1.0, 10.0]]) == 0


def test_noise_is_the_relative_deviation():
    rng = random.Random(1)
    groups = [[scale * rng.lognormvariate(0, 0.05) for _ in range(5)] for scale in range(1, 200)]
    assert noise(groups) == pytest.approx(0.05, rel=0.1)


def test_four_runs_cannot_be_as_sure_as_five():
    assert (can_reach(4, 0.005), can_reach(5, 0.005)) == (False, True)
