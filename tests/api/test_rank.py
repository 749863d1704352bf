import numpy as np
import polars as pl
import pytest

import wearout

ROWS = np.arange(1500)
FEED = pl.DataFrame(
    {
        "user_id": ROWS // 5 % 20,
        "item_id": ROWS % 37,
        "timestamp": 1_700_000_000 + 600 * (ROWS // 5),
        "clicked": np.random.default_rng(0).random(len(ROWS)) < np.where(ROWS % 37 % 3 == 1, 0.5, 0.1),
        "category": ROWS % 37 % 4,
    }
)


def test_a_history_without_categories_is_refused_unless_they_are_all_known():
    model, late = wearout.train(FEED, "far-plus", trees=1), FEED.tail(5)
    with pytest.raises(wearout.InputError, match="'category', which the history lacks"):
        model.rank(late, history=FEED.drop("category"))
    expected, bare = model.rank(late, history=FEED)["score"], wearout.read_log(FEED.drop("category"))
    assert model.rank(FEED, history=bare)["score"].tail(5).equals(expected)
    items = FEED.select("item_id", "category").unique()
    assert model.rank(late, history=bare, items=items)["score"].equals(expected)


def test_labels_that_look_like_long_numbers_stay_the_labels_of_training(tmp_path):
    zone = (pl.col("item_id") % 3 + 123_456_789).cast(pl.String)
    feed = FEED.with_columns(zone=zone)
    model = wearout.train(wearout.read_log(feed, features=["zone"]), "far-plus", trees=1)
    feed.tail(5).write_csv(tmp_path / "late.csv")
    assert model.rank(tmp_path / "late.csv", feed)["score"].equals(model.rank(feed.tail(5), feed)["score"])


def test_neither_ranks_nor_features_replace_the_log(tmp_path):
    FEED.write_csv(path := tmp_path / "log.csv")
    with pytest.raises(wearout.InputError, match="would be lost"):
        wearout.train(FEED, "ctr").rank(FEED.tail(5), path, out=path)
    with pytest.raises(wearout.InputError, match="would be lost"):
        wearout.fatigue_features(path, out=path)
    assert pl.read_csv(path).equals(FEED)


def test_a_log_of_clicks_alone_has_no_click_rate():
    assert wearout.fatigue_features(FEED.drop("clicked"))["ctr"].count() == 0


def test_compare_and_run_take_the_keywords_of_read_log_and_name_any_other():
    assert (
        "ctr" in wearout.compare(FEED.rename({"user_id": "who"}), ["ctr"], columns={"user_id": "who"}).models
    )
    with pytest.raises(wearout.InputError, match="'trees'"):
        wearout.run(FEED, trees=5)
