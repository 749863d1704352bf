"""Tests whether a feed shows every user the same mix, in which case taste cannot select what repeats.

If it does, two impressions of one user share an item, or a category, just as often as two impressions that
different users had at the same times. A feed that follows taste makes such pairs commoner, and a cap makes
them rarer. The test counts impressions and not clicks, so it is far more precise than a test of clicks.
"""

import numpy as np
import polars as pl
from scipy import sparse

from wearout.data.log import run_offsets
from wearout.diagnosis.click_model.model_rows import ModelRows, smaller_sample
from wearout.diagnosis.exposure import VOLUME
from wearout.diagnosis.plan import Plan
from wearout.runtime.partitions import Partitions
from wearout.runtime.sums import Keyed

_SPANS = 64
"""The log's time is cut into this many spans. A *place* is one span on one surface."""
_LAGS = {0: 0.2, 1: 0.03, 8: 0.02}
"""Pairs are tested in groups that start this many spans apart, so that a cap cannot offset personalisation.
Each group may be off by the given share. The first may be off most, since items turn over within a span."""
_ROWS = 60_000
_FEWEST_PAIRS = 400
"""With fewer pairs in different spans, the test shows nothing."""


def is_impersonal(rows: Partitions[ModelRows], plan: Plan, share: float) -> bool:
    """Whether no user gets more or less than others of any item, category or group.

    `rows` are those of a `sampled` share of the log's users.
    """
    sample = smaller_sample(rows, share, _ROWS).persist()
    return all(_is_shown_evenly(sample, plan, key.name) for key in plan.keys if key.name != VOLUME)


def _is_shown_evenly(sample: Partitions[ModelRows], plan: Plan, key: str) -> bool:
    places = len(plan.segments.surfaces) * _SPANS
    matches, pairs, in_slates, by_value = sample.reduce(lambda rows: _pair_counts(rows, plan, key, places))
    value, place, entries = (column.to_numpy() for column in by_value.table)
    totals = np.bincount(place, entries, places)
    all_matches = _pairs(np.unique(value, return_inverse=True)[1], place, places, entries)
    chance_between_users = (all_matches - matches) / np.maximum(np.outer(totals, totals) - pairs, 1)

    span = np.arange(places) % _SPANS
    group = np.digitize(np.abs(span[:, None] - span), list(_LAGS)).ravel() - 1
    observed, expected = (
        np.bincount(group, counts.ravel()) / 2  # Each pair was counted in both orders.
        for counts in (
            matches - np.diag(in_slates[0]),
            (pairs - np.diag(in_slates[1])) * chance_between_users,
        )
    )
    allowed = np.array(list(_LAGS.values())) * expected + 3 * np.sqrt(expected + 1)
    return bool(expected[1:].sum() >= _FEWEST_PAIRS and (np.abs(observed - expected) <= allowed).all())


def _pair_counts(
    rows: ModelRows, plan: Plan, key: str, places: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Keyed]:
    """Counts of one partition's entries for a key.

    Returns:
        The pairs of one user that share a value, as [place, place]; all pairs of one user, in that shape; the
        pairs of those two kinds within one slate, as [2, place]; and the entries by value and place.
    """
    histories, timeline, (first, last) = rows.histories[key], rows.timeline, plan.span
    span = (timeline.time[histories.rows] - first) // ((last + 10**6 - first) // _SPANS + 1)
    place = rows.surface[histories.rows] * _SPANS + span
    history, slate = histories.spread(np.arange(len(histories.values))), timeline.slate[histories.rows]
    user = rows.by_user(np.arange(len(rows.user_keys)))[histories.rows]
    matches_in_slate = np.diff(run_offsets(history, slate))
    in_slates = [
        np.bincount(place, sizes, places)
        for sizes in (np.repeat(matches_in_slate, matches_in_slate), np.bincount(slate)[slate])
    ]
    table = pl.DataFrame({"value": histories.spread(histories.value_keys[histories.values]), "place": place})
    by_value = Keyed(table.with_columns(entries=1.0), ("value", "place"), ("entries",)).merged()
    return _pairs(history, place, places), _pairs(user, place, places), np.array(in_slates, float), by_value


def _pairs(
    group: np.ndarray, place: np.ndarray, places: int, entries: np.ndarray | None = None
) -> np.ndarray:
    """[place, place]: the ordered pairs of entries in the same group, each entry with itself included."""
    entries = np.ones(len(group)) if entries is None else entries
    counts = sparse.csr_array((entries, (group, place)), (group.max(initial=0) + 1, places))
    return (counts.T @ counts).toarray()
