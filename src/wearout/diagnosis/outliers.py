"""Finds users so active that they would decide the findings alone, such as crawlers or a shared guest id."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from wearout.data.log import Log
from wearout.diagnosis.log_counts import activity_of, in_order
from wearout.runtime.sums import Keyed

_SHARE, _RANK, _TIMES, _FEWEST = 0.02, 10, 10, 50


@dataclass(frozen=True)
class ActivityLimits:
    """The most impressions and clicks that a user may have.

    An outlier has over 2% of all impressions, over 50, and over ten times those of the tenth busiest user; or
    the same in clicks.
    """

    rows: float
    clicks: float

    @classmethod
    def exceeded_in(cls, activity: Mapping[str, Keyed]) -> "ActivityLimits | None":
        """The limits for histograms of `activity_of`, or None if no user exceeds them."""
        histograms = [in_order(activity[name]) for name in ("user_rows", "user_clicks")]
        if histograms[0][1].sum() < _RANK:
            return None
        limits = [_limit(*each) for each in histograms]
        exceeded = any(counts[-1] > limit for (counts, _), limit in zip(histograms, limits, strict=True))
        return cls(*limits) if exceeded else None

    def within(self, partition: Log) -> Log:
        """The partition without the users who exceed the limits."""
        activity = activity_of(partition)
        kept = (activity["user_rows"] <= self.rows) & (activity["user_clicks"] <= self.clicks)
        return partition if kept.all() else partition.take(np.repeat(kept, np.diff(partition.user_offsets)))


def _limit(counts: np.ndarray, users: np.ndarray) -> float:
    at_rank = counts[::-1][np.searchsorted(np.cumsum(users[::-1]), _RANK)]
    return float(max(_SHARE * (counts @ users), _TIMES * at_rank, _FEWEST))
