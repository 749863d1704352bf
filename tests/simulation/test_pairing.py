import numpy as np
import polars as pl
import pytest

from wearout.metrics.intervals import Estimate
from wearout.simulation.pairing import UserTotals, outcomes


def rows(*showings):
    names = ("user_id", "impression_id", "item_id", "clicked", "true_probability")
    return pl.DataFrame(showings, names, orient="row")


def test_metrics_and_changes_on_a_tiny_trial():
    control = rows((1, 1, 7, 1, 0.5), (1, 2, 7, 0, 0.25), (2, 3, 7, 0, 0.25), (2, 3, 8, 0, 0.0))
    other = rows((2, 3, 9, 1, 0.5), (1, 1, 7, 1, 0.5), (1, 2, 8, 1, 0.5))
    found = outcomes({"z": control, "a": other})
    assert found["z"].metrics == {
        "clicks": 0.5, "expected_clicks": 0.5, "lists": 1.5, "click_rate": 0.25, "repeat_rate": 0.25,
    }  # fmt: skip
    assert found["z"].changes == {}
    assert found["a"].changes["clicks"] == Estimate(2.0)
    assert found["a"].changes["repeat_rate"] == Estimate(-1.0)
    assert outcomes({"a": other, "z": control})["z"].changes["repeat_rate"] is None


@pytest.mark.parametrize(("metric", "truth"), [("clicks", 0.32), ("click_rate", 0.2)])
def test_paired_intervals_cover_the_truth_and_cancel_the_spread_of_users(metric, truth):
    random, covered, widths = np.random.default_rng(0), 0, []
    for _ in range(600):
        activity, arms = 100 * random.lognormal(0, 1, 300), []
        for stay, rate in ((1, 0.1), (1.1, 0.12)):
            shown = random.poisson(activity * stay)
            clicks = random.binomial(shown, rate)
            arms.append(
                UserTotals(
                    {"clicks": np.array([clicks, np.ones(300)]), "click_rate": np.array([clicks, shown])}
                )
            )
        change = arms[1].change_from(arms[0], metric)
        covered += change.low < truth < change.high
        widths.append(change.high - change.low)
    assert 0.92 < covered / 600 < 0.975
    assert np.mean(widths) < 0.12  # Unpaired, that of clicks would be about 0.55.
    assert arms[1].change_from(arms[0], metric, comparisons=5).low < change.low
