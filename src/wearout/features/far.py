"""FAR's 34 features (Ma, Liu and Shen, WWW 2016, Table 1), from the user's history and the items' counts."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from wearout.data.log import MINUTE, NEVER
from wearout.features import sweep
from wearout.features.batch import Batch, Candidates
from wearout.features.items import ItemRates

CATEGORY = tuple(f"cat_{name}" for name in sweep.BASIC)

MEASURED = (*sweep.DETAILED, *CATEGORY, "user_clicks_before", "ctr", "item_age", "age")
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
    batch.in_parts(lambda rows, part: _measure(part, retention, wanted, out[rows]))
    return out


def _measure(batch: Batch, retention: int, wanted: Set[str], out: np.ndarray) -> None:
    past, candidates = batch.past, batch.candidates
    item, category = out[:, :_ITEM_END], out[:, _ITEM_END:_CATEGORY_END]
    user_clicks, ctr, item_age, age = out[:, _CATEGORY_END:].T
    if not wanted.isdisjoint(sweep.DETAILED):
        sweep.exposure(batch, past.item, candidates.item, retention, detailed=True, out=item)
    if not wanted.isdisjoint(CATEGORY):
        sweep.exposure(batch, past.category, candidates.category, retention, out=category)
    clicks_alone = replace(batch, past=replace(past, shown=_NO_VIEWS))  # Skipping impressions is faster.
    user_clicks[:] = sweep.user_exposure(clicks_alone, retention)[:, sweep.BASIC.index("clicks_before")]
    rates = batch.item_rates(retention)
    ctr[:], item_age[:], age[:] = rates.ctr(), item_ages(candidates, rates), candidates.age


def item_ages(candidates: Candidates, rates: ItemRates) -> np.ndarray:
    """Minutes since each item was published, or else first shown."""
    first_shown = np.minimum(rates.first_shown, candidates.time)
    since = np.where(candidates.published == NEVER, first_shown, candidates.published)
    return (candidates.time - since) / MINUTE
