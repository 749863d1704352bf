import json
import sys
import tomllib

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.evaluation.logs_and_rankers import feed, fits, killed_after  # noqa: F401

# ruff: noqa: F811

pytest.importorskip("optuna")


@pytest.fixture
def log(tmp_path):
    feed().write_parquet(tmp_path / "feed.parquet")
    return tmp_path / "feed.parquet"


def test_the_best_settings_go_straight_into_compare_and_train(command, log, tmp_path):
    out, groups = tmp_path / "tuned", "far.groups=ctr,item;ctr,temporal"
    options = ("--model", "ctr,far", "--trials", 4, "--set", "trees=5", "--vary", groups)
    assert command("tune", log, *options, "--out", out)[0] == 0
    best = tomllib.loads((out / "best.toml").read_text())
    winner = (
        pl.read_csv(out / "trials.csv").filter(model="far").sort("mrr", descending=True, maintain_order=True)
    )
    assert best["far"]["learning_rate"] == winner["learning_rate"][0] and best["far"]["trees"] == 5
    command(
        "compare", log, "--models", "ctr,far", "--config", out / "best.toml", "--out", tmp_path / "compared"
    )
    used = json.loads((tmp_path / "compared" / "results.json").read_bytes())["models"]
    assert all(used[name]["settings"][key] == value for name in best for key, value in best[name].items())
    assert (
        command("train", log, "--model", "far", "--config", out / "far.toml", "--out", tmp_path / "m")[0] == 0
    )


def test_after_kill_9_it_ends_as_an_unbroken_search_does(command, log, tmp_path, fits):
    arguments = ("tune", log, "--model", "noisy", "--trials", 15, "--out")
    killed_after(12, *arguments, tmp_path / "resumed")  # Past Optuna's ten random trials.
    assert command(*arguments, tmp_path / "resumed")[0] == 0 and len(fits) <= 3
    command(*arguments, tmp_path / "unbroken")
    resumed, unbroken = (pl.read_csv(tmp_path / name / "trials.csv") for name in ("resumed", "unbroken"))
    assert_frame_equal(resumed.drop("seconds"), unbroken.drop("seconds"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["feed.parquet", "resumed", "unbroken"]


def test_without_optuna_the_extra_is_named(command, log, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    status, _, error = command("tune", log, "--model", "far", "--out", tmp_path / "out")
    assert status == 2 and 'pip install "wearout[tune]"' in error
