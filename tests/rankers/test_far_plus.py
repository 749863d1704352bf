"""What `far-plus` learns from keys, segments, outcomes and embeddings."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import wearout
from wearout.features.batch import Batch
from wearout.metrics.ranking import auc

START, USERS, ITEMS = 1_700_000_000, 400, 300


@pytest.fixture(scope="module")
def app():
    settings = {"music_share": 0.3, "favourite_boost": 1.5, "item_strength": 0.5, "click_rate": 0.15}
    return wearout.simulate(scenario="app", rows=60_000, seed=2, anonymous_share=0, **settings)


@pytest.fixture(scope="module")
def model(app):
    return wearout.train(app.log, "far-plus", trees=10, patience=0)


def test_it_reads_every_key_segment_and_outcome(model):
    ranker = model.ranker
    assert ranker.many_valued == {"author", "tags", "similar"} and ranker.segments == {"kind", "country"}
    assert ranker.outcomes == {"revenue", "hide", "unsubscribe"} and {"embedding", "surface"} < ranker.inputs


def test_favourites_gain_from_repeats_while_stories_wear_out(app, model):
    why = model.ranker.explain(Batch.of(app.log))
    is_music = (app.log.by["kind"].decode() == "music").to_numpy()
    repeats = (why["views_before"] >= 3) & (why["clicks_before"] > 0)
    assert why["fatigue"][repeats & is_music].mean() > 0.3
    assert why["fatigue"][repeats & ~is_music].mean() < -0.3


def test_live_scores_equal_offline_scores(app, model, tmp_path):
    model.save(tmp_path / "model")
    rows = app.frame.filter("viewed").drop(pl.selectors.starts_with("true_"))
    now = rows["timestamp"].max() + pl.duration(minutes=5)
    asked = rows.filter(pl.col("user_id").is_in(rows.filter(hide=1)["user_id"].unique().sort()[:5].implode()))
    asked = asked.unique(["user_id", "item_id"], maintain_order=True).group_by("user_id").tail(15)
    asked = asked.select("user_id", "item_id", "base_score", "country", timestamp=now, surface=pl.lit("home"))
    offline = wearout.load(tmp_path / "model").rank(asked, rows, items=app.items)

    live = wearout.Reranker(tmp_path / "model", expire_on_record=False)
    live.put_items(app.items)
    live.record(rows)
    for (user,), own in offline.group_by("user_id"):
        candidates = own.select("item_id", "base_score", "country").to_dicts()
        ranking = live.rank(user, candidates, timestamp=own["timestamp"][0], surface="home")
        expected = dict(zip(own["item_id"].cast(pl.String), own["score"], strict=True))
        assert not ranking.missing
        assert {str(each.item_id): each.score for each in ranking} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("fatigue", [True, False])
def test_ignored_impressions_change_scores_only_with_fatigue(app, fatigue):
    log = app.log.take(app.log.user.codes < 40)
    ranker = wearout.train(log, "far-plus", fatigue=fatigue, trees=10, patience=0, leaf_rows=20).ranker
    batch = Batch.of(log)
    fewer = replace(Batch.between(log.take(log.clicked), log), items=batch.items)  # The same overall counts.
    assert np.array_equal(ranker.score(batch), ranker.score(fewer)) == (not fatigue)


def test_the_same_log_and_seed_give_the_same_model(app, model):
    again = wearout.train(app.log, "far-plus", trees=10, patience=0).ranker
    assert (again.encoder, again.forest.text) == (model.ranker.encoder, model.ranker.forest.text)


def log_of_tastes():
    """Each user sees 60 different items, and likes those of one of four topics."""
    random = np.random.default_rng(0)
    item = random.random((USERS, ITEMS)).argsort(axis=1)[:, :60].ravel()
    user, step = np.divmod(np.arange(len(item)), 60)
    likes = item % 4 == user % 4
    frame = pl.DataFrame({"user_id": user, "item_id": item, "timestamp": START + 3600 * (step // 5) + user})
    return frame.with_columns(likes=likes, clicked=random.random(len(item)) < 0.05 + 0.5 * likes)


@pytest.mark.parametrize("source", ["tags", "embedding"])
def test_taste_is_learned_from_later_tags_and_from_embeddings(source):
    frame, topics = log_of_tastes(), np.arange(ITEMS) % 4
    if source == "tags":
        column, groups = [["film", f"topic{topic}"] for topic in topics], ["tags"]
    else:
        column, groups = 3 + 2 * np.eye(24)[topics] + np.random.default_rng(1).normal(0, 0.4, (ITEMS, 24)), []
    items = pl.DataFrame({"item_id": np.arange(ITEMS), source: column})
    model = wearout.train(frame, "far-plus", items=items, groups=groups, similar_threshold=0.9999, trees=1)
    late = frame.filter(pl.col("timestamp") > START + 3600 * 9)
    assert auc(model.rank(late, frame, items=items)["score"].to_numpy(), late["likes"].to_numpy()) > 0.95


def test_an_outcome_counts_from_when_it_happened():
    frame = log_of_tastes().with_columns(author=pl.col("item_id") % 10)
    frame = frame.with_columns(hide=(pl.int_range(pl.len()).hash(0) % 12 == 0) & ~pl.col("clicked"))
    hidden_since = pl.col("timestamp").filter("hide").min().over("user_id", "author")
    frame = frame.with_columns(after=(pl.col("timestamp") > hidden_since).fill_null(False))
    frame = frame.with_columns(clicked=pl.col("clicked") & ~pl.col("after"))
    model = wearout.train(frame, "far-plus", groups=["author"], outcomes=["hide"], trees=1)
    assert auc(-model.rank(frame, frame)["score"].to_numpy(), frame["after"].to_numpy()) > 0.99


def test_scores_below_all_logged_ones_keep_falling(app, model):
    asked = app.frame.filter("viewed").tail(1).drop("clicked", "click_time")
    lowest = app.frame["base_score"].min()
    high, low = (
        model.rank(asked.with_columns(base_score=score), app.log, items=app.items)["score"][0]
        for score in (lowest, lowest / 3)
    )
    assert high - low > 0.5
