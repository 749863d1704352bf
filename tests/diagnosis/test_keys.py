"""Keys other than the item, segments, trends and costs."""

import json

import numpy as np
import polars as pl
import pytest

import wearout
from tests.diagnosis.feeds import daily_messages, lasting_favourites, planted, stories, tiring
from wearout.data.slices import slices_of
from wearout.diagnosis.click_model.item_periods import ItemPeriods
from wearout.diagnosis.click_model.model import fit_click_model
from wearout.diagnosis.click_model.model_rows import ModelRows
from wearout.diagnosis.impressions import Impressions
from wearout.diagnosis.log_counts import LogColumns, LogCounts
from wearout.diagnosis.pipeline import examine
from wearout.diagnosis.plan import Plan
from wearout.diagnosis.results import by_key
from wearout.features.sweep import RETENTION


def diagnosed(frame, **reading):
    return examine(wearout.read_log(frame, **reading), raw_curves=False)


def covers(rate, truth):
    return rate.low <= truth <= rate.high


def test_taste_and_a_carousel_do_not_pass_for_a_rise_in_interest():
    found = diagnosed(stories(lambda others, story: 1, users=2000, carousel=0.8), groups=["story"])
    assert found.log.triggered_surfaces == ("related",)
    home, related = (found.segments["surface"][name].group_fatigue["story"] for name in ("home", "related"))
    assert home.across_users.low > 1.2 and related.across_users.low > 1.4
    assert (
        covers(home.pooled, 1)
        and covers(related.pooled, 1)
        and related.pooled.high - related.pooled.low < 0.35
    )
    assert related.clicks_drive_exposure and not home.clicks_drive_exposure and related.within_users is None
    assert found.group_fatigue["story"].fastest_wearing == () and found.clicks_lost_to_all is None


def test_fatigue_that_taste_hides_is_found_and_the_worst_stories_are_named():
    frame = stories(lambda others, story: np.where(others > 0, np.where(story < 4, 0.35, 0.8), 1), users=4000)
    found = diagnosed(frame, groups=["story"])
    story = found.group_fatigue["story"]
    assert story.verdict == "fatigue" != found.item_fatigue.verdict and story.across_users.high > 0.95
    assert covers(story.pooled, (4 * 0.35 + 56 * 0.8) / 60) and story.pooled.high - story.pooled.low < 0.15
    assert {each.name for each in story.fastest_wearing[:4]} == set("0123") and story.wanted_again == ()


def test_a_bonus_for_clicked_authors_does_not_pass_for_fatigue_with_them():
    settings = {"fatigue": False, "click_feedback": 0.5, "authors": 10, "tiring_authors": 0}
    feed = wearout.simulate(scenario="app", rows=150_000, seed=18, **settings)
    found = diagnosed(feed.frame.drop("category"), identities=feed.identities, groups=["author"])
    author = found.group_fatigue["author"]
    assert author.within_users.below(0.7) and covers(author.pooled, 1) and author.verdict == "confounded"


@pytest.fixture(scope="module")
def app():
    settings = {"fatigue_growth": 1.0, "item_strength": 0.15, "push_strength": 0.4}
    feed = wearout.simulate(scenario="app", rows=400_000, seed=11, **settings)
    reading = {"groups": ["tags"], "by": ["country", "kind"], "outcomes": ["revenue", "hide"]}
    return feed, wearout.diagnose(feed.frame, items=feed.items, identities=feed.identities, **reading)


def test_every_key_is_measured_on_every_surface_of_an_app(app):
    feed, found = app
    covered = [
        covers(by_key(segment)[key].pooled, feed.true_pooled(true_key, pl.col("surface") == surface))
        for surface, segment in found.segments["surface"].items()
        for key, true_key in (("item", "item"), ("similar", "similar"), ("tags", "tags"), ("user", "volume"))
    ]
    assert len(covered) == 12 and sum(covered) >= 11
    assert found.segments["surface"]["push"].volume_fatigue.verdict == "fatigue"
    assert found.segments["surface"]["home"].volume_fatigue.verdict != "fatigue"


def test_segments_differ_as_planted_and_favourites_stand_apart(app):
    feed, found = app
    for country, segment in found.segments["country"].items():
        truth = feed.true_pooled("item", pl.col("country") == country)
        assert segment.item_fatigue.pooled.value == pytest.approx(truth, abs=0.07)
    kinds = {kind: segment.item_fatigue.pooled for kind, segment in found.segments["kind"].items()}
    assert kinds["music"].above(found.item_fatigue.pooled) and kinds["story"].below(0.8)
    assert sum(segment.rows for segment in found.segments["week"].values()) == found.log.rows


def test_a_planted_trend_is_found_and_exposure_piling_up_is_none(app):
    assert app[1].item_fatigue.trend.verdict == "worsening"
    steady = diagnosed(daily_messages(0.6, users=3000)).item_fatigue
    assert steady.trend.verdict == "no clear trend" and covers(steady.trend.per_week, 0)


def test_favourites_met_in_the_first_week_make_no_trend():
    trend = diagnosed(lasting_favourites()).item_fatigue.trend
    assert trend.verdict == "no clear trend" and covers(trend.per_week, 0)


