"""The policy search, on planted logs that share nothing with the simulator, and in the closed loop."""

import json

import numpy as np
import polars as pl
import pytest

import wearout
from benchmarks.cap_search import CappedFeed
from tests.diagnosis.feeds import START, planted, tiring
from wearout import Policy
from wearout.diagnosis.pipeline import examine
from wearout.simulation.sequel import sequel_to


def advice_for(frame, **reading):
    return examine(wearout.read_log(frame, **reading), raw_curves=False).policy


def pushes(click, unsubscribe, *, most_a_day=None):
    """Three weeks of pushes of new items. The chances are functions of the pushes in the last three days."""
    users = 1500
    random = np.random.default_rng(0)
    user, day = (axis.ravel() for axis in np.indices((users, 21)))
    counts = np.minimum(random.poisson(2, len(user)), most_a_day or 99)
    user, day = user.repeat(counts), day.repeat(counts)
    time = (START // 86_400 + day) * 86_400 + random.integers(0, 86_400, len(user))
    frame = pl.DataFrame({"user_id": user, "timestamp": time}).unique().sort("user_id", "timestamp")
    nth = frame.select(pl.int_range(pl.len()).over("user_id")).to_series().to_numpy()
    clock = (frame["user_id"] * 10**8 + frame["timestamp"]).to_numpy()
    recent = np.arange(len(clock)) - np.searchsorted(clock, clock - 3 * 86_400)
    return frame.with_columns(
        item_id=(nth + frame["user_id"].to_numpy()) % 150,
        surface=pl.lit("push"),
        clicked=random.random(len(frame)) < click(recent),
        unsubscribe=random.random(len(frame)) < unsubscribe(recent),
    )


def test_the_rule_falls_where_interest_does_and_spares_what_never_tires(tmp_path):
    frame = planted(lambda views, item: 1 - 0.9 * (views >= 2) * (item % 3 > 0), users=2500)
    frame = frame.with_columns(
        kind=pl.when(pl.col("item_id") % 3 > 0).then(pl.lit('a "b"')).otherwise(pl.lit("music"))
    )
    diagnosis = wearout.diagnose(frame, by=["kind"])
    first = diagnosis.policy.rules[0]
    assert (first.by, first.max, first.where) == ("item", 2, {"kind": ['a "b"']})
    assert diagnosis.policy.expected_change.low > 0 and not first.through_taste

    diagnosis.save(tmp_path / "out")
    assert Policy.load(tmp_path / "out" / "policy.toml") == diagnosis.policy.policy
    written = json.loads((tmp_path / "out" / "diagnosis.json").read_text())["policy"]
    assert written["rules"][0]["per"] == first.per and written["expected_change"].keys() == {
        "value",
        "low",
        "high",
    }


def test_without_fatigue_the_file_has_no_rules(tmp_path):
    diagnosis = wearout.diagnose(planted(lambda views, item: 1))
    diagnosis.save(tmp_path / "out")
    assert Policy.load(tmp_path / "out" / "policy.toml") == Policy()
    assert (diagnosis.policy.expected_change.value, diagnosis.policy.production_caps) == (0, ())


def test_a_gain_from_withdrawing_clicked_items_is_put_down_to_taste():
    advice = advice_for(planted(lambda views, item: 1, withdraw=True, taste=3, rate=0.6, users=3000))
    assert advice.rules and all(rule.through_taste for rule in advice.rules)


def test_a_volume_limit_gives_up_clicks_and_saves_unsubscribes_in_proportion():
    frame = pushes(lambda recent: 0.1, lambda recent: 0.02)
    advice = advice_for(frame, outcomes=["unsubscribe"])
    limit = next(each for each in advice.volume_limits if (each.max, each.per) == (1, "1d"))
    # A Poisson stream of two a day, through a limit of one in any day, leaves one in 1.5 days.
    assert limit.messages_held == pytest.approx(2 / 3, abs=0.02)
    assert limit.expected_change.value == pytest.approx(-2 / 3, abs=0.04)
    assert limit.clicks_given_up == pytest.approx(frame["clicked"].sum() / 3 * 2 / 3, rel=0.15)
    assert limit.outcomes_saved["unsubscribe"] == pytest.approx(
        frame["unsubscribe"].sum() / 3 * 2 / 3, rel=0.25
    )
    assert (limit.action, limit.on_outage, limit.count) == ("drop", "drop", {"surface": ["push"]})
    assert advice.rules == () and advice.production_caps == ()


def test_a_limit_is_suggested_where_messages_tire_so_much_that_fewer_earn_more():
    frame = pushes(lambda recent: 0.9 * 0.4**recent, lambda recent: 0.005 * recent)
    advice = advice_for(frame, outcomes=["unsubscribe"])
    (rule,) = advice.rules
    assert (rule.by, rule.on_outage, rule.count) == ("user", "drop", {"surface": ["push"]})
    assert advice.expected_change.low > 0 and advice.policy.reserve
    daily = next(each for each in advice.volume_limits if (each.max, each.per) == (1, "1d"))
    # A third of the messages remain, and each follows about 1.5 recent ones in place of 6.
    assert daily.outcome_changes["unsubscribe"].value == pytest.approx(1.5 / 6 / 3 - 1, abs=0.05)


def test_a_daily_limit_that_production_has_is_noticed():
    (cap,) = advice_for(pushes(lambda recent: 0.1, lambda recent: 0, most_a_day=2)).production_caps
    assert (cap.by, cap.max, cap.per, cap.calendar_day) == ("user", 2, "1d", True)


@pytest.mark.parametrize("users", [1, 2, 5, 30])
def test_a_handful_of_users_gets_no_rules(users):
    assert advice_for(planted(tiring, users=users)).rules == ()


def test_the_forecast_holds_in_the_closed_loop():
    settings = {"item_strength": 0.4, "production_cap": 4}
    feed = wearout.simulate(scenario="app", rows=250_000, seed=12, **settings)
    advice = examine(feed.log, raw_curves=False).policy
    truth = CappedFeed(sequel_to(feed.settings, 7)).gain(advice.policy)
    assert truth > 0.02 and advice.expected_change.low < truth < advice.expected_change.high
    assert advice.outcome_changes["revenue"].value > 0 and advice.session_elasticity > 0
    assert [(cap.by, cap.max, cap.per) for cap in advice.production_caps] == [("item", 4, "1d")]
