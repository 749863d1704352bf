import numpy as np
import pytest
from scipy import stats

from wearout.metrics.intervals import Estimate, moments_of, p_value_of, paired_change, ratio_of


def test_with_one_row_a_user_the_interval_and_test_are_students():
    values = np.random.default_rng(0).normal(-0.2, 1, 25)
    found, expected = ratio_of(moments_of(values)), stats.ttest_1samp(values, 0)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert p_value_of(moments_of(values)) == pytest.approx(expected.pvalue)


def test_the_moments_of_separate_users_add_up():
    totals, counts = np.random.default_rng(0).integers(1, 9, (2, 40))
    halves = moments_of(totals[:15], counts[:15]) + moments_of(totals[15:], counts[15:])
    assert ratio_of(halves) == ratio_of(moments_of(totals, counts))


def test_a_paired_change_covers_the_truth_though_users_differ_widely():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        rows = random.integers(20, 200, 150)
        rates = random.beta(2, 10, 150)
        ours, theirs = (np.array([random.poisson(rows * rates * lift), rows]) for lift in (1.1, 1))
        change = paired_change(ours, theirs)
        covered.append(change.low <= 0.1 <= change.high)
    assert 0.92 <= np.mean(covered) <= 0.98
    assert change.high - change.low < 0.2


def test_estimates_without_a_value_are_equal():
    assert {Estimate(float("nan"))} == {Estimate(float("nan"))}
    assert Estimate(float("nan")) != Estimate(0.0) != Estimate(0.0, -1.0, 1.0)