def test_costs_are_those_of_the_true_multipliers(app):
    feed, found = app
    shown = feed.frame.filter("viewed")
    extra = 1 / pl.col("true_item_fatigue") - 1
    clicks, revenue = shown.select((pl.col("true_probability", "revenue") * extra).sum()).row(0)
    assert covers(found.item_fatigue.clicks_lost, clicks)
    assert covers(found.item_fatigue.outcomes_lost["revenue"], revenue)
    assert found.item_fatigue.outcomes_lost.keys() == {"revenue"}
    assert (
        found.clicks_lost_to_all.value > found.clicks_lost + found.group_fatigue["similar"].clicks_lost.value
    )
    hides = found.item_fatigue.outcomes_by_exposure["hide"]
    assert hides[3].mean.value > 1.2 * hides[0].mean.value


def test_the_results_have_the_documented_names_and_reach_the_summary_and_the_page(app):
    found = app[1]
    written = json.loads(found.to_json())
    for results in (written, written["segments"]["surface"]["push"], *written["segments"]["week"].values()):
        fatigues = [results[f"{key}_fatigue"] for key in ("item", "category", "volume")]
        for fatigue in (*fatigues, results["group_fatigue"]["similar"]):
            assert fatigue["verdict"] and fatigue["pooled"].keys() == {"value", "low", "high"}
    assert written["near_duplicates"]["examples"][-1]["similarity"] >= found.near_duplicates.threshold
    assert "tire of near-duplicates" in found.summary and "worst surface is 'push'" in found.summary
    assert all(words in found.html() for words in ("country: ", "Lost in this log", "associations only"))


def test_not_returning_counts_visits_and_leaves_out_the_last_week():
    day, start = 86_400, 1_700_000_000
    visits = {"stays": range(0, 20, 2), "leaves": (0, 1), "returns late": (0, 9, 15)}
    rows = [
        (f"{name} {copy}", d, start + day * d, False)
        for name, days in visits.items()
        for d in days
        for copy in range(5)
    ]
    frame = pl.DataFrame(rows, ["user_id", "item_id", "timestamp", "clicked"], orient="row")
    (first,) = diagnosed(frame).item_fatigue.outcomes_by_exposure["not_returning"]
    # Days 0 to 11 can be judged. The last visit of one user and the first of another are followed by none in
    # time.
    assert (first.rows, first.mean.value) == (5 * (6 + 2 + 2), pytest.approx(2 / 10))


def test_users_who_drift_away_do_not_tire_and_a_planted_rate_is_found():
    for seed in range(6):
        assert all(
            each.verdict != "fatigue" for each in by_key(diagnosed(daily_messages(seed=seed))).values()
        )
    assert diagnosed(daily_messages(0.6)).item_fatigue.verdict == "fatigue"


def test_the_data_needed_is_steady_between_samples():
    needed = [diagnosed(daily_messages(seed=seed, users=100)).item_fatigue.data_needed for seed in range(6)]
    needed = [each for each in needed if each]
    assert len(needed) > 3 and max(needed) < 1.6 * min(needed)


def test_dates_alone_give_no_harsher_cap_and_are_pointed_out():
    frame = wearout.simulate(rows=200_000, seed=1).frame
    frame = frame.select("user_id", "item_id", "timestamp", "impression_id", "position", "clicked")
    exact, dated = (
        wearout.diagnose(each) for each in (frame, frame.with_columns(pl.col("timestamp").dt.date()))
    )
    assert dated.metrics.repeat_rate.value == pytest.approx(exact.metrics.repeat_rate.value)
    assert dated.item_fatigue.pooled.below(1)
    assert dated.caps.suggested.impressions_freed < exact.caps.suggested.impressions_freed + 0.1
    assert min(option.cap.window_minutes for option in dated.caps.options) >= 1440
    assert "coarse" in dated.summary and "coarse" not in exact.summary


def test_repeats_older_than_the_retention_are_counted_and_pointed_out():
    frame = planted(tiring, users=100)
    short, full = (wearout.diagnose(frame, retention_days=days) for days in (0.05, 28))
    assert short.item_fatigue.repeats + short.log.forgotten_repeats == full.item_fatigue.repeats
    assert "--retention-days" in short.summary and not full.log.forgotten_repeats


def test_the_model_gives_each_rows_clicks_with_and_without_a_key():
    log = wearout.read_log(planted(lambda views, item: np.where(views > 0, 0.6, 1)).drop("category"))
    logs = slices_of(log, len(log))
    counts = logs.reduce(LogCounts.of)
    plan = Plan.of(counts, ItemPeriods.of(logs, counts), LogColumns.of(log), RETENTION)
    rows = ModelRows.of(Impressions(log, plan))
    model = fit_click_model(logs.map(lambda _: rows), plan).model
    repeats, multipliers = rows.states["item"] > 0, model.multipliers(rows, "item")
    assert model.expected_clicks(rows).sum() == pytest.approx(log.clicked.sum())
    assert (multipliers[~repeats] == 1).all() and multipliers[repeats].mean() == pytest.approx(0.6, abs=0.06)


def test_favourites_are_listed_even_where_a_segment_explains_them():
    frame = planted(
        lambda views, item: np.where(views > 0, np.where(item % 7 == 3, 1.5, 0.55), 1), users=2000
    )
    found = diagnosed(
        frame.with_columns(is_music=pl.col("item_id") % 7 == 3).drop("category"), by=["is_music"]
    )
    is_music = [int(each.name) % 7 == 3 for each in found.wanted_again.items]
    assert sum(is_music) >= 5 and np.mean(is_music) >= 0.8 and found.item_fatigue.pooled.below(0.9)
