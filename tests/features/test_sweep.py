import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.features.reference import reference_fading, reference_features
from wearout.data.labels import Labels
from wearout.data.log import MINUTE, NEVER, Log
from wearout.features.batch import Batch
from wearout.features.far import MEASURED, measure
from wearout.features.items import CLICK_TALLY, view_tallies
from wearout.features.sweep import BASIC, FADING, MAX_EVENTS, RETENTION, exposure

SECOND = MINUTE // 60
# Window edges, a microsecond to either side of them, and few enough values to make ties common.
moments = st.builds(
    lambda minutes, nudge: minutes * MINUTE + nudge,
    st.sampled_from([0, 1, 2, 3, 4, 10, 13, 30, 40, 120, 123, 1440, 1443, 3000]),
    st.sampled_from([0, 0, 0, 1, -1, 30 * SECOND]),
)


@st.composite
def events(draw):
    time = draw(moments)
    delay = draw(st.none() | st.just(0) | moments.map(abs))
    return {
        "user": draw(st.sampled_from("uv")),
        "item": draw(st.sampled_from("abc")),
        "category": draw(st.sampled_from(["x", "y", None])),
        "position": draw(st.sampled_from([0, 1, 2, 7, None])),
        "time": time,
        "click_time": None if delay is None else time + delay,
        "shown": delay is None or draw(st.integers(0, 4)) > 0,
    }


def log_of(rows):
    """A log of exactly these rows: nothing is merged."""

    def labels(name):
        return Labels.encode(pl.Series([row[name] for row in rows], dtype=pl.String))

    log = Log(
        layout="rows",
        user=labels("user"),
        item=labels("item"),
        time=np.array([row["time"] for row in rows], np.int64),
        click_time=np.array([NEVER if r["click_time"] is None else r["click_time"] for r in rows], np.int64),
        shown=np.array([row["shown"] for row in rows], bool),
        optional={
            "position": np.array([row["position"] for row in rows], np.float32),
            "category": labels("category"),
        },
        source_row=np.arange(len(rows)),
    )
    return log.take(np.lexsort((log.time, log.user.codes)))


def assert_equals_reference(history, candidates, retention):
    asked = log_of(candidates)
    measured = measure(Batch.between(log_of(history), asked), retention)
    for values, source in zip(measured, asked.source_row, strict=True):
        expected = reference_features(history, candidates[source], retention)
        expected = {name: np.nan if expected.get(name) is None else expected[name] for name in MEASURED}
        assert dict(zip(MEASURED, values, strict=True)) == pytest.approx(expected, rel=1e-6, nan_ok=True)


retentions = st.sampled_from([3 * MINUTE, 10 * MINUTE, 120 * MINUTE, RETENTION])


@settings(max_examples=250)
@given(st.lists(events(), min_size=8, max_size=40), retentions)
def test_a_logs_own_features_equal_the_reference(rows, retention):
    assert_equals_reference(rows, rows, retention)


@settings(max_examples=150)
@given(st.lists(events(), max_size=40), st.lists(events(), max_size=5), retentions)
def test_the_features_of_other_candidates_equal_the_reference(history, candidates, retention):
    assert_equals_reference(history, candidates, retention)


@settings(max_examples=200)
@given(st.lists(events(), min_size=8, max_size=40), retentions, st.booleans())
def test_fading_counts_equal_the_reference(rows, retention, detailed):
    log = log_of(rows)
    batch = Batch.of(log)
    found = exposure(batch, batch.past.item, batch.candidates.item, retention, detailed=detailed, fading=True)
    for values, source in zip(found[:, -len(FADING) :], log.source_row, strict=True):
        expected = reference_fading(rows, rows[source], retention)
        assert dict(zip(FADING, values, strict=True)) == pytest.approx(expected, abs=6e-5)


@given(st.lists(events(), min_size=8, max_size=40), retentions)
def test_item_tallies_in_each_span_add_up_its_views_and_clicks(rows, retention):
    log, spans = log_of(rows), (120, 10, 1)
    found = Batch.of(log).item_rates(retention, spans).tallies
    showings = log.take(log.shown)
    worth = view_tallies(showings.position)
    for row, now in enumerate(log.time // MINUTE):
        for place, span in enumerate((retention // MINUTE, *spans)):
            minutes = np.arange(now - min(span, retention // MINUTE), now)
            same = showings.item.codes == log.item.codes[row]
            views, clicks = (
                same & np.isin(t // MINUTE, minutes) for t in (showings.time, showings.click_time)
            )
            assert found[row, place].tolist() == (worth[views].sum(0) + clicks.sum() * CLICK_TALLY).tolist()


def one_users_log(time):
    same = Labels.encode(pl.Series(["a"]))[np.zeros(len(time), int)]
    return Log("rows", same, same, time, time + 1, np.ones(len(time), bool), np.arange(len(time)))


def test_a_bot_with_a_million_events_is_seen_up_to_the_limit():
    batch = Batch.of(one_users_log(np.arange(1_000_000) * SECOND))
    found = exposure(batch, batch.past.item, batch.candidates.item)
    expected = np.minimum(np.arange(1_000_000), MAX_EVENTS)
    assert np.array_equal(found[:, BASIC.index("views_before")], expected)
    assert np.array_equal(found[:, BASIC.index("clicks_before")], expected)


def test_simultaneous_events_pass_the_limit_together():
    batch = Batch.of(one_users_log(np.arange(30_000) // 3 * SECOND))
    assert exposure(batch, batch.past.item, batch.candidates.item)[-1, 0] == MAX_EVENTS // 3 * 3


def test_cutting_a_batch_into_parts_changes_nothing():
    random = np.random.default_rng(0)
    rows = [
        {"user": str(u), "item": str(i), "category": str(i % 3), "position": i, "time": t, "shown": True}
        | {"click_time": t + 5 * MINUTE if i % 2 else None}
        for u, i, t in (random.integers(0, [40, 9, 500], (2000, 3)) * [1, 1, MINUTE]).tolist()
    ]
    batch = Batch.of(log_of(rows))
    parts = [measure(part, RETENTION) for _, part in batch.parts(150)]
    assert len(parts) > 5
    np.testing.assert_array_equal(np.concatenate(parts), measure(batch, RETENTION))
