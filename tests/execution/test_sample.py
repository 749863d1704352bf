import json
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest

import wearout
from tests.execution.logs import TINY, T, feed
from wearout.api.training import training_log
from wearout.data.log import DAY
from wearout.data.splits import TEST, split_log
from wearout.evaluation.compare import Comparison
from wearout.evaluation.protocol import Protocol
from wearout.execution import budget, sample
from wearout.execution.options import Resources
from wearout.features.batch import LogHistory
from wearout.features.far_plus import SPANS
from wearout.features.sweep import RETENTION
from wearout.io.tables import log_frame

ROWS = 5000


@pytest.fixture(scope="module")
def log():
    return feed()


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(budget, "_FEWEST_ROWS", ROWS)


@contextmanager
def sample_of(log, seed=0):
    with training_log(log, None, Resources(TINY), {}, seed) as rows:
        yield rows


def test_a_sample_holds_whole_users_and_everyones_item_rates(log):
    whole = wearout.read_log(log)
    with sample_of(log) as rows:
        same = np.isin(whole.user.keys(), rows.user.keys())
        assert ROWS / 2 < len(rows) <= ROWS
        assert log_frame(rows).equals(log_frame(whole.take(same)))
        for retention in (RETENTION, DAY):
            found, expected = (
                b.item_rates(retention, SPANS) for b in (LogHistory(rows).own(), LogHistory(whole).own(same))
            )
            np.testing.assert_array_equal(found.tallies, expected.tallies)


def test_only_the_seed_decides_who_is_sampled(log):
    def users(frame, seed):
        with sample_of(frame, seed) as rows:
            return set(rows.user.keys())

    assert users(log, 0) == users(log.reverse(), 0) != users(log, 1)


