"""Each item's life, cut into stretches that are just long enough to expect a few clicks."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.data.log import MINUTE, Log
from wearout.diagnosis.log_counts import LogCounts, impressions_of
from wearout.metrics.intervals import COUNT, TOTAL
from wearout.runtime.partitions import Partitions
from wearout.runtime.sums import Keyed

PERIOD = 30 * MINUTE
"""The shortest stretch of an item's life that gets an effect of its own."""
_PERIOD_BITS = 28
"""The years 1 to 9999 hold fewer periods than this many bits can count."""
_PERIOD_ZERO = 1 << _PERIOD_BITS - 2
_MOST_CUTS = 30_000


@dataclass(frozen=True, eq=False)
class ItemPeriods:
    """An item's first stretch has its place in `keys` as its number. The later stretches follow them all."""

    keys: np.ndarray
    """Of the items, ascending."""
    first_shown: np.ndarray
    category: np.ndarray
    """Each item's category key."""
    cuts: np.ndarray
    """int64, ascending: each later stretch's item and first period, in one number."""

    @classmethod
    def of(cls, buckets: Partitions[Log], survey: LogCounts) -> "ItemPeriods":
        """Only the items that are busy enough to cut, 15,000 at most, are counted by period."""
        items = survey.items.table.sort("key")
        keys, totals = items["key"].to_numpy(), items["rows"].to_numpy()
        # Cut by showings alone: cells that followed the clicks would bias the fit.
        shown, clicks = survey.users[COUNT], max(survey.users[TOTAL], 1)
        size = max(5 * shown / clicks, 30, shown / _MOST_CUTS)
        busy = np.flatnonzero(totals // size > 1)
        busy_keys = keys[busy]
        periods = buckets.reduce(lambda bucket: _periods(impressions_of(bucket), busy_keys, busy)).table.sort(
            "mark"
        )
        marks, rows = periods["mark"].to_numpy(), periods["rows"].to_numpy()
        item, before = marks >> _PERIOD_BITS, np.cumsum(rows) - rows
        opens = np.diff(item, prepend=-1) != 0
        share = (before - np.maximum.accumulate(before * opens) + rows / 2) / totals[item]
        piece = (share * (totals[item] // size)).astype(np.int64)
        cuts = marks[~opens & (np.diff(piece, prepend=-1) != 0)]
        return cls(keys, items["first"].to_numpy(), items["category"].to_numpy(), cuts)

    def __len__(self) -> int:
        return len(self.keys) + len(self.cuts)

    def item(self, cell: np.ndarray) -> np.ndarray:
        """Each cell's place in `keys`."""
        return np.where(cell < len(self.keys), cell, self._cut(cell) >> _PERIOD_BITS)

    def start_time(self, cell: np.ndarray) -> np.ndarray:
        later = (self._cut(cell) & (1 << _PERIOD_BITS) - 1) - _PERIOD_ZERO
        return np.where(cell < len(self.keys), self.first_shown[self.item(cell)] // PERIOD, later) * PERIOD

    def find(self, item: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The cell of each place in `keys` at each time."""
        last_begun = len(self.keys) + np.searchsorted(self.cuts, _marks(item, time), "right") - 1
        return np.where(self._cut(last_begun) >> _PERIOD_BITS == item, last_begun, item)

    def _cut(self, cell: np.ndarray) -> np.ndarray:
        """-1 for a first stretch."""
        return np.append(-1, self.cuts).take(cell - (len(self.keys) - 1), mode="clip")


def _marks(item: np.ndarray, time: np.ndarray) -> np.ndarray:
    return (item.astype(np.int64) << _PERIOD_BITS) + (time // PERIOD + _PERIOD_ZERO)


def _periods(log: Log, keys: np.ndarray, places: np.ndarray) -> Keyed:
    """The rows in each period of the items with these keys and places."""
    table = np.full(len(log.item.vocabulary) + 1, -1, np.int32)
    table[log.item.vocabulary.codes_of(keys)] = places
    item = table[log.item.codes]
    marks, rows = np.unique(_marks(item, log.time)[item >= 0], return_counts=True)
    return Keyed(pl.DataFrame({"mark": marks, "rows": rows}), ("mark",), ("rows",))
