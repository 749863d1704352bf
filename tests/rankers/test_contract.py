"""What every ranker must do. A new name in the registry is tested here with no further work."""

import shutil
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest

import wearout
from wearout.data.splits import TEST, split_log
from wearout.rankers.registry import RANKERS, ranker_type
from wearout.training.model_selector import training_on_split
from wearout.training.specs import model_specs

SMALL = {"epochs": 1, "history_length": 12, "batch_size": 256, "trees": 20, "leaf_rows": 20, "patience": 1}
TRUTH = pl.selectors.starts_with("true_")


def small(name):
    return {key: value for key, value in SMALL.items() if key in ranker_type(name).settings_type.model_fields}


def tolerance(model):
    """Networks add in float32, in an order that depends on the batch."""
    return 2e-4 if "epochs" in type(model.ranker.settings).model_fields else 1e-12


@pytest.fixture(scope="module")
def feed():
    frame = wearout.simulate(
        rows=3000, ranker="personalised", seed=1, sessions=2, catalogue=40, list_length=5, click_rate=0.2
    ).frame
    return frame.drop(TRUTH, "author").sort("timestamp", "user_id", "position")


@pytest.fixture(scope="module", params=RANKERS)
def model(request, feed):
    if "epochs" in small(request.param):
        if not find_spec("torch"):
            pytest.skip("needs the neural extra")
        import torch  # noqa: F401  (networks then train in this process, which is quicker)
    return wearout.train(feed, request.param, small(request.param))


@pytest.fixture(scope="module")
def late(feed):
    return feed.tail(200).drop("clicked", "click_time", "dwell")


def scores(model, candidates, history):
    return model.rank(candidates, history=history)["score"].to_numpy()


def test_rows_come_back_in_their_order_with_finite_scores_and_ranks(model, feed, late):
    shuffled = late.sample(fraction=1, shuffle=True, seed=0)
    ranked = model.rank(shuffled, history=feed)
    assert ranked.drop("score", "rank").equals(shuffled)
    assert ranked["score"].is_finite().all()
    for _, one_list in ranked.sort("rank").group_by("impression_id", maintain_order=True):
        assert one_list["rank"].to_list() == list(range(1, len(one_list) + 1))
        assert one_list["score"].is_sorted(descending=True)


def test_a_row_scores_the_same_alone_as_in_a_batch(model, feed, late):
    together = scores(model, late, feed)
    alone = [scores(model, late[row], feed)[0] for row in (0, 77, 199)]
    assert alone == pytest.approx(together[[0, 77, 199]], abs=tolerance(model), rel=0)


def test_nothing_at_or_after_a_rows_time_changes_its_score(model, feed, late):
    now = late["timestamp"][100]
    asked = late.filter(pl.col("timestamp") == now)
    unclicked = (pl.col("click_time") >= now).fill_null(False)
    known = feed.filter(pl.col("timestamp") < now).with_columns(
        clicked=pl.when(unclicked).then(0).otherwise("clicked"),
        click_time=pl.when(~unclicked).then("click_time"),
    )
    assert scores(model, asked, known) == pytest.approx(
        scores(model, asked, feed), abs=tolerance(model), rel=0
    )


def test_the_integer_42_is_the_text_42(model, feed, late):
    as_text = late.with_columns(pl.col("user_id", "item_id").cast(pl.String))
    assert scores(model, as_text, feed).tolist() == scores(model, late, feed).tolist()


def test_unseen_users_items_and_categories_get_finite_scores(model, feed, late):
    new = late.head(2).with_columns(
        user_id=pl.lit("new"), item_id=pl.Series(["x", "y"]), category=pl.lit("new")
    )
    assert np.isfinite(scores(model, new, feed)).all()
    assert np.isfinite(scores(model, late, feed.clear())).all()


def test_no_candidates_give_no_rows(model, feed, late):
    assert model.rank(late.clear(), history=feed).columns == [*late.columns, "score", "rank"]


def test_a_saved_model_scores_alike_once_its_folder_has_moved_and_gone(model, feed, late, tmp_path):
    model.save(tmp_path / "first")
    loaded = wearout.load((tmp_path / "first").rename(tmp_path / "second"))
    shutil.rmtree(tmp_path / "second")
    assert loaded.ranker.inputs == model.ranker.inputs
    assert scores(loaded, late, feed).tolist() == scores(model, late, feed).tolist()


def test_a_missing_input_is_named(model, feed, late):
    for column in model.ranker.inputs:
        with pytest.raises(wearout.InputError, match=column):
            model.rank(late.drop(column), history=feed.drop(column))
    assert model.ranker.inputs <= set(feed.columns)


def test_explanations_have_a_row_for_each_candidate(model, feed):
    from wearout.features.batch import Batch

    batch = Batch.of(wearout.read_log(feed), np.arange(50))
    assert {len(column) for column in model.ranker.explain(batch).values()} <= {50}


@pytest.mark.parametrize("name", ["ctr", "cap", "discount", "far", "far-plus", "frec"])
def test_neither_test_labels_nor_row_order_change_the_fitted_model(name, feed, late):
    if name == "frec":
        pytest.importorskip("torch")
    log = wearout.read_log(feed)
    cut = log.time[split_log(log).parts == TEST].min()
    in_test = pl.col("timestamp").dt.epoch("us") >= cut
    flipped = feed.with_columns(
        clicked=pl.when(in_test).then(1 - pl.col("clicked")).otherwise("clicked"),
        click_time=pl.when(~in_test).then("click_time"),
    ).sample(fraction=1, shuffle=True, seed=0)
    found = []
    for each in map(wearout.read_log, (feed, flipped)):
        training = training_on_split(each, split_log(each), seed=0)
        ranker = ranker_type(name).fit(training, model_specs([name], each, small(name))[name].settings)
        found.append(scores(wearout.Model(ranker), late, feed).tolist())
    assert found[0] == found[1]
