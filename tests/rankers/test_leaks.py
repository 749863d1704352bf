import numpy as np
import polars as pl
import pytest

import wearout

ROWS = np.arange(3000)
FRAME = pl.DataFrame(
    {
        "user_id": ROWS // 5 % 50,
        "item_id": ROWS % 37,
        "timestamp": 1_700_000_000 + 600 * (ROWS // 5),
        "clicked": np.random.default_rng(0).random(len(ROWS)) < 0.2,
    }
)


@pytest.mark.parametrize(
    ("column", "model"),
    [
        ("score", "auto"),
        ("score", "cap"),
        ("score", "discount"),
        ("category", "far"),
        ("category", "frec"),
        ("age", "ctr-context"),
    ],
)
def test_a_column_that_only_clicked_rows_have_is_refused(column, model):
    frame = FRAME.with_columns(pl.when("clicked").then(pl.col("item_id") % 5).alias(column))
    with pytest.raises(wearout.InputError, match=f"'{column}' gives the label away"):
        wearout.train(frame, model)


def test_a_column_that_the_model_does_not_read_cannot_leak():
    frame = FRAME.with_columns(score=pl.when("clicked").then(pl.col("item_id") % 5))
    assert not wearout.train(frame, "far", trees=1).ranker.inputs


def test_a_column_with_ordinary_gaps_is_taken():
    frame = FRAME.with_columns(category=pl.when(pl.col("item_id") > 9).then(pl.col("item_id") % 5))
    assert "category" in wearout.train(frame, "far", trees=1).ranker.inputs


def test_a_group_that_records_the_outcome_is_refused():
    frame = FRAME.with_columns(reaction=pl.when("clicked").then(pl.lit("opened")).otherwise(pl.lit("none")))
    with pytest.raises(wearout.InputError, match="--group reaction gives the label away"):
        wearout.train(wearout.read_log(frame, groups=["reaction"]), "far-plus")


def test_a_known_outcome_is_refused_in_any_spelling_and_before_any_model_is_compared():
    log = wearout.read_log(FRAME.with_columns(isLike=0), features=["isLike"])
    with pytest.raises(wearout.InputError, match="--feature isLike gives the label away"):
        wearout.compare(log, ["ctr", "far-plus"])
