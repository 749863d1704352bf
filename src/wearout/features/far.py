"""FAR's 34 features (Ma, Liu and Shen, WWW 2016, Table 1), from the user's history and the items' counts."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from wearout.data.log import MINUTE, NEVER
from wearout.features import sweep
from wearout.features.batch import Batch, Candidates
from wearout.features.items import ItemRates, ItemRateSource

CATEGORY = tuple(f"cat_{name}" for name in sweep.BASIC)

OF_HISTORY = (*sweep.DETAILED, *CATEGORY, "user_clicks_before")
"""The features that come from the user's own events."""
OF_CANDIDATE = ("ctr", "item_age", "age")
"""The features that need no history, and so no order of rows."""
MEASURED = (*OF_HISTORY, *OF_CANDIDATE)
"""The columns of `measure`. The other features need what was learned in training: see `encoding.py`."""

_ITEM_END, _CATEGORY_END = len(sweep.DETAILED), len(sweep.DETAILED) + len(CATEGORY)

_NO_VIEWS = np.broadcast_to(False, 2**48)
"""A `shown` column that is false for a history of any length, and takes no memory."""

GROUPS = {
    "ctr": ("ctr",),
    "item": sweep.BASIC[:2],
    "category": CATEGORY[:2],
    "position": tuple(name for name in sweep.DETAILED if name.endswith("_position")),
    "temporal": (*(name for name in sweep.DETAILED if "_in_" in name), *sweep.BASIC[2:], *CATEGORY[2:]),
    "context": ("user_category", "gender", "age", "item_age", "item_topic_category"),
}
FEATURES = tuple(name for names in GROUPS.values() for name in names)

SOURCES = {
    "category": (*CATEGORY, "item_topic_category"),
    "position": GROUPS["position"],
    "gender": ("gender",),
    "age": ("age",),
    "published": ("item_age",),
}
"""The features that each optional column of a log feeds."""


def measure(batch: Batch, retention: int, wanted: Set[str] = frozenset(MEASURED)) -> np.ndarray:
    """float32 [candidates, `MEASURED`], NaN where there is nothing to measure.

    Columns that are not `wanted` may be left unset.
    """
    out = np.empty((len(batch), len(MEASURED)), np.float32)

    def measure_part(rows: slice, part: Batch) -> None:
        measure_history(part, retention, out[rows], wanted)
        out[rows, len(OF_HISTORY) :].T[:] = measure_candidates(part.candidates, part.items, retention)

    batch.in_parts(measure_part)
    return out


def measure_history(
    batch: Batch, retention: int, out: np.ndarray, wanted: Set[str] = frozenset(OF_HISTORY)
) -> None:
    """Fill the first columns of `out` with `OF_HISTORY`."""
    past, candidates = batch.past, batch.candidates
    item, category = out[:, :_ITEM_END], out[:, _ITEM_END:_CATEGORY_END]
    if not wanted.isdisjoint(sweep.DETAILED):
        sweep.exposure(batch, past.item, candidates.item, retention, detailed=True, out=item)
    if not wanted.isdisjoint(CATEGORY):
        sweep.exposure(batch, past.category, candidates.category, retention, out=category)
    clicks_alone = replace(batch, past=replace(past, shown=_NO_VIEWS))  # Skipping impressions is faster.
    of_user = sweep.user_exposure(clicks_alone, retention)
    out[:, _CATEGORY_END] = of_user[:, sweep.BASIC.index("clicks_before")]


def measure_candidates(
    candidates: Candidates, items: ItemRateSource, retention: int
) -> tuple[np.ndarray, ...]:
    """The columns `OF_CANDIDATE`."""
    rates = items.rates(candidates.item, candidates.time, retention)
    return rates.ctr(), item_ages(candidates, rates), candidates.age


def item_ages(candidates: Candidates, rates: ItemRates) -> np.ndarray:
    """Minutes since each item was published, or else first shown."""
    first_shown = np.minimum(rates.first_shown, candidates.time)
    since = np.where(candidates.published == NEVER, first_shown, candidates.published)
    return (candidates.time - since) / MINUTE
