import json

import polars as pl
import pytest

import wearout
from tests.evaluation.logs_and_rankers import feed


def trained_until(share):
    older = feed().filter(pl.col("timestamp") <= pl.col("timestamp").quantile(share))
    return wearout.train(wearout.read_log(older, groups=["author"]), "far-plus", trees=2), older


def test_a_saved_model_brings_its_columns_and_is_tested_only_on_rows_that_it_has_not_seen(command, tmp_path):
    model, older = trained_until(0.85)
    model.save(saved := tmp_path / "model")
    feed().write_parquet(log := tmp_path / "log.parquet")
    status, *_ = command("compare", log, "--models", "ctr", "--baseline", saved, "--out", tmp_path / "out")
    scores = pl.read_parquet(tmp_path / "out/scores.parquet")
    assert status == 0 and json.loads((tmp_path / "out/results.json").read_bytes())["baseline"] == str(saved)
    assert scores["timestamp"].min() > older["timestamp"].max()
    ranked = scores.join(model.rank(feed(), feed()), on=["user_id", "item_id", "timestamp"])
    assert ranked[str(saved)].to_list() == pytest.approx(ranked["score"].to_list())


def test_a_model_that_was_trained_on_the_test_rows_is_never_said_to_win():
    found = wearout.compare(feed(), [trained_until(1)[0]]).results
    assert found.leader == "saved far-plus" and not found.beats_baseline
    assert "trained on the test rows" in found.conclusion


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"models": "no/such"}, "not a saved model"), ({"baseline": "upstream"}, "needs a 'base_score'")],
)
def test_a_model_that_cannot_be_used_is_refused(arguments, words):
    with pytest.raises(wearout.InputError, match=words):
        wearout.compare(feed(), **{"models": "ctr"} | arguments)


def test_one_saved_model_needs_no_list(tmp_path):
    model = trained_until(0.7)[0]
    model.save(tmp_path / "model")
    assert "saved far-plus" in wearout.compare(feed(), model).models
    assert str(tmp_path / "model") in wearout.compare(feed(), tmp_path / "model").models
