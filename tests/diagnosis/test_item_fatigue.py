import numpy as np
import polars as pl
import pytest

import wearout
from tests.diagnosis.feeds import lockstep, planted, retargeted, tireless, tiring
from wearout.diagnosis.pipeline import examine
from wearout.diagnosis.verdict import data_needed, verdict_on
from wearout.metrics.intervals import Estimate, moments_of


def adjusted(source):
    return examine(wearout.read_log(source), raw_curves=False)


def item_fatigue(source):
    return examine(wearout.read_log(source), raw_curves=False, brief=True).item_fatigue


@pytest.fixture(scope="module")
def tired():
    return adjusted(planted(tiring, users=4000))


def test_the_adjusted_curve_finds_the_planted_one(tired):
    found = tired.item_fatigue
    assert found.verdict == "fatigue"
    assert found.views[:6] == (0, 1, 2, 3, 4, 5)
    assert found.adjusted[:5] == pytest.approx(0.8 ** np.arange(5), abs=0.07)
    assert found.by_user_group["heavy"].adjusted[:3] == pytest.approx([1, 0.8, 0.64], abs=0.1)


def test_position_bias_is_told_from_the_rankers_skill(tired):
    assert tired.position_bias.multipliers == pytest.approx(np.arange(1, 7) ** -0.5, abs=0.04)


def test_clicks_lost_are_those_that_the_same_feed_gets_without_fatigue(tired):
    possible = planted(tireless, users=4000)["clicked"].sum()
    assert tired.metrics.clicks_lost.value == pytest.approx(1 - tired.log.clicks / possible, abs=0.025)
    assert tired.clicks_lost == pytest.approx(possible - tired.log.clicks, rel=0.15)


def test_fatigue_that_never_fades_shows_no_recovery_and_no_category_fatigue(tired):
    assert tired.item_fatigue.recovery.deepest and not tired.item_fatigue.recovery.half_recovered
    assert tired.category_fatigue.verdict != "fatigue"


def test_fatigue_that_fades_shows_when():
    found = item_fatigue(wearout.simulate(rows=200_000, item_strength=0.6, item_recovery_hours=2).log)
    assert found.recovery.deepest.minutes < 120 <= found.recovery.half_recovered.minutes <= 360


def test_a_raw_curve_that_falls_by_itself_is_no_fatigue():
    findings = adjusted(wearout.simulate(rows=300_000, fatigue=False, seed=1).log)
    assert findings.item_fatigue.raw[7] < 0.85
    assert findings.item_fatigue.verdict == "none"
    assert findings.caps.suggested is None


@pytest.mark.parametrize("differs", [False, True])
def test_users_are_compared_within_their_histories_only_if_the_feed_treats_them_differently(differs):
    frame = planted(tireless, taste=0.5, users=1000)
    if differs:  # Each user gets no repeats of half of the items.
        is_first = pl.struct("user_id", "item_id").is_first_distinct()
        frame = frame.filter(is_first | ((pl.col("user_id") + pl.col("item_id")) % 2 == 0))
    found = item_fatigue(frame)
    assert (found.within_users is not None) == differs
    assert differs or found.pooled.low > 0.99 * found.across_users.low


def test_intervals_cover_the_truth_on_small_feeds():
    found = [item_fatigue(planted(tireless, seed=seed, users=150).drop("category")) for seed in range(25)]
    assert sum(each.pooled.low <= 1 <= each.pooled.high for each in found) >= 21
    errors = [np.log(each.pooled.high / each.pooled.value) / 2 for each in found]
    # The intervals also allow for selection, which these feeds lack, so they may be somewhat wider.
    assert 0.8 < np.mean(errors) / np.std([np.log(each.pooled.value) for each in found]) < 1.6


def test_withdrawing_clicked_items_is_confounded_with_a_range():
    found = item_fatigue(planted(tireless, users=3000, taste=1, withdraw=True))
    assert (found.verdict, found.reshow_ratio.value) == ("confounded", 0)
    assert found.pooled.value + 0.08 < found.pooled_without_taste <= found.pooled.high == 1


