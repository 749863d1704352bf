import polars as pl
from polars.testing import assert_frame_equal

import wearout
from tests.execution.logs import TINY, events, with_strays
from wearout.execution import budget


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
