from contextlib import closing

import polars as pl
from polars.testing import assert_frame_equal

import wearout
from tests.execution.logs import TINY, app, assert_same_log, events, with_strays
from tests.serving.probe import AppProbe
from wearout.api.rank import rank
from wearout.execution import budget
from wearout.execution.local.workspace import Source, Workspace
from wearout.execution.options import Resources


def test_stray_timestamps_are_set_aside_in_a_spilled_log_and_its_candidates(monkeypatch, caplog):
    monkeypatch.setattr(budget, "_FEWEST_ROWS", 1500)
    caplog.set_level("INFO", "wearout")
    found = wearout.fatigue_features(with_strays(events()), memory=TINY)
    assert "buckets of users" in caplog.text
    assert "Set aside 3 rows with a timestamp years from the rest." in caplog.messages
    assert_frame_equal(found, wearout.fatigue_features(events()), check_exact=True)

    model, asked = wearout.load("upstream"), events().with_columns(base_score=pl.int_range(pl.len()))
    ranked = model.rank(with_strays(asked), history=events(), memory=TINY)
    assert_frame_equal(ranked, model.rank(asked, history=events()), check_exact=True)


def test_an_app_is_the_same_log_and_gets_the_same_ranks_when_it_is_spilled(monkeypatch):
    monkeypatch.setattr(budget, "_FEWEST_ROWS", 1500)
    (rows, reading), spilled = app(), Resources(memory=TINY)
    log = wearout.read_log(rows, reading)
    with closing(Workspace(spilled)) as space:
        (buckets,) = space.read(budget.CHECKING, Source(rows, reading))
        assert not buckets.is_whole
        assert_same_log(buckets, log)

    # One candidate is a new item, which brings the embedding of an item that its user has seen.
    seen = rows.filter(event="view").tail(1).join(reading.items, on="item_id")
    new = seen.select("user_id", "embedding", item_id=pl.col("item_id") + 10**6)
    asked = pl.concat([rows.select("user_id", "item_id").drop_nulls()[::20], new], how="diagonal")
    asked = asked.with_columns(timestamp=rows["timestamp"].max() + 1, surface=pl.lit("home"))
    policy = wearout.Policy(rules=[wearout.Rule(by="similar", max=1, per="7d")])
    ranked = rank(AppProbe(), asked, rows, policy, reading)
    assert ranked["held_by"][-1] == "rule 1"
    assert_frame_equal(rank(AppProbe(), asked, rows, policy, reading, spilled), ranked)
