"""Measures how repetitive a log is, or the slates that a ranker would show."""

from dataclasses import dataclass

import numpy as np

from wearout.data.log import Log
from wearout.diagnosis.bins import GAPS, VIEWS
from wearout.features.batch import Batch
from wearout.features.sweep import BASIC, exposure
from wearout.metrics.fatigue import category_counts, concentration, repeats, user_sums
from wearout.metrics.intervals import COUNT, Estimate, mean_of, moments_of, rate_of


@dataclass(frozen=True)
class FatigueMetrics:
    """How repetitive some impressions are. A metric is None if the columns that it needs are missing."""

    rows: int
    repeat_rate: Estimate | None
    """The share of rows whose user had seen the item."""
    concentration: Estimate | None
    """Six consecutive rows, less the distinct categories among them: from 0 (all differ) to 5."""
    categories_shown: Estimate | None
    """Distinct categories per user."""
    categories_clicked: Estimate | None
    """FRec's #Category."""
    clicks_lost: Estimate | None
    """The expected share of clicks lost to item fatigue."""

    @classmethod
    def of(cls, moments: dict[str, np.ndarray]) -> "FatigueMetrics":
        """From the sum over partitions of `repetition_moments` or `ranked_moments`."""
        names = ("concentration", "categories_shown", "categories_clicked", "clicks_kept")
        *means, kept = (mean_of(moments[name]) if name in moments else None for name in names)
        repeated = moments["repeat_rate"]
        return cls(
            int(repeated[COUNT]), rate_of(repeated), means[0], means[1], means[2], kept and kept.complement()
        )


def user_totals(
    shown: Log, views_before: np.ndarray, order: np.ndarray | slice = slice(None)
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each metric's total and count for each user. `order` puts each slate in its order of display."""
    offsets, ones = shown.user_offsets, np.ones(len(shown.user_offsets) - 1)
    totals = {"repeat_rate": (repeats(offsets, views_before), np.diff(offsets))}
    if shown.category is not None:
        codes = shown.category.codes
        totals["concentration"] = concentration(offsets, codes[order])
        totals["categories_shown"] = category_counts(offsets, codes, shown.shown), ones
        if shown.layout != "candidates":
            totals["categories_clicked"] = category_counts(offsets, codes, shown.clicked), ones
    return totals


def repetition_moments(
    shown: Log, views_before: np.ndarray, order: np.ndarray | slice = slice(None)
) -> dict[str, np.ndarray]:
    return {name: moments_of(*pair) for name, pair in user_totals(shown, views_before, order).items()}


def item_exposure(history: Log, shown: Log, retention: int) -> dict[str, np.ndarray]:
    """The sweep's `BASIC` features of the items in `shown`."""
    batch = Batch.between(history, shown)
    return dict(zip(BASIC, exposure(batch, batch.past.item, batch.candidates.item, retention).T, strict=True))


def ranked_moments(
    history: Log, top: Log, rank: np.ndarray, retention: int, multipliers: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The metrics' moments for the `top` rows of ranked slates, given the history before each row's time.

    `multipliers` is `ItemFatigue.multipliers`. Every row has the same weight in the share of clicks lost,
    because its click rate without fatigue is unknown.
    """
    past = item_exposure(history, top, retention)
    lists = np.repeat(np.arange(len(top.slate_offsets()) - 1), np.diff(top.slate_offsets()))
    moments = repetition_moments(top, past["views_before"], np.lexsort((rank, lists)))
    if multipliers is not None:
        views, gap = VIEWS(past["views_before"]), GAPS(past["time_since_last_view"])
        rates = np.where(views > 0, multipliers[views - 1, gap], 1)
        moments["clicks_kept"] = moments_of(user_sums(top.user_offsets, rates), np.diff(top.user_offsets))
    return moments
