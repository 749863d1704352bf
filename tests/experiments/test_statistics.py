import numpy as np
import polars as pl
import pytest
import tea_tasting

from wearout.experiments.experiment import changes_of
from wearout.experiments.statistics import MetricSums, compare, sample_ratio_p_value


def users(random, count=2000, share=0.3, lift=0.1):
    """Each user's arm, and their clicks and impressions in the test and before it."""
    treated, activity = random.random(count) < share, random.lognormal(2, 1, count)
    shown, shown_before = 1 + random.poisson(activity), 1 + random.poisson(activity)
    rate = random.beta(2, 8, count)
    clicks, clicks_before = (
        random.binomial(shown, rate * (1 + lift * treated)),
        random.binomial(shown_before, rate),
    )
    return pl.DataFrame(
        {
            "variant": treated * 1,
            "y": clicks,
            "n": shown,
            "x": clicks_before,
            "m": shown_before,
            "one": 1,
            "zero": 0,
        }
    )


def change(frame, *columns):
    sums = MetricSums.of(np.array([frame[name] for name in columns], float), frame["variant"].to_numpy(), 2)
    return compare(*(sums.pooled(weights) for weights in np.eye(2)[::-1]))


@pytest.mark.parametrize(
    ("columns", "metric", "tolerance"),
    [
        (("y", "one", "zero", "one"), tea_tasting.Mean("y"), 1e-9),
        (("y", "one", "x", "one"), tea_tasting.Mean("y", "x"), 1e-9),
        # For ratios we allow fewer degrees of freedom, since a few heavy users dominate them.
        (("y", "n", "zero", "zero"), tea_tasting.RatioOfMeans("y", "n"), 0.01),
        (("y", "n", "x", "m"), tea_tasting.RatioOfMeans("y", "n", "x", "m"), 0.01),
    ],
)
def test_changes_match_tea_tasting(columns, metric, tolerance):
    frame = users(np.random.default_rng(1))
    theirs, ours = metric.analyze(frame, 0, 1, "variant"), change(frame, *columns)
    width = theirs.effect_size_ci_upper - theirs.effect_size_ci_lower
    assert (ours.difference.value, ours.relative.value) == pytest.approx(
        (theirs.effect_size, theirs.rel_effect_size)
    )
    assert ours.difference.high - ours.difference.low == pytest.approx(width, rel=tolerance)
    assert ours.p_value == pytest.approx(theirs.pvalue, abs=tolerance)
    assert (ours.relative.low, ours.relative.high) == pytest.approx(
        (theirs.rel_effect_size_ci_lower, theirs.rel_effect_size_ci_upper), abs=0.015
    )
    assert (ours.unadjusted is not None) == (ours.variance_removed > 0) == ("x" in columns)


def test_the_detectable_change_matches_tea_tasting():
    frame = users(np.random.default_rng(2), count=20_000, share=0.5, lift=0)
    (theirs,) = tea_tasting.Mean("y", "x").solve_power(frame, "rel_effect_size")
    assert change(frame, "y", "one", "x", "one").detectable == pytest.approx(theirs.rel_effect_size, rel=0.02)


def test_the_sample_ratio_check_matches_tea_tasting():
    frame = pl.DataFrame({"variant": [0] * 9050 + [1] * 950})
    theirs = tea_tasting.SampleRatio(1 / 9, method="norm", correction=False).analyze(frame, 0, 1, "variant")
    assert sample_ratio_p_value(np.array([[9050, 950]]), np.array([[0.9, 0.1]])) == pytest.approx(
        theirs.pvalue
    )


@pytest.mark.parametrize("lift", [0, -0.6])
def test_adjusted_intervals_cover_the_truth_19_times_in_20(lift):
    random = np.random.default_rng(3)
    found = [change(users(random, 1000, lift=lift), "y", "one", "x", "one").relative for _ in range(400)]
    assert 0.92 < np.mean([each.low <= lift <= each.high for each in found]) < 0.98


def test_a_rare_outcome_that_a_small_arm_happens_to_lack_is_no_finding():
    def unsubscribes(in_control):
        flags = [1] * in_control + [0] * (10_000 - in_control)
        frame = pl.DataFrame({"variant": [0] * 9000 + [1] * 1000, "y": flags, "one": 1, "zero": 0})
        return change(frame, "y", "one", "zero", "one")

    assert not unsubscribes(18).significant
    assert unsubscribes(180).significant and unsubscribes(180).relative.low == -1


def test_nor_is_a_small_arm_in_which_everyone_happens_to_return():
    flags = [0] * 18 + [1] * 9982
    frame = pl.DataFrame({"variant": [0] * 9000 + [1] * 1000, "y": flags, "one": 1, "zero": 0})
    assert not change(frame, "y", "one", "zero", "one").significant


@pytest.mark.parametrize(("factor", "least", "most"), [(1, 0, 0.06), (0.3, 0.7, 1)])
def test_a_small_arm_alarms_only_for_real_changes_in_a_rate_that_heavy_users_dominate(factor, least, most):
    random, is_treated, alarms = np.random.default_rng(4), np.arange(250) < 25, []
    for _ in range(200):
        shown = 1 + random.poisson(random.lognormal(3, 1, 250))
        repeats = random.binomial(shown, shown / (shown + 40) * np.where(is_treated, factor, 1))
        sums = MetricSums.of(np.array([repeats, shown, 0 * shown, 0 * shown], float), is_treated, 2)
        alarms.append(compare(*(sums.pooled(weights) for weights in np.eye(2)[::-1])).significant)
    assert least <= np.mean(alarms) <= most


def test_nor_do_the_few_early_users_of_a_ramped_arm():
    random, shares, alarms = np.random.default_rng(5), np.array([[0.9, 0.1], [0.5, 0.5]]), []
    period = np.arange(260) % 2
    for _ in range(300):
        shown = 1 + random.poisson(random.lognormal(3.5 - period, 1))
        repeats = random.binomial(shown, shown / (shown + 40))
        cell = 2 * period + (random.random(260) < shares[period, 1])
        sums = MetricSums.of(np.array([repeats, shown, 0 * shown, 0 * shown], float), cell, 4)
        alarms.append(changes_of({"repeat_rate": sums}, shares, 1, 0)["repeat_rate"].significant)
    assert np.mean(alarms) <= 0.06
