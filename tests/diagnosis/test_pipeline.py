import json

import numpy as np
import polars as pl
import pytest

import wearout
from tests.diagnosis.feeds import planted, rows, tiring
from wearout.diagnosis.click_model import model
from wearout.diagnosis.log_counts import LogColumns
from wearout.diagnosis.pipeline import examine, examine_buckets
from wearout.diagnosis.results import plain
from wearout.features.sweep import RETENTION
from wearout.runtime.partitions import MemoryPartitions


def leaves(value, path=""):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, f"{path}/{key}")
    else:
        yield path, value


def points(diagnosis, analysis, line="All users"):
    found = next(
        each for each in diagnosis.analyses[analysis].lines if (each.name, each.user_group) == (line, "all")
    )
    return {point.x: (point.rows, point.mean.value) for point in found.points}


def test_buckets_read_apart_give_the_same_findings(monkeypatch):
    monkeypatch.setattr(model, "_SAMPLE", np.array([45_000, 1, 1, 1]))
    frame = wearout.simulate(
        rows=60_000, ranker="personalised", withdraw_clicked=True, item_strength=0.5
    ).frame
    whole = wearout.read_log(frame, groups=["author"])
    parts = [wearout.read_log(frame.filter(pl.col("user_id") % 5 == i), groups=["author"]) for i in range(5)]
    buckets = MemoryPartitions.of([*parts, whole.take(slice(0))])
    together = dict(leaves(plain(examine(whole))))
    assert together["/item_fatigue/verdict"] == "confounded"
    apart = dict(leaves(plain(examine_buckets(buckets, LogColumns.of(whole), RETENTION))))
    assert apart.keys() == together.keys()
    for path, value in together.items():
        assert apart[path] == (pytest.approx(value, rel=1e-6) if isinstance(value, float) else value), path


@pytest.mark.parametrize("days", [28, 0.1])
def test_earlier_views_are_the_views_before_feature(days):
    frame = planted(tiring, users=100)
    features = wearout.fatigue_features(frame, retention_days=days).with_columns(frame["clicked"])
    found = points(wearout.diagnose(frame, retention_days=days), "item_views")
    for views in range(4):
        clicked = features.filter(views_before=views)["clicked"]
        assert found[str(views)] == (len(clicked), pytest.approx(clicked.mean()))


def test_raw_curves_of_a_tiny_log_are_exact():
    events = [
        ("u", "a", 0, 1),
        ("u", "b", 0, 0),
        ("u", "b", 5, 0),
        ("u", "a", 5, 1),
        ("u", "a", 200, 0),
        ("u", "c", 200, 1),
    ]
    diagnosis = wearout.diagnose(rows(*events, position=[1, 2] * 3, category=list("xyyxxx")))
    assert points(diagnosis, "item_clicks", "In a row") == {"0": (4, 0.5), "1": (1, 1), "2": (1, 0)}
    assert points(diagnosis, "time_since_last_view", "Clicked last time") == {
        "under 10 min": (1, 1),
        "2-6 h": (1, 0),
    }
    assert points(diagnosis, "overlap_by_gap") == {"under 10 min": (2, 1), "2-6 h": (2, 0.5)}
    assert points(diagnosis, "overlap") == {"40-60%": (2, 0.5), "80-100%": (2, 0.5)}
    assert points(diagnosis, "previous_position_when_first") == {"2": (1, 0)}
    assert points(diagnosis, "first_and_second_position", "Now at 2") == {"1": (1, 1)}
    assert points(diagnosis, "diversity") == {"1": (2, 0.5), "2": (4, 0.5)}
    assert points(diagnosis, "category_against_neighbours", "Its neighbours") == {
        "0": (3, 2 / 3),
        "1": (1, 0),
    }
    assert points(diagnosis, "recent_views", "Last 10 min") == {"0": (4, 0.5), "1": (2, 0.5)}
    assert diagnosis.analyses["gender"].missing == ("gender",)
    assert (diagnosis.metrics.repeat_rate.value, diagnosis.metrics.concentration.value) == (0.5, 4)


def test_raw_intervals_count_users_not_rows():
    events = [(user, item, item, user % 2) for user in range(20) for item in range(100)]
    (point,) = wearout.diagnose(rows(*events)).analyses["item_views"].lines[0].points
    assert point.mean.low < 0.3 and point.mean.high > 0.7


def test_a_log_of_clicks_gets_runs_and_repeats_but_no_verdict():
    frame = rows(
        *[("u", item, minute, 1) for minute, item in enumerate("abacd")], category=list("xxxyx")
    ).drop("clicked")
    diagnosis = wearout.diagnose(frame)
    assert diagnosis.item_fatigue.verdict is None and "clicks only" in diagnosis.summary
    assert points(diagnosis, "repeat_consumption") == {"0": (4, 0.25), "1": (1, 0)}
    assert points(diagnosis, "category_runs") == {"1": (2, 0.5), "2": (1, 1), "3": (1, 0)}
    assert diagnosis.analyses["item_views"].missing == ("clicked",)


