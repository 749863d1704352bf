import json
import shlex

import polars as pl
import pytest

import wearout
from tests.diagnosis.feeds import planted, tiring
from wearout.api.diagnose import fatigue_metrics


@pytest.fixture(scope="module")
def frame():
    return planted(tiring, users=500)


def test_diagnose_writes_the_report_and_every_number(command, frame, tmp_path):
    frame.write_csv(tmp_path / "log.csv")
    status, output, _ = command("diagnose", tmp_path / "log.csv", "--out", tmp_path / "out")
    written = json.loads((tmp_path / "out" / "diagnosis.json").read_text())
    assert status == 0 and "Users tire of repeats." in output
    assert written == json.loads(wearout.diagnose(frame.sample(fraction=1, shuffle=True, seed=0)).to_json())
    assert {"verdict", "views", "raw", "adjusted", "low", "high"} <= written["item_fatigue"].keys()
    assert "What to do now" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_the_command_that_tries_a_ranker_can_be_run_as_printed(command, frame, tmp_path, monkeypatch):
    monkeypatch.setattr("wearout.report.questions.decision.Decision.uses_rules", False)
    log, out = tmp_path / "my log.csv", tmp_path / "out"
    frame.rename({"user_id": "who"}).with_columns(side=pl.col("who") % 2).write_csv(log)
    options = ("--column", "user_id=who", "--by", "side", "--skip-bad-rows")
    _, output, _ = command("diagnose", log, *options, "--retention-days", 14, "--out", out)
    _, *words = shlex.split(output.partition("Next:")[2])
    assert words == ["run", str(log), *options, "--set", "retention_days=14", "--out", str(out)]
    assert "LOG" not in output and "my log" not in (out / "report.html").read_text(encoding="utf-8")
    assert command(*words)[0] == 0
    assert json.loads((out / "diagnosis.json").read_text())["log"]["retention_days"] == 14


def test_the_top_of_ranked_lists_gets_its_fatigue_metrics(command, frame, tmp_path):
    log, ranked = tmp_path / "log.parquet", tmp_path / "ranked.csv"
    frame.with_columns(base_score=0.5).write_parquet(log)
    assert command("train", log, "--model", "ctr", "--out", tmp_path / "model")[0] == 0
    assert command("rank", tmp_path / "model", log, "--history", log, "--out", ranked)[0] == 0
    assert command("diagnose", log, "--ranked", ranked, "--top", 2, "--out", tmp_path / "out")[0] == 0
    written = json.loads((tmp_path / "out" / "diagnosis.json").read_text())["ranked_metrics"]
    views = wearout.fatigue_features(frame)["views_before"].filter(pl.read_csv(ranked)["rank"] <= 2)
    assert (written["rows"], written["repeat_rate"]["value"]) == (
        len(views),
        pytest.approx((views > 0).mean()),
    )


def test_lists_that_put_unseen_items_first_lose_fewer_clicks(frame):
    views = wearout.fatigue_features(frame)["views_before"]
    fresh, stale = (
        fatigue_metrics(
            frame,
            frame.with_columns(key=key).with_columns(
                rank=pl.col("key").rank("ordinal").over("user_id", "timestamp")
            ),
            top=1,
        )
        for key in (views.cast(int), -views.cast(int))
    )
    assert fresh.clicks_lost.value < 0.08 < 0.15 < stale.clicks_lost.value
    assert fresh.concentration and fresh.categories_clicked is None


def test_a_ranked_file_without_ranks_is_refused(command, frame, tmp_path):
    log = tmp_path / "log.csv"
    frame.write_csv(log)
    status, _, errors = command("diagnose", log, "--ranked", log, "--out", tmp_path / "out")
    assert status == 2 and "rank" in errors and not (tmp_path / "out").exists()
