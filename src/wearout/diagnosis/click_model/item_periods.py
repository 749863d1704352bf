"""Cuts each item's life into periods, so that the click model can follow its appeal over time."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.data.log import MINUTE, Log
from wearout.diagnosis.log_counts import LogCounts, impressions_of
from wearout.metrics.intervals import COUNT, TOTAL
from wearout.runtime.partitions import Partitions
from wearout.runtime.sums import Keyed

PERIOD = 30 * MINUTE
"""The shortest period. All periods start on a multiple of it."""
_CLICKS_PER_PERIOD, _FEWEST_ROWS_PER_PERIOD, _MOST_CUTS = 5, 30, 30_000

# An item and a time are packed into one int64, called a mark, which sorts by item and then by time.
_TIME_BITS = 28
"""The years 1 to 9999 hold fewer half hours than this many bits can count."""
_TIME_ZERO = 1 << _TIME_BITS - 2


@dataclass(frozen=True, eq=False)
class ItemPeriods:
    """Periods that are just long enough to expect a few clicks each.

    An item's first period is numbered by the item's index in `keys`. All later periods follow those.
    """

    keys: np.ndarray
    """The items' keys, ascending."""
    first_shown: np.ndarray
    cuts: np.ndarray
    """int64, ascending: the mark at which each later period starts."""

    @classmethod
    def of(cls, partitions: Partitions[Log], counts: LogCounts) -> "ItemPeriods":
        items = counts.items.table.sort("key")
        keys, totals = items["key"].to_numpy(), items["rows"].to_numpy()
        # Periods are cut by impressions alone: cuts that followed the clicks would bias the fit.
        shown, clicks = counts.users[COUNT], max(counts.users[TOTAL], 1)
        size = max(_CLICKS_PER_PERIOD * shown / clicks, _FEWEST_ROWS_PER_PERIOD, shown / _MOST_CUTS)
        busy = np.flatnonzero(totals // size > 1)
        busy_keys = keys[busy]
        by_mark = partitions.reduce(lambda log: _rows_by_mark(impressions_of(log), busy_keys, busy))
        marks, rows = (column.to_numpy() for column in by_mark.table.sort("mark"))
        item, before = marks >> _TIME_BITS, np.cumsum(rows) - rows
        is_first = np.diff(item, prepend=-1) != 0
        share_of_life = (before - np.maximum.accumulate(before * is_first) + rows / 2) / totals[item]
        period = (share_of_life * (totals[item] // size)).astype(np.int64)
        return cls(keys, items["first"].to_numpy(), marks[~is_first & (np.diff(period, prepend=-1) != 0)])

    def __len__(self) -> int:
        return len(self.keys) + len(self.cuts)

    def joined(self, count: int) -> np.ndarray:
        """int32: each period's run of `count` consecutive ones of an item, named by the run's first."""
        item, cut = self.cuts >> _TIME_BITS, np.arange(len(self.cuts))
        ordinal = cut + 1 - np.searchsorted(item, item)
        later = np.where(ordinal < count, item, len(self.keys) + cut - ordinal % count)
        return np.append(np.arange(len(self.keys)), later).astype(np.int32)

    def find(self, item: np.ndarray, time: np.ndarray) -> np.ndarray:
        """int32: the period of each item, given by its index in `keys`, at each time."""
        last_begun = len(self.keys) + np.searchsorted(self.cuts, _marks(item, time), "right") - 1
        return np.where(self._cut(last_begun) >> _TIME_BITS == item, last_begun, item).astype(np.int32)

    def _cut(self, period: np.ndarray) -> np.ndarray:
        """The mark at which each period starts, or -1 for an item's first period."""
        return np.append(-1, self.cuts).take(period - (len(self.keys) - 1), mode="clip")


def _marks(item: np.ndarray, time: np.ndarray) -> np.ndarray:
    return (item.astype(np.int64) << _TIME_BITS) + (time // PERIOD + _TIME_ZERO)


def _rows_by_mark(log: Log, keys: np.ndarray, indices: np.ndarray) -> Keyed:
    """The number of rows in each half hour, for the items that have these keys and indices."""
    table = np.full(len(log.item.vocabulary) + 1, -1, np.int32)
    table[log.item.vocabulary.codes_of(keys)] = indices
    item = table[log.item.codes]
    marks, rows = np.unique(_marks(item, log.time)[item >= 0], return_counts=True)
    return Keyed(pl.DataFrame({"mark": marks, "rows": rows}), ("mark",), ("rows",))