def test_one_huge_user_does_not_crowd_out_the_rest():
    row = np.arange(30_000)
    frame = pl.DataFrame(
        {"user_id": np.where(row % 3, 0, row // 30), "item_id": 1, "timestamp": T + row, "clicked": 0}
    )
    for seed in range(4):
        with sample_of(frame, seed) as rows:
            assert len(rows.user_offsets) > 490


def test_no_users_test_clicks_reach_the_training_rates(log):
    whole = wearout.read_log(log)
    tested = split_log(whole, "per-user").parts == TEST
    flipped = (
        log_frame(whole).drop("click_time").with_columns(pl.col("clicked") ^ pl.Series(tested).cast(pl.Int8))
    )

    def rates(frame):
        with sample_of(frame) as rows:
            training = Comparison(rows, Protocol(split="per-user"), 0).selectors[0].training
            return training.history.own().item_rates(RETENTION).tallies

    np.testing.assert_array_equal(rates(flipped), rates(log_frame(whole).drop("click_time")))


def test_train_compare_and_run_say_that_they_sampled(command, log, tmp_path):
    log.write_parquet(path := tmp_path / "log.parquet")
    for name, more in (("train", ("--model", "far")), ("compare", ("--models", "ctr,far")), ("run", ())):
        status, _, said = command(
            name, path, "--out", tmp_path / name, "--memory", TINY, "--set", "trees=3", *more
        )
        assert status == 0
        assert "seeded sample of whole users" in said
    for name in ("compare", "run"):
        assert "seeded sample" in json.loads((tmp_path / name / "results.json").read_text())["notes"][0]
        assert "seeded sample of whole users" in (tmp_path / name / "report.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "run/diagnosis.json").read_text())["log"]["rows"] == len(log) - 200


def test_tune_and_study_take_the_same_sample_and_say_so(command, log, tmp_path):
    log.write_parquet(path := tmp_path / "log.parquet")
    with sample_of(log, 1) as rows:
        note = rows.note
    for given, written in (
        (("tune", "--model", "ctr", "--trials", 3), "best.toml"),
        (("study", "proxy", "--models", "ctr"), "study.json"),
    ):
        status, _, said = command(*given, path, "--out", tmp_path / given[0], "--memory", TINY, "--seed", 1)
        assert (status, note in said) == (0, True)
        assert note in (tmp_path / given[0] / written).read_text()


def test_the_user_of_a_case_joins_the_sample(log):
    newest = log.sort("timestamp").filter(pl.col("clicked") == 1)["user_id"].reverse()
    with sample_of(log) as rows:
        user = next(user for user in newest if user not in rows.user.vocabulary.values)
    studied = wearout.study("case", log, "ctr", user=user, memory=TINY)
    assert str(user) in studied.results.conclusion


def test_python_callers_are_warned_of_the_default_sample(log, monkeypatch, caplog):
    monkeypatch.setattr(budget, "DEFAULT_SAMPLE_ROWS", ROWS)
    wearout.train(log, "ctr")
    assert [record.levelname for record in caplog.records if "seeded sample" in record.message] == ["WARNING"]


@pytest.mark.parametrize("sample_rows", [ROWS, 100 * ROWS])
def test_the_model_is_the_same_whatever_the_free_memory_and_the_cores(log, monkeypatch, sample_rows):
    monkeypatch.setattr(budget, "DEFAULT_SAMPLE_ROWS", sample_rows)
    monkeypatch.setattr(budget, "_FEWEST_ROWS", 1500)

    def scores(room, workers):
        with monkeypatch.context() as machine:
            machine.setattr(budget.Budget, "room", room)
            machine.setattr(budget.Budget, "workers", workers)
            model = wearout.train(log, "far-plus", trees=5, patience=0)
        return model.rank(log.head(1000), log)["score"]

    large, small = scores(10**11, 1), scores(10**6, 3)
    assert large.n_unique() > 10
    assert large.equals(small)


def test_a_log_that_fits_is_sampled_in_memory(log, monkeypatch):
    monkeypatch.setattr(budget, "DEFAULT_SAMPLE_ROWS", ROWS)
    monkeypatch.delattr("wearout.execution.local.spill_files.SpillFile")
    with training_log(log, None, Resources(), {}, 0) as rows:
        assert ROWS / 2 < len(rows) <= ROWS
        assert sum(map(len, rows.whole.buckets)) == len(wearout.read_log(log))


def test_a_machine_that_is_too_small_is_told_which_option_would_sample(log, monkeypatch):
    monkeypatch.setattr(budget, "available_memory", lambda: 200 * budget.MB)
    monkeypatch.setattr(budget, "_TREE_ROW_BYTES", 20_000)
    with pytest.raises(wearout.InputError, match=r"Training on .* only 200MB is available.* --memory 100MB"):
        wearout.train(log, "ctr")
    assert len(wearout.train(log, "ctr", memory="100MB").rank(log.head(5), log)) == 5


def test_too_many_items_for_the_machine_are_refused_and_never_sampled(log, monkeypatch):
    monkeypatch.setattr(budget, "available_memory", lambda: budget.GB)
    monkeypatch.setattr(sample, "_ITEM_BYTES", 500_000)
    with pytest.raises(wearout.InputError, match=r"this many items.* --memory 800MB"):
        wearout.diagnose(log.with_columns(item_id=pl.int_range(len(log)) // 2))


def test_a_log_of_clicks_is_sampled_too(log):
    compared = wearout.compare(log.drop("clicked", "click_time"), "popular", sampler="uniform", memory=TINY)
    assert compared.results.split.train_rows < ROWS
    assert compared.models["popular"].metrics["auc"] > 0.5


@pytest.mark.parametrize("spilled", [False, True])
def test_too_many_items_are_diagnosed_on_a_sample_which_the_report_says(log, monkeypatch, spilled):
    monkeypatch.setattr(sample, "_ITEM_BYTES", 200_000)
    wide = log.with_columns(item_id=pl.int_range(len(log)) // 2)
    diagnosis = wearout.diagnose(wide, memory=TINY if spilled else "1GB")
    assert 1500 < diagnosis.log.rows <= 3000
    assert "too many items" in diagnosis.summary
    assert "too many items" in diagnosis.html()
