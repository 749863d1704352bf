"""A spilled log gives the answers of the same log in memory."""

import gzip
import json
import logging

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import wearout
from tests.execution.logs import TINY, assert_same_diagnosis, events, feed, skewed, tiring_app
from wearout.execution import budget
from wearout.policies.policy import Policy


@pytest.fixture(scope="module")
def log():
    return feed()


@pytest.fixture(scope="module")
def model(log):
    return wearout.train(log, "far-plus", trees=10, patience=0, debias=False)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch, caplog):
    """Several runs, and two threads. Every test here must really spill."""
    monkeypatch.setattr(budget, "_FEWEST_ROWS", 1500)
    monkeypatch.setattr(budget.Budget, "workers", 2)
    caplog.set_level(logging.INFO, "wearout")
    yield
    assert any("buckets of users" in record.getMessage() for record in caplog.get_records("call"))


def assert_identical(found, expected):
    assert_frame_equal(found, expected, check_exact=True)


@pytest.mark.parametrize("retention_days", [28, 0.7])
def test_features_are_identical(log, model, retention_days):
    options = {"model": model, "retention_days": retention_days}
    assert_identical(
        wearout.fatigue_features(log, memory=TINY, **options), wearout.fatigue_features(log, **options)
    )


@pytest.mark.parametrize("options", [{}, {"ties": "file-order"}, {"columns": {"event": ""}}])
def test_features_of_events_without_lists_are_identical(options):
    spilled = wearout.fatigue_features(events(), memory=TINY, **options)
    assert_identical(spilled, wearout.fatigue_features(events(), **options))


def test_buckets_may_be_empty():
    assert_identical(
        wearout.fatigue_features(events(users=1), memory=TINY), wearout.fatigue_features(events(users=1))
    )


def test_a_log_that_is_read_already_can_be_spilled():
    read = wearout.read_log(events())
    assert_identical(wearout.fatigue_features(read, memory=TINY), wearout.fatigue_features(read))


def test_files_that_differ_in_types_and_side_tables_are_joined_alike(tmp_path):
    numbers = events().with_columns(
        pl.col("user_id").str.strip_prefix("u").cast(pl.Int32), category=pl.lit(7)
    )
    numbers.write_parquet(tmp_path / "a.parquet")
    numbers.with_columns(pl.col("timestamp") + 5, pl.col("user_id").cast(pl.String)).drop(
        "category"
    ).write_parquet(tmp_path / "b.parquet")
    sides = {
        "items": pl.DataFrame({"item_id": [f"i{n}" for n in range(2000)], "category": ["x", "y"] * 1000}),
        "users": pl.DataFrame({"user_id": range(30), "age": range(20, 50)}),
    }
    assert_identical(
        wearout.fatigue_features(tmp_path, memory=TINY, **sides), wearout.fatigue_features(tmp_path, **sides)
    )


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.csv.gz"])
def test_the_command_writes_the_same_file(command, log, tmp_path, name):
    log.write_parquet(tmp_path / "log.parquet")
    paths = tmp_path / f"whole-{name}", tmp_path / name
    for path, memory in zip(paths, ("8GB", TINY), strict=True):
        status, printed, _ = command("features", tmp_path / "log.parquet", "--out", path, "--memory", memory)
        assert (status, printed) == (0, f"Wrote {len(log) - 200:,} rows to {path}\n")
    if name.endswith("parquet"):
        assert_identical(*map(pl.read_parquet, paths))
    else:
        whole, spilled = (
            gzip.decompress(p.read_bytes()) if name.endswith("gz") else p.read_bytes() for p in paths
        )
        assert spilled == whole


def test_check_counts_and_says_the_same(command, tmp_path):
    rows = events().with_columns(
        click_time=pl.col("timestamp") - 5, timestamp=pl.col("timestamp").cast(pl.String)
    )
    rows[7, "timestamp"] = "soon"
    rows.write_csv(tmp_path / "log.csv")
    whole, spilled = (
        command("check", tmp_path / "log.csv", "--json", "--skip-bad-rows", "--memory", memory)
        for memory in ("8GB", "100KB")
    )
    assert json.loads(spilled[1]) == json.loads(whole[1])
    assert "precede their impression" in whole[2]
    assert [line for line in spilled[2].splitlines() if "--memory" not in line] == whole[2].splitlines()


