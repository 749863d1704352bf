import json

import polars as pl
import pytest

from tests.diagnosis.feeds import planted, tiring


@pytest.fixture
def log(tmp_path):
    arm = pl.when(pl.col("user_id") % 4 == 0).then(pl.lit("new")).otherwise(pl.lit("old"))
    planted(tiring, users=200).with_columns(arm=arm).write_csv(tmp_path / "log.csv")
    return tmp_path / "log.csv"


def test_abtest_takes_the_control_and_the_plan(command, log, tmp_path):
    plan = ("--planned", "old=75%", "--planned", "new=25%")
    status, output, _ = command("abtest", log, "--control", "old", *plan, "--out", tmp_path / "out")
    written = json.loads((tmp_path / "out" / "abtest.json").read_text())
    assert status == 0 and "No arm clearly differs from 'old'" in output
    assert written["sizes_as_planned"] and "concentration" in written["arms"]["new"]["changes"]
    assert (tmp_path / "out" / "report.html").is_file()


def test_a_share_that_is_no_number_is_refused(command, log, tmp_path):
    status, _, errors = command("abtest", log, "--planned", "old=most", "--out", tmp_path / "out")
    assert status == 2 and "'most'" in errors


def test_abtest_counts_the_assignments_and_says_how_many_users_it_needs(command, log, tmp_path):
    users = pl.DataFrame({"user_id": range(400), "arm": ["new", "old", "old", "old"] * 100})
    users.write_csv(tmp_path / "arms.csv")
    options = ("--assignments", tmp_path / "arms.csv", "--planned", "old=3", "--planned", "new=1")
    status, output, _ = command("abtest", log, *options, "--effect", "2%", "--out", tmp_path / "out")
    written = json.loads((tmp_path / "out" / "abtest.json").read_text())
    assert status == 0 and [arm["users"] for arm in written["arms"].values()] == [100, 300]
    assert written["power"]["effect"] == 0.02 and written["power"]["more_users"] > 0
    assert "too small to find a change of 2%" in output
    assert all(sentence in output for sentence in written["advice"].values())
