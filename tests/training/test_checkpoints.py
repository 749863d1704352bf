import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.evaluation.logs_and_rankers import TINY, clicks, feed, fits  # noqa: F401
from wearout.api.compare import compare
from wearout.rankers.neural.ranker import NeuralRanker

# ruff: noqa: F811


def test_finished_models_are_not_fitted_again_and_give_the_same_results(tmp_path, fits):
    first = compare(feed(), "far,noisy", {"trees": 5}, seeds=2, checkpoints=tmp_path)
    again = compare(feed().reverse(), "far,noisy", {"trees": 5}, seeds=2, checkpoints=tmp_path)
    assert [seed for seed, _ in fits] == [0, 1]
    assert again.results == first.results  # Even the fit times.
    assert_frame_equal(again.scores(), first.scores())


def test_a_resumed_comparison_still_has_the_position_bias_that_a_fit_measured(tmp_path):
    first, again = (compare(feed(), "ctr,far-plus", {"trees": 1}, checkpoints=tmp_path) for _ in range(2))
    assert "debiased_rr" in again.models["ctr"].metrics
    assert again.results == first.results


def one_changed(column, value):
    return feed().with_columns(
        pl.when(pl.col("timestamp") == pl.col("timestamp").min()).then(value).otherwise(column).alias(column)
    )


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"noise": 0.6}},
        {"seed": 1},
        {"fractions": (6, 2, 2)},
        {"split": "per-user"},
        {"log": lambda: one_changed("position", 99)},
        {"log": lambda: one_changed("item_id", pl.col("item_id") + 1000)},
        {"log": lambda: feed().drop("category")},
    ],
)
def test_other_data_or_settings_never_reuse_a_fit(tmp_path, fits, change):
    compare(feed(), "noisy", checkpoints=tmp_path)
    compare(**change | {"log": change.get("log", feed)(), "models": "noisy", "checkpoints": tmp_path})
    assert len(fits) == 2


@pytest.mark.parametrize("name", ["costs.json", "manifest.json"])
def test_a_damaged_checkpoint_is_fitted_again_and_replaced(tmp_path, fits, name):
    expected = compare(feed(), "noisy", checkpoints=tmp_path).models["noisy"].metrics
    for file in tmp_path.rglob(name):
        file.write_text('{"seconds": 1}')
    for _ in range(2):
        assert compare(feed(), "noisy", checkpoints=tmp_path).models["noisy"].metrics == expected
    assert len(fits) == 2


def test_a_folder_that_cannot_be_written_costs_only_the_checkpoints(tmp_path, fits, caplog):
    (tmp_path / "file").touch()
    assert not compare(feed(), "ctr,noisy", checkpoints=tmp_path / "file" / "kept").results.failures
    assert "Could not write a checkpoint" in caplog.text


def test_trees_keep_nothing_that_grows_with_the_log(tmp_path):
    compare(feed(rows=40_000), "ctr,far", {"trees": 5}, checkpoints=tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 40_000


def test_a_network_keeps_its_epochs_and_its_scores_but_only_for_the_same_test_rows(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    first = compare(clicks(), "frec", TINY, checkpoints=tmp_path)
    assert first.models["frec"].epochs == 1 and first.models["frec"].epoch_seconds > 0
    assert first.models["frec"].peak_memory is None  # It trained in this process.
    monkeypatch.setattr(NeuralRanker, "fit", None)
    other = compare(clicks(), "frec", TINY, checkpoints=tmp_path, sampler="uniform")
    assert other.models["frec"].metrics != first.models["frec"].metrics
    with monkeypatch.context() as unscored:
        unscored.setattr(NeuralRanker, "uncorrected_score", None)
        assert compare(clicks(), "frec", TINY, checkpoints=tmp_path).results == first.results
    for answers in tmp_path.glob("array-*"):
        answers.write_bytes(answers.read_bytes()[:-500])
    assert compare(clicks(), "frec", TINY, checkpoints=tmp_path).results == first.results
