"""The expected change in clicks, on logs whose true click probabilities are known."""

import json

import numpy as np
import polars as pl
import pytest

import wearout
from wearout.report.comparison import headline

SLOTS = 5
SLOPES = {"home": -0.8, "related": -0.3}


def known_log(production, slates=8000):
    """Slates of five of 30 items, ordered by `production(appeal, random)`, on two surfaces; and pushes."""
    random = np.random.default_rng(0)
    items = random.random((slates, 30)).argsort(axis=1)[:, :SLOTS]
    appeal = np.geomspace(0.05, 0.6, 30)[items]
    scores = production(appeal, random)
    order = (-scores).argsort(axis=1)
    item, appeal, score = (np.take_along_axis(each, order, 1).ravel() for each in (items, appeal, scores))
    slate, position = np.divmod(np.arange(slates * SLOTS), SLOTS)
    frame = pl.DataFrame(
        {
            "user_id": slate % 1000,
            "item_id": item,
            "timestamp": 1_700_000_000 + 10 * slate,
            "surface": np.array(["home", "related", "push"])[slate % 3],
            "position": position + 1,
            "base_score": score,
            "appeal": appeal,
            "luck": random.random(len(slate)),
        }
    ).filter((pl.col("surface") != "push") | (pl.col("position") == 1))
    return frame.with_columns(clicked=pl.col("luck") < true_clicks(pl.col("position"))).drop("luck")


def true_clicks(position):
    return pl.col("appeal") * position ** pl.col("surface").replace_strict(SLOPES, default=0.0)


def noisy(appeal, random):
    return appeal * np.exp(random.normal(0, 2, appeal.shape))


@pytest.fixture(scope="module")
def log():
    return known_log(noisy)


@pytest.fixture(scope="module")
def compared(log):
    return wearout.compare(log, "ctr", fractions=(5, 1, 4))


def test_the_interval_covers_the_true_gain_overall_and_on_each_surface(log, compared):
    scores = compared.scores().select("item_id", "ctr", pl.col("timestamp").dt.epoch("s"))
    tested = log.join(scores, on=["timestamp", "item_id"])
    gain = true_clicks(pl.col("ctr").rank(descending=True).over("timestamp")) - true_clicks(
        pl.col("position")
    )
    tested = tested.with_columns(gain=gain, before=true_clicks(pl.col("position")))
    found = compared.results
    for change, rows in (
        (found.expected_change, tested),
        *((found.surfaces[name].expected_change, tested.filter(surface=name)) for name in SLOPES),
    ):
        assert 0 < change.low < rows["gain"].sum() / rows["before"].sum() < change.high < 2.5 * change.value
    assert found.beats_baseline and "more clicks than production's base_score" in found.conclusion
    assert headline(found).title.endswith("more clicks than production")


def test_pushes_are_judged_apart_and_leave_the_slates_metrics_alone(log, compared):
    found = json.loads(compared.results.to_json())
    push = found["surfaces"]["push"]
    assert (found["headline"], push["metric"], push["expected_change"]["value"]) == ("mrr", "item_auc", None)
    assert push["values"]["ctr"] > 0.6 and found["surfaces"]["home"]["targeting"] is None
    assert sum(each["rows"] for each in push["targeting"]["calibration"]) == push["rows"]
    assert found["split"]["test_lists"] * SLOTS == found["split"]["test_rows"] - push["rows"]


@pytest.mark.parametrize("unlogged", [[], ["base_score"]])
def test_no_gain_is_claimed_over_a_production_ranker_that_is_optimal(unlogged):
    found = wearout.compare(known_log(lambda appeal, _: appeal).drop(unlogged), "ctr,popular").results
    assert not found.beats_baseline and found.expected_change.low <= 0
    assert headline(found).title == "Keep production"


def test_a_model_must_also_beat_the_order_shown_where_that_is_better_than_base_score():
    log = known_log(lambda appeal, _: appeal)
    log = log.with_columns(base_score=noisy(log["appeal"].to_numpy(), np.random.default_rng(1)))
    found = wearout.compare(log, "ctr").results
    assert found.expected_change.value > 0.05 and not found.beats_baseline
    assert "spans the gain over both" in found.covers


@pytest.mark.parametrize(
    ("unlogged", "named", "baseline", "words"),
    [
        (["base_score"], None, "logged", "the order that production showed"),
        (["base_score", "position"], None, "ctr", "ctr (a stand-in for production)"),
        ([], "ctr", "ctr", "popular from ctr"),
    ],
)
def test_the_baseline_is_the_closest_thing_to_production(log, unlogged, named, baseline, words):
    found = wearout.compare(log.drop(unlogged), "popular", baseline=named).results
    assert found.baseline == baseline and words in found.conclusion
    assert ("attention is assumed" in found.covers) == ("position" in unlogged)
