import numpy as np
import pytest
from scipy import stats

from wearout.evaluation.significance import gains, seed_interval, seed_p_value
from wearout.metrics.users import UserSums


def runs(*levels):
    """One run a level, in which each of 50 users scores about that."""
    return [UserSums(level + np.linspace(-0.1, 0.1, 50), np.ones(50)) for level in levels]


def test_the_seed_test_is_welchs():
    ours, theirs = (0.61, 0.63, 0.60, 0.64, 0.62), (0.59, 0.595, 0.60, 0.59, 0.585)
    expected = stats.ttest_ind(ours, theirs, equal_var=False).pvalue
    assert seed_p_value(runs(*ours), runs(*theirs)) == pytest.approx(expected)


def test_seeds_say_nothing_if_there_is_one_or_none_matters():
    assert seed_interval(runs(0.5)) is None and seed_p_value(runs(0.5), runs(0.4)) is None
    assert seed_p_value(runs(0.1, 0.1, 0.1), runs(0.7, 0.7, 0.7)) is None


def test_a_gain_for_every_user_is_not_clear_if_seeds_would_explain_it():
    ours = {"lucky": runs(0.4, 0.8, 0.45), "steady": runs(0.55, 0.551, 0.549)}
    lucky, steady = gains(ours, dict.fromkeys(ours, runs(0.5, 0.5, 0.5))).values()
    assert lucky.difference.low > 0 and not lucky.is_clear
    assert steady.is_clear and steady.relative == pytest.approx(0.1)