def test_the_diagnosis_is_the_same(log, model):
    ranked = model.rank(log.tail(2000), log)
    spilled = wearout.diagnose(log, ranked=ranked, memory=TINY)
    assert spilled.ranked_metrics.rows > 1000
    assert_same_diagnosis(spilled, wearout.diagnose(log, ranked=ranked))


def test_the_diagnosis_of_events_is_the_same():
    assert_same_diagnosis(wearout.diagnose(events(), memory=TINY), wearout.diagnose(events()))


def test_the_diagnosis_of_an_app_is_the_same_with_its_policy(monkeypatch):
    monkeypatch.setattr(budget, "_FEWEST_ROWS", 10_000)
    rows, reading = tiring_app()
    expected = wearout.diagnose(rows, options=reading)
    assert expected.policy.rules and {"surface", "kind", "country"} <= expected.segments.keys()
    assert_same_diagnosis(wearout.diagnose(rows, options=reading, memory=TINY), expected)


def test_scores_and_ranks_are_identical(log, model):
    policy = Policy(cap=2, decay=0.8)
    candidates = log.head(3000).with_columns(
        pl.col("timestamp") + pl.duration(minutes=70), note=pl.lit([1, 2])
    )
    assert_identical(model.rank(candidates, log, policy, memory=TINY), model.rank(candidates, log, policy))


def test_bare_ids_borrow_the_newest_category_from_any_bucket():
    history = events()
    model = wearout.train(history, "far", trees=20, patience=0, leaf_rows=5)
    bare = events(users=60).select("user_id", "item_id", timestamp=pl.col("timestamp") + 3600)
    expected = model.rank(bare, history)
    assert not expected["score"].equals(model.rank(bare.with_columns(category=pl.lit("a")), history)["score"])
    assert_identical(model.rank(bare, history, memory=TINY), expected)
    assert_identical(model.rank(bare, wearout.read_log(history), memory=TINY), expected)
    read = wearout.read_log(history)
    assert_identical(model.rank(read, history, memory=TINY), model.rank(read, history))


def test_a_column_with_few_values_is_not_called_empty(log, model, caplog):
    candidates = log.with_columns(pl.when(pl.int_range(pl.len()) == 250).then("category"))
    model.rank(candidates, log.clear(), memory=TINY)
    assert "no candidate has a value" not in caplog.text


@pytest.mark.parametrize(("name", "users"), [("far", 40), ("ctr", 2)])
def test_recommendations_are_identical(name, users):
    history, items = events(users=users), pl.DataFrame({"item_id": ["new", "i1"], "category": "a"})
    model = wearout.train(
        events(), name, {"trees": 20, "patience": 0, "leaf_rows": 5} if name == "far" else {}
    )
    options = {"k": 300, "skip_clicked": True, "items": items}
    found = model.recommend(history, memory=TINY, **options)
    assert (found["item_id"] == "new").sum() == users
    assert_identical(found, model.recommend(history, **options))


def test_an_ab_test_is_the_same(log):
    trial = log.with_columns(arm=pl.col("user_id") % 2)
    assert_same_diagnosis(wearout.abtest(trial, memory=TINY), wearout.abtest(trial))


def test_either_side_of_a_ranking_may_be_empty(log, model):
    for candidates, history in ((log.clear(), log), (log, log.clear())):
        assert_identical(model.rank(candidates, history, memory=TINY), model.rank(candidates, history))


def test_a_pandas_table_keeps_its_index(log, model):
    table = log.head(500).to_pandas().set_index(np.arange(500)[::-1])
    assert model.rank(table, log, memory=TINY).equals(model.rank(table, log))


def test_what_a_model_needs_is_still_asked_for(log, model):
    with pytest.raises(wearout.InputError, match="'category', which the candidates lack"):
        model.rank(log.drop("category"), log.drop("category"), memory=TINY)


def test_a_user_with_a_million_events_and_an_item_in_every_list_stall_nothing(monkeypatch):
    monkeypatch.setattr(budget, "_FEWEST_ROWS", 300_000)
    frame = skewed()
    found = wearout.fatigue_features(frame, memory="100MB")
    assert found["views_before"].max() == 10_000
    hot = frame.filter(
        (pl.col("item_id") == 0) & (pl.col("timestamp") // 60 < frame["timestamp"][999_999] // 60)
    )
    assert found["ctr"][999_999] == pytest.approx(hot["clicked"].mean())
