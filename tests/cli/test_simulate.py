import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import wearout
from wearout.api.trial import trial
from wearout.io.read import read_log
from wearout.policies.policy import Policy
from wearout.simulation import scenario
from wearout.simulation.feed import simulate
from wearout.simulation.loop import Arm


def test_it_writes_the_feed_in_blocks_and_says_that_it_is_simulated(command, tmp_path, monkeypatch):
    monkeypatch.setattr(scenario, "BLOCK_ROWS", 1000)
    out = tmp_path / "feed.parquet"
    status, printed, _ = command(
        "simulate", "--out", out, "--rows", 9000, "--seed", 3, "--set", "fatigue=false"
    )
    expected = simulate(rows=9000, seed=3, fatigue=False).frame
    assert status == 0 and f"{len(expected):,} simulated rows" in printed
    assert_frame_equal(pl.read_parquet(out), expected)
    assert json.loads(pl.read_parquet_metadata(out)["wearout.simulated"])["seed"] == 3


@pytest.mark.parametrize("name", ["feed.csv", "feed.csv.gz", "feed.parquet"])
def test_its_files_read_back_as_the_same_log(command, tmp_path, name):
    assert command("simulate", "--out", tmp_path / name, "--rows", 2000)[0] == 0
    read, expected = read_log(tmp_path / name, groups=["author"]), simulate(rows=2000).log
    assert read.columns == expected.columns
    for column in ("time", "click_time", "position", "published", "dwell"):
        np.testing.assert_array_equal(getattr(read, column), getattr(expected, column))


def test_flags_overrule_the_config_file_only_where_given(command, tmp_path):
    (tmp_path / "feed.toml").write_text("rows = 50000\nseed = 5\nlist_length = 2\n")
    out = tmp_path / "feed.parquet"
    command("simulate", "--out", out, "--config", tmp_path / "feed.toml", "--rows", 1000)
    assert_frame_equal(pl.read_parquet(out), simulate(rows=1000, seed=5, list_length=2).frame)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [("a.xlsx", [], ".parquet"), ("a.csv", ["--rows", 0], "rows"), ("a.csv", ["--set", "rankr=x"], "ranker")],
)
def test_bad_input_is_refused_and_nothing_is_written(command, tmp_path, name, options, words):
    status, _, error = command("simulate", "--out", tmp_path / name, *options)
    assert status == 2 and words in error and not any(tmp_path.iterdir())


def test_a_trial_of_saved_models_writes_its_log_and_report_as_python_does(command, tmp_path):
    model, out, report = tmp_path / "rate=1", tmp_path / "report" / "trial.parquet", tmp_path / "report"
    wearout.train(simulate(rows=4000, seed=2).log, "ctr").save(model)
    status, printed, _ = command(
        *("simulate", "--out", out, "--report", report, "--rows", 4000, "--seed", 2, "--trial-days", 3),
        *("--model", "upstream", "--model", model, "--model", f"v1.2={model}"),
        *("--policy", "v1.2.cap=2", "--policy", "v1.2.cap_minutes=600"),
    )
    arms = {"upstream": "upstream", "rate=1": model, "v1.2": Arm(model, Policy(2, 600))}
    expected = trial(arms, 3, rows=4000, seed=2)
    assert status == 0 and "In this simulation" in printed and "v1.2" in printed
    assert_frame_equal(pl.read_parquet(out), expected.frame)
    assert "wearout.simulated" in pl.read_parquet_metadata(out)
    results = json.loads((report / "trial.json").read_text())
    assert results["simulated"] and results["arms"]["v1.2"]["metrics"] == expected.arms["v1.2"].metrics
    assert "Simulated data" in (report / "report.html").read_text(encoding="utf-8")
    assert set(wearout.abtest(out).arms) == set(arms)


def test_a_policy_file_alone_is_tried_against_the_feeds_own_order(command, tmp_path):
    (tmp_path / "p.toml").write_text(Policy(cap=1).to_toml())
    feed = ("--rows", 4000, "--trial-days", 2, "--out")
    assert command("simulate", "--policy", tmp_path / "p.toml", *feed, tmp_path / "a.csv")[0] == 0
    named = ("--model", "policy=upstream", "--policy", f"policy={tmp_path / 'p.toml'}")
    assert command("simulate", *named, *feed, tmp_path / "b.csv")[0] == 0
    expected = trial({"policy": Arm("upstream", Policy(cap=1))}, 2, rows=4000).frame["item_id"].to_list()
    assert [pl.read_csv(tmp_path / name)["item_id"].to_list() for name in ("a.csv", "b.csv")] == [
        expected
    ] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--report", "report"], "--model DIR"),
        (["--model", "nowhere"], "not a saved model"),
        (["--model", "oracle", "--model", "oracle"], "Two arms are called 'oracle'"),
        (["--model", "oracle", "--policy", "cap=2"], "the arms are: oracle"),
        (["--model", "oracle", "--policy", "oracle.cpa=2"], "Did you mean 'cap'"),
        (["--model", "oracle", "--policy", "oracle.cap=two"], "cap='two'"),
        (["--model", "oracle", "--policy", "oracle.cap=0"], "at least 1"),
        (["--model", "oracle", "--set", "arms=true"], "its own arms"),
    ],
)
def test_a_bad_trial_is_refused_and_nothing_is_written(command, tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    status, _, error = command("simulate", "--out", "trial.csv", *options)
    assert status == 2 and words in " ".join(error.split()) and not any(tmp_path.iterdir())
