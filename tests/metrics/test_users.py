import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from wearout.metrics.groups import click_thresholds, group_of
from wearout.metrics.users import UserSums, row_sums


def rows_with_user_effects(random, users):
    user = np.repeat(np.arange(users), 12)
    skill = random.normal(0.5, 1, users)[user]
    clicked = random.random(len(user)) < 0.3
    return clicked * skill + random.normal(size=len(user)), clicked, user


def test_gauc_weighs_each_users_auc_by_their_rows():
    scores, clicked = np.array([1.0, 2, 3, 2, 1, 9]), np.array([0, 1, 1, 0, 1, 1], bool)
    found = row_sums(scores, clicked, np.array([0, 0, 0, 1, 1, 2]))
    assert found["gauc"].value == pytest.approx((3 * 1 + 2 * 0) / 5)
    assert found["auc"].value == pytest.approx(roc_auc_score(clicked, scores))


def test_intervals_cover_the_truth_though_a_users_rows_are_alike():
    random = np.random.default_rng(0)
    truth = row_sums(*rows_with_user_effects(random, 50_000))["auc"].value
    found = [row_sums(*rows_with_user_effects(random, 150))["auc"].estimate() for _ in range(300)]
    assert 0.91 <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.98


def test_many_users_give_the_normal_interval():
    values = np.random.default_rng(0).normal(size=40_000)
    found = UserSums(values, np.ones(40_000)).estimate()
    assert found.high - found.low == pytest.approx(2 * 1.96 / 200, rel=0.02)


def test_with_one_slate_a_user_the_test_is_the_plain_paired_t_test():
    ours, theirs = np.random.default_rng(0).random((2, 30))
    difference = UserSums(ours, np.ones(30)) - UserSums(theirs, np.ones(30))
    assert difference.p_value() == pytest.approx(stats.ttest_rel(ours, theirs).pvalue)


def test_a_handful_of_users_gives_no_interval():
    found = UserSums(np.ones(3), np.ones(3)).estimate()
    assert (found.value, found.low, found.high) == (1, None, None)


def test_each_user_group_makes_a_third_of_the_clicks():
    clicks = np.array([0] * 50 + [1] * 12 + [4] * 3 + [12])
    groups = group_of(clicks, click_thresholds(np.bincount(clicks)))
    assert np.bincount(groups, clicks).tolist() == [12, 12, 12]
    assert np.bincount(groups).tolist() == [62, 3, 1]
