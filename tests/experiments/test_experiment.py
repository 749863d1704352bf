from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats

import wearout
from tests.diagnosis.feeds import planted, rows, tireless, tiring
from wearout.report.blocks import Chart
from wearout.report.experiment import results


def with_arms(frame, *names):
    return frame.with_columns(arm=(pl.col("user_id") % len(names)).replace_strict(dict(enumerate(names))))


@pytest.fixture(scope="module")
def trial():
    feeds = (
        planted(tiring).filter(pl.col("user_id") % 2 == 0),
        planted(tireless).filter(pl.col("user_id") % 2 == 1),
    )
    return with_arms(pl.concat(feeds), "control", "best").with_columns(dwell=pl.when("clicked").then(30))


def test_a_better_arm_wins_by_welchs_test_on_users(trial):
    result = wearout.abtest(trial)
    plays = [
        trial.filter(arm=arm).group_by("user_id").agg(pl.sum("clicked"))["clicked"] for arm in result.arms
    ]
    welch, change = stats.ttest_ind(*reversed(plays), equal_var=False), result.arms["best"].changes["plays"]
    assert result.control == "control" and result.sizes_as_planned
    assert change.p_value == pytest.approx(welch.pvalue) and change.significant
    assert (change.difference.low, change.difference.high) == pytest.approx(welch.confidence_interval())
    assert result.arms["best"].metrics["usage"].value == pytest.approx(30 * plays[1].mean())
    assert "'best' gets more clicks than 'control'" in result.summary
    assert [line.name for line in result.fatigue_curve.lines] == ["best", "control"]


def test_identical_arms_differ_about_one_time_in_twenty():
    log, random = wearout.read_log(with_arms(planted(tiring, users=300), "a", "b")), np.random.default_rng(0)
    draws = (random.integers(0, 2, 300, np.int32)[log.user.codes] for _ in range(100))
    tests = (wearout.abtest(replace(log, optional={"arm": replace(log.arm, codes=codes)})) for codes in draws)
    assert (
        0.01
        < pl.Series([c.significant for test in tests for c in test.arms["b"].changes.values()]).mean()
        < 0.1
    )


def test_sizes_are_checked_against_the_plan(trial):
    uneven = with_arms(trial, "a", "a", "b")
    assert "do not trust" in wearout.abtest(uneven).summary
    assert wearout.abtest(uneven, planned={"a": 2, "b": 1}).sizes_as_planned


def test_a_user_counts_in_their_first_arm_and_rows_without_one_are_left_out():
    events = [(user, "x", minute, 1) for user in range(7) for minute in (0, 1)]
    result = wearout.abtest(rows(*events, arm=["b", "a", None, "a", None, None, *"aabbbbaa"]))
    assert (result.users_in_several_arms, result.users_without_arm) == (1, 1)
    assert [(arm.users, arm.metrics["plays"].value) for arm in result.arms.values()] == [(3, 5 / 3), (3, 2)]
    assert "too few users" in result.summary


@pytest.mark.filterwarnings("error")
def test_arms_without_a_click_get_a_report(trial):
    result = wearout.abtest(trial.with_columns(clicked=False))
    assert "No arm clearly differs" in result.html() and "NaN" not in result.to_json()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda frame: frame.drop("arm"), {}, "no 'arm' column"),
        (lambda frame: frame.filter(arm="best"), {}, "has 1: best"),
        (lambda frame: frame.with_columns(arm="user_id"), {}, "2 to 20 arms"),
        (
            lambda frame: frame.with_columns(arm=pl.col("timestamp") % 2),
            {},
            "users were not what was randomised",
        ),
        (lambda frame: frame, {"control": "old"}, "no arm 'old'"),
        (lambda frame: frame, {"planned": {"best": 1}}, "each arm"),
    ],
)
def test_what_is_no_experiment_is_refused(trial, change, options, message):
    with pytest.raises(wearout.InputError, match=message):
        wearout.abtest(change(trial), **options)


def test_the_headline_names_every_arm_that_clearly_differs():
    events = [
        (user, item, item, item < 2 + user % 3 * 3 + user % 2) for user in range(60) for item in range(9)
    ]
    frame = with_arms(rows(*events), "a", "b", "c")
    assert wearout.abtest(frame).summary.startswith("'b' and 'c' get more clicks than 'a'.")
    assert wearout.abtest(frame, control="c").summary.startswith("'a' and 'b' get fewer clicks than 'c'.")


def test_an_arm_keeps_its_place_and_so_its_colour_in_both_charts(trial):
    blocks = results(wearout.abtest(with_arms(trial, "a", "b", "c"), control="b"))
    orders = [[s.name for s in next(iter(b.views.values()))] for b in blocks if isinstance(b, Chart)]
    assert orders == [["a", "c"], ["a", "c", "b"]]


def test_the_figure_asks_only_for_the_column_that_is_missing(trial):
    assert wearout.abtest(trial.drop("category")).fatigue_curve.missing == ("category",)
    assert wearout.abtest(trial.filter("clicked").drop("clicked")).fatigue_curve.missing == ("clicked",)


def test_a_bot_in_one_arm_changes_no_result(trial):
    bot = trial.with_columns(user_id=pl.lit(-2, pl.Int64), arm=pl.lit("control"), clicked=True)
    bot = bot.unique(["item_id", "timestamp"])
    alone, with_bot = wearout.abtest(trial), wearout.abtest(pl.concat([trial, bot]))
    assert with_bot.arms == alone.arms and with_bot.users_without_arm == 0
    assert f"Left out: 1 user with {len(bot):,} rows" in with_bot.html()


def test_a_simulated_log_is_labelled_wherever_it_came_from(trial, tmp_path):
    wearout.simulate(rows=5000, arms=True).frame.write_csv(path := tmp_path / "feed.csv")
    label = "<mark>Simulated data</mark>"
    assert label in wearout.abtest(path).html() and label in wearout.diagnose(path).html()
    assert label not in wearout.abtest(trial).html()


def test_arms_whose_names_shorten_alike_each_keep_their_results(trial):
    names = [f"{'x' * 50}{number}{'x' * 50}" for number in range(3)]
    assert wearout.abtest(with_arms(trial, *names)).summary.count("Clicks per user in") == 2