@pytest.mark.parametrize(("if_clicked", "if_ignored"), [(0.02, 0.15), (0.5, 0.05)])
def test_users_with_few_rows_bias_nothing_when_clicks_decide_what_repeats(if_clicked, if_ignored):
    found = item_fatigue(retargeted(if_clicked, if_ignored))
    assert found.reshow_ratio.value == pytest.approx(if_clicked / if_ignored, rel=0.1)
    assert found.reshow_ratio.low <= if_clicked / if_ignored <= found.reshow_ratio.high
    assert found.pooled.value == pytest.approx(1, abs=0.04)
    assert found.verdict == "none"


def test_a_personalised_feed_is_right_with_its_score():
    feed = wearout.simulate(rows=400_000, ranker="personalised", seed=2)
    found = item_fatigue(feed.log)
    assert found.adjusted[:4] == pytest.approx(feed.true_curve()[:4], abs=0.07) and not found.understated


def test_views_that_cannot_be_told_from_the_time_give_no_verdict():
    assert adjusted(lockstep(staggered=False)).item_fatigue.verdict == "too little data"


def test_views_in_step_with_the_users_lists_count_as_item_fatigue_and_say_so():
    found = adjusted(lockstep(staggered=True)).item_fatigue
    assert (found.verdict, found.entangled) == ("fatigue", True)
    assert found.adjusted == pytest.approx(0.8 ** np.arange(6), abs=0.07)


def test_a_group_that_is_the_item_under_another_name_takes_nothing_from_it():
    log = wearout.read_log(planted(tiring).with_columns(author="item_id"), groups=["author"])
    assert adjusted(log).item_fatigue.adjusted[:3] == pytest.approx([1, 0.8, 0.64], abs=0.07)


def test_the_fastest_wearing_are_the_planted_ones_and_noise_makes_no_list(tired):
    fastest = adjusted(
        planted(lambda views, item: np.where(item % 7 == 3, 0.4, 0.9) ** views, users=4000)
    ).fastest_wearing
    assert fastest.categories[0].name == "3" and fastest.categories[0].against_usual < 0.7
    planted_ones = [int(item.name) % 7 == 3 for item in fastest.items]
    assert sum(planted_ones) >= 8 and np.mean(planted_ones) >= 0.8
    assert tired.fastest_wearing.items == tired.fastest_wearing.categories == ()


def test_a_small_log_says_how_much_more_it_needs():
    feed = planted(tireless, users=2000).drop("category")
    small = item_fatigue(feed.filter(pl.col("user_id") < 40))
    assert small.verdict == "too little data" and 10 < small.data_needed < 50
    grown = item_fatigue(feed.filter(pl.col("user_id") < 40 * small.data_needed))
    assert np.log(grown.pooled.high / grown.pooled.value) < -np.log(0.9)


@pytest.mark.parametrize(
    ("rate", "clicks", "circumstances", "verdict"),
    [
        ((0.9, 0.85, 0.949), 5000, {}, "fatigue"),
        ((0.9, 0.85, 0.949), 5000, {"clicks_drive_exposure": True}, "fatigue"),
        ((0.9, 0.85, 1), 5000, {"withdrawn": Estimate(0.9, 0.85, 0.949)}, "confounded"),
        ((0.95, 0.901, 1.01), 5000, {"withdrawn": Estimate(0.95, 0.901, 1.01)}, "none"),
        ((0.92, 0.899, 0.951), 5000, {}, "too little data"),
        ((0.92, 0.8, 1.05), 5000, {"clicks_drive_exposure": True}, "confounded"),
        ((0.92, 0.8, 1.05), 50, {"clicks_drive_exposure": True}, "too little data"),
        ((0.5, None, None), 5, {}, "too little data"),
    ],
)
def test_the_verdict_follows_the_intervals(rate, clicks, circumstances, verdict):
    assert verdict_on(Estimate(*rate), clicks, **circumstances) == verdict


def test_items_with_few_clicks_do_not_flatter_repeats_when_clicked_ones_are_withdrawn():
    feeds = (planted(tireless, seed=seed, users=250, items=400, withdraw=True) for seed in range(4))
    rates = [item_fatigue(feed.drop("category")).pooled.value for feed in feeds]
    assert np.mean(rates) == pytest.approx(1, abs=0.1)


def test_no_number_of_users_is_promised_to_settle_what_bias_leaves_open():
    moments = moments_of(np.full(200, 2), 20)
    rate = Estimate(0.7, 0.3, 1.6)
    assert data_needed(rate, moments, moments, lasting_doubt=0.02) > 1
    assert data_needed(rate, moments, moments, lasting_doubt=0.3) is None