@pytest.mark.parametrize("clicks", [False, True])
def test_one_bot_changes_no_finding(clicks):
    frame = planted(tiring, users=300)
    bot = frame.with_columns(user_id=pl.lit(-1, pl.Int64), clicked=clicks).unique(["item_id", "timestamp"])
    alone, with_bot = wearout.diagnose(frame), wearout.diagnose(pl.concat([frame, bot]))
    assert (alone.log.outsized_users, with_bot.log.outsized_users) == (0, 1)
    assert with_bot.item_fatigue.verdict == "fatigue"
    assert with_bot.item_fatigue.high == pytest.approx(alone.item_fatigue.high)
    assert f"Left out: 1 user with {len(bot):,} rows" in with_bot.html()


def changed(**columns):
    return lambda frame: frame.with_columns(**columns)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "verdicts"),
    [
        pytest.param(lambda frame: frame.head(1), ["too little data"], id="one row"),
        pytest.param(changed(user_id=1), ["too little data"], id="one user"),
        pytest.param(changed(user_id=pl.col("user_id") % 3), ["too little data"], id="three users"),
        pytest.param(changed(clicked=False), ["too little data"], id="no clicks"),
        pytest.param(changed(clicked=pl.int_range(pl.len()) == 9), ["too little data"], id="one click"),
        pytest.param(changed(clicked=True), [None], id="all clicked"),
        pytest.param(
            lambda frame: frame.unique(["user_id", "item_id"]), ["too little data"], id="no repeats"
        ),
        pytest.param(changed(item_id=pl.int_range(pl.len())), ["too little data"], id="every item once"),
        pytest.param(changed(timestamp=1_700_000_000), ["too little data"], id="one time"),
        pytest.param(changed(item_id=1), ["none", "too little data"], id="one item"),
        pytest.param(
            lambda frame: frame.filter(position=1), ["fatigue", "too little data"], id="lists of one"
        ),
        pytest.param(lambda frame: frame.drop("position", "category"), ["fatigue"], id="bare"),
        pytest.param(
            changed(category=pl.lit(None, pl.String), position=pl.lit(None, pl.Int64)),
            ["fatigue"],
            id="empty columns",
        ),
        pytest.param(
            changed(category=pl.when(pl.col("item_id") % 2 == 0).then(1), base_score=-1.5),
            ["fatigue"],
            id="gaps",
        ),
        pytest.param(
            changed(position=pl.int_range(pl.len()) * 1000),
            ["fatigue", "too little data"],
            id="odd positions",
        ),
        pytest.param(
            changed(timestamp=pl.col("timestamp") + pl.col("user_id") * 10**7), ["fatigue"], id="a century"
        ),
        pytest.param(
            changed(clicked=pl.col("clicked") & pl.struct("user_id", "item_id").is_first_distinct()),
            ["fatigue"],
            id="no repeat clicked",
        ),
        pytest.param(
            changed(clicked=pl.col("clicked") & ~pl.struct("user_id", "item_id").is_first_distinct()),
            ["too little data"],
            id="only repeats clicked",
        ),
    ],
)
def test_a_degenerate_log_gets_a_sound_report(change, verdicts, caplog):
    diagnosis = wearout.diagnose(change(planted(tiring, users=300)))
    found = json.loads(diagnosis.to_json())["item_fatigue"]
    assert found["verdict"] in verdicts
    curves = np.array([found[name] for name in ("views", "raw", "low", "adjusted", "high")], float)
    assert np.isfinite(curves).all() and (np.diff(curves[2:], axis=0) >= 0).all()
    assert "nan" not in diagnosis.html().split("<footer>")[0].lower()
    assert "stopped" not in caplog.text


def test_ranklens_shows_its_position_bias(dataset):
    diagnosis = wearout.diagnose(dataset("ranklens") / "events.jsonl.gz", format="metarank")
    line = diagnosis.analyses["position"].lines[0]
    assert line.points[0].mean.above(line.points[15].mean) and diagnosis.position_bias.high[15] < 0.85
    assert diagnosis.item_fatigue.verdict == "none"


def test_ebnerd_shows_strong_fatigue(dataset):
    found = wearout.diagnose(dataset("ebnerd"), format="ebnerd").item_fatigue
    assert found.verdict == "fatigue" and found.pooled.high < 0.65


def test_kuairand_lists_no_item_on_a_handful_of_repeats(dataset):
    diagnosis = wearout.diagnose(dataset("kuairand"), format="kuairand")
    assert diagnosis.item_fatigue.pooled.high > 1 and diagnosis.fastest_wearing.items == ()
