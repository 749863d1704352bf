"""The main job, and the commands that make up its steps."""

import json
import subprocess
import sys

import polars as pl
import pytest

import wearout


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("feed") / "log.csv"
    feed = wearout.simulate(rows=60_000, seed=6, ranker="personalised", item_strength=0.4, click_rate=0.2)
    feed.frame.write_csv(path)
    return path


def outputs(folder):
    return [json.loads((folder / name).read_text()) for name in ("diagnosis.json", "results.json")]


def test_run_gives_a_verdict_a_comparison_and_a_model_that_ranks(command, log, tmp_path):
    status, printed, _ = command("run", log, "--out", tmp_path / "out")
    diagnosis, results = outputs(tmp_path / "out")
    assert status == 0
    assert diagnosis["item_fatigue"]["verdict"] == "fatigue"
    assert results["conclusion"] in printed
    assert results["models"][results["chosen"]]["metrics"]["mrr"] > results["models"]["ctr"]["metrics"]["mrr"]
    assert list(results["models"]) == ["upstream", "ctr", "far-plus", "far-plus without fatigue"]
    assert (results["baseline"], results["beats_baseline"]) == ("upstream", True)
    assert (
        f"{results['expected_change']['value']:.1%} more clicks" in printed and results["covers"] in printed
    )
    assert f"wearout serve {tmp_path / 'out/model'}" in printed and "MRR" not in printed
    assert "Add --history LOG" in printed
    blind = results["models"]["far-plus without fatigue"]
    lead = results["models"][results["chosen"]]["metrics"]["mrr"] - blind["metrics"]["mrr"]
    assert results["fatigue_gain"]["difference"]["value"] == pytest.approx(lead)
    assert sum(results["importance"].values()) == pytest.approx(1)
    assert "simulated" not in printed

    assert (
        command("rank", tmp_path / "out/model", log, "--history", log, "--out", tmp_path / "ranked.csv")[0]
        == 0
    )
    ranked = pl.read_csv(tmp_path / "ranked.csv")
    assert ranked["item_id"].equals(pl.read_csv(log)["item_id"])
    assert (
        ranked["score"].to_list() == wearout.load(tmp_path / "out").rank(log, history=log)["score"].to_list()
    )


@pytest.mark.parametrize("rows", [25, 400])
def test_a_log_with_too_few_clicks_says_so(command, log, tmp_path, rows):
    pl.read_csv(log).head(rows).write_csv(tmp_path / "few.csv")
    status, printed, _ = command("run", tmp_path / "few.csv", "--out", tmp_path / "out")
    assert (status, outputs(tmp_path / "out")[0]["item_fatigue"]["verdict"]) == (0, "too little data")
    assert "too few clicks to tell" in printed and "Keep production" in printed
    assert "wearout serve" not in printed and wearout.load(tmp_path / "out/model")


@pytest.mark.parametrize(
    ("name", "format_name", "metric"), [("kuairand", "kuairand", "auc"), ("ranklens", "metarank", "mrr")]
)
def test_far_is_not_below_ctr_on_real_logs(dataset, name, format_name, metric):
    models = wearout.compare(wearout.read_log(dataset(name), format=format_name), "ctr,far").models
    assert models["far"].metrics[metric] >= models["ctr"].metrics[metric]


def test_the_demo_says_that_it_is_simulated(command, tmp_path, monkeypatch):
    monkeypatch.setattr("wearout.cli.demo._ROWS", 20_000)
    status, printed, _ = command("demo", "--out", tmp_path / "demo")
    assert status == 0
    assert "simulated" in printed
    assert "simulated" in (tmp_path / "demo/report.html").read_text(encoding="utf-8").lower()


def test_settings_come_from_a_file_and_the_command_line(command, log, tmp_path):
    (tmp_path / "far.toml").write_text("leaves = 5\n[far]\ntrees = 3\n")
    settings = ("--config", tmp_path / "far.toml", "--set", "leaves=4", "--set", "groups=ctr,item")
    assert command("train", log, "--model", "far", "--out", tmp_path / "model", *settings)[0] == 0
    found = wearout.load(tmp_path / "model").ranker.settings
    assert (found.trees, found.leaves, found.groups) == (3, 4, ("ctr", "item"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "fra"), "Did you mean 'far'"),
        (("--model", "far", "--set", "tres=5"), "Did you mean 'trees'"),
        (("--model", "far", "--set", "trees=many"), "trees='many'"),
        (("--set", "trees"), "KEY=VALUE"),
        (("--config", "absent.toml"), "absent.toml"),
        (("--time-budget", "-1"), "time_budget"),
    ],
)
def test_bad_options_exit_with_2_and_write_nothing(command, log, tmp_path, options, message):
    status, _, errors = command("train", log, "--out", tmp_path / "model", *options)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in errors


def test_features_are_written_as_csv_or_parquet(command, log, tmp_path):
    for name in ("features.csv", "features.parquet"):
        assert command("features", log, "--out", tmp_path / name)[0] == 0
    expected = wearout.fatigue_features(log)
    assert pl.read_parquet(tmp_path / "features.parquet").equals(expected)
    assert (
        pl.read_csv(tmp_path / "features.csv")["views_before"].to_list() == expected["views_before"].to_list()
    )


def test_help_imports_nothing_heavy():
    code = "import sys, atexit, wearout.cli; atexit.register(lambda: print(*sys.modules)); wearout.cli.main()"
    imported = set(subprocess.check_output([sys.executable, "-c", code, "--help"], text=True).split())
    assert "typer" in imported
    assert not imported & {"numpy", "polars", "numba", "lightgbm", "torch", "plotly", "pydantic", "scipy"}


def test_a_log_without_clicks_leaves_no_model_for_a_server_to_pick_up(command, tmp_path):
    rows = "".join(f"u{n % 5},i{n % 7},{1_700_000_000 + 60 * n},0\n" for n in range(100))
    (tmp_path / "log.csv").write_text("user_id,item_id,timestamp,clicked\n" + rows)
    status, _, said = command("run", tmp_path / "log.csv", "--out", tmp_path / "out")
    assert status == 2
    assert "no clicks to learn from" in said
    assert not (tmp_path / "out").exists()
