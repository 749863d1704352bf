"""Each item's impressions and clicks over all users, counted by minute and looked up at any time."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numba import int64

from wearout.data.log import MINUTE, NEVER, Log
from wearout.runtime.compiled import kernel, prefetch, reads, writes
from wearout.runtime.threads import in_threads, row_spans

TALLIES = ("views", "clicks", "steep", "gentle")
"""What is counted for an item in a minute.

`steep` and `gentle` are its impressions (`views`), weighted by two curves that fall with the position. A
model combines the three to match the position bias that it found, so the counts do not depend on the model.
Stores hold these numbers, so the curves must never change.
"""

_SLOTS = np.array([0, 1, 2, 3, 4, 5, 6, 7, 9, 12, 16, 24, 40, 80])
"""Events are tallied by class: a class starts at each of these positions, then "no position" and "click"."""
_CLICK = len(_SLOTS) + 1
_CLASS_TALLIES = np.array(
    [*((1, 0, 512 // (1 + slot), 2560 // (10 + slot)) for slot in _SLOTS), (1, 0, 64, 128), (0, 1, 0, 0)]
)
CLICK_TALLY = _CLASS_TALLIES[_CLICK]


def view_tallies(position: np.ndarray) -> np.ndarray:
    """int64 [rows, `TALLIES`]: what each impression adds to its minute. A click adds `CLICK_TALLY`."""
    return _CLASS_TALLIES[_classes(position)]


def _classes(position: np.ndarray) -> np.ndarray:
    return _CLASS_OF_SLOT[np.nan_to_num(position.clip(0, _SLOTS[-1]), nan=-1).astype(np.int8)]


_CLASS_OF_SLOT = np.append(_SLOTS.searchsorted(np.arange(_SLOTS[-1] + 1), "right") - 1, len(_SLOTS)).astype(
    np.int8
)


@dataclass(frozen=True, eq=False)
class ItemRates:
    """For each candidate, its item's counts in the whole minutes before the candidate's own minute."""

    tallies: np.ndarray
    """float32 [candidates, 1 + spans, `TALLIES`]: within the retention, then within each span asked for."""
    first_shown: np.ndarray
    """int64: the item's first impression, which may be after the candidate's time, or else `NEVER`."""

    @property
    def views(self) -> np.ndarray:
        return self.tallies[:, 0, 0]

    @property
    def clicks(self) -> np.ndarray:
        return self.tallies[:, 0, 1]

    def ctr(self) -> np.ndarray:
        """Clicks per impression; NaN for an item with no impression."""
        unknown = np.full(len(self.tallies), np.nan, np.float32)
        return np.divide(self.clicks, self.views, out=unknown, where=self.views > 0)


class ItemRateSource(Protocol):
    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        """Each item key's rates at each time. `retention` is in microseconds.

        `spans` are shorter windows to count within as well, in minutes and in descending order.
        """


@dataclass(frozen=True, eq=False)
class ItemCounts:
    """Tallies by item and minute. A cell is one minute of one item; `offsets` delimit each item's cells."""

    keys: np.ndarray
    """int64, ascending."""
    first_shown: np.ndarray
    offsets: np.ndarray
    minute: np.ndarray
    """int64 minutes since 1970, ascending within an item."""
    totals: np.ndarray
    """int64 [cells + 1, `TALLIES`]: the sums over all earlier cells."""

    @classmethod
    def of(cls, log: Log) -> "ItemCounts":
        """Count a log's impressions and their clicks."""
        items = len(log.item.vocabulary)
        first_shown = np.full(items, NEVER)
        position = np.float32(np.nan) if log.position is None else log.position
        events = (log.item.codes, log.time, log.click_time, log.shown, np.broadcast_to(position, len(log)))
        origin = int(log.time.min(initial=0)) // MINUTE
        packed = _pack_events(*events, _CLASS_OF_SLOT, origin, first_shown)
        packed.sort()
        return cls(
            log.item.vocabulary.keys, first_shown, *_sum_by_minute(packed, _CLASS_TALLIES, origin, items)
        )

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        minutes = np.minimum((0, retention // MINUTE, *spans), retention // MINUTE)
        tallies = np.empty((len(item), 1 + len(spans), len(TALLIES)), np.float32)
        first_shown = np.empty(len(item), np.int64)
        items = (self.keys, self._directory, self.first_shown, self.offsets)
        table = (*items, *self._time_index, self.minute, self.totals)

        def look_up(rows: slice) -> None:
            _look_up(*table, item[rows], time[rows], minutes, tallies[rows], first_shown[rows])

        in_threads(look_up, row_spans(len(item)))
        return ItemRates(tallies, first_shown)

    @cached_property
    def _time_index(self) -> tuple[np.ndarray, np.ndarray]:
        """An index of the cells by time, which leaves a search only a few cells to look at.

        An item's lifetime is cut into as many equal bins as it has cells, numbered like the cells. Returns
        each item's first minute and minutes per bin, and the first cell of each bin.
        """
        sizes, bins = np.diff(self.offsets), np.ones((len(self.keys), 2), np.int64)
        used = np.flatnonzero(sizes)
        first, last = self.minute[self.offsets[used]], self.minute[self.offsets[used + 1] - 1]
        bins[used, 0], bins[used, 1] = first, (last - first) // sizes[used] + 1
        bin_of_cell = self.minute - np.repeat(bins[:, 0], sizes)
        bin_of_cell //= np.repeat(bins[:, 1], sizes)
        bin_of_cell += np.repeat(self.offsets[:-1] + 1, sizes)
        return bins, np.bincount(bin_of_cell, minlength=len(self.minute) + 1).cumsum(dtype=np.uint32)

    @cached_property
    def _directory(self) -> np.ndarray:
        """An index of `keys` by their leading bits. Keys are hashes, so each prefix has about one."""
        bits = max(len(self.keys), 1).bit_length()
        starts = np.arange(-(1 << (bits - 1)), 1 << (bits - 1)) << (64 - bits)
        return np.append(np.searchsorted(self.keys, starts), len(self.keys))


class LogItemRates:
    """A log's item rates, counted only if a ranker asks for them."""

    def __init__(self, log: Log):
        self._log, self._counting = log, threading.Lock()
        self._counts: ItemCounts | None = None

    @property
    def counts(self) -> ItemCounts:
        with self._counting:
            if self._counts is None:
                self._counts = ItemCounts.of(self._log)
            return self._counts

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        return self.counts.rates(item, time, retention, spans)


# Each impression or click is packed into an int64, so that a plain sort orders them by item and minute: the
# item's code in 30 bits, the minute in 29 (a thousand years), and the class in 4.
_MINUTE_BITS, _CLASS_BITS = 29, 4
_LAST_MINUTE = (1 << _MINUTE_BITS) - 1


@kernel(
    *(reads(np.int32), reads(np.int64), reads(np.int64), reads(np.bool_), reads(np.float32)),
    *(reads(np.int8), int64, writes(np.int64)),
)
def _pack_events(
    item: np.ndarray,
    time: np.ndarray,
    click_time: np.ndarray,
    shown: np.ndarray,
    position: np.ndarray,
    class_of_slot: np.ndarray,
    origin: int,
    first_shown: np.ndarray,
) -> np.ndarray:
    packed = np.empty(2 * len(item), np.int64)
    count = 0
    for row in range(len(item)):
        if shown[row]:
            first_shown[item[row]] = min(first_shown[item[row]], time[row])
            slot = -1 if np.isnan(position[row]) else int(min(max(position[row], 0), len(class_of_slot) - 2))
            code = np.int64(item[row]) << _MINUTE_BITS
            minute = min(time[row] // MINUTE - origin, _LAST_MINUTE)
            packed[count] = ((code | minute) << _CLASS_BITS) | class_of_slot[slot]
            count += 1
            if click_time[row] != NEVER:
                minute = min(click_time[row] // MINUTE - origin, _LAST_MINUTE)
                packed[count] = ((code | minute) << _CLASS_BITS) | _CLICK
                count += 1
    return packed[:count]


@kernel(reads(np.int64), reads(np.int64, 2), int64, int64)
def _sum_by_minute(
    packed: np.ndarray, class_tallies: np.ndarray, origin: int, items: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `offsets`, `minute` and `totals` of `ItemCounts`, from sorted packed events."""
    cells = 0
    for i in range(len(packed)):
        cells += i == 0 or packed[i] >> _CLASS_BITS != packed[i - 1] >> _CLASS_BITS
    offsets = np.zeros(items + 1, np.int64)
    minute = np.empty(cells, np.int64)
    totals = np.zeros((cells + 1, len(TALLIES)), np.int64)
    cell = 0
    for i in range(len(packed)):
        place = packed[i] >> _CLASS_BITS
        if i == 0 or place != packed[i - 1] >> _CLASS_BITS:
            offsets[(place >> _MINUTE_BITS) + 1] += 1
            minute[cell] = (place & _LAST_MINUTE) + origin
            cell += 1
            for tally in range(len(TALLIES)):
                totals[cell, tally] = totals[cell - 1, tally]
        for tally in range(len(TALLIES)):
            totals[cell, tally] += class_tallies[packed[i] & ((1 << _CLASS_BITS) - 1), tally]
    for item in range(items):
        offsets[item + 1] += offsets[item]
    return offsets, minute, totals


_BLOCK = 32
"""How many candidates are looked up together, so that their cache misses overlap."""


@kernel(
    *[reads(np.int64)] * 4,
    *(reads(np.int64, 2), reads(np.uint32), reads(np.int64), reads(np.int64, 2)),
    *[reads(np.int64)] * 3,
    *(writes(np.float32, 3), writes(np.int64)),
)
def _look_up(
    keys: np.ndarray,
    directory: np.ndarray,
    item_first_shown: np.ndarray,
    offsets: np.ndarray,
    bins: np.ndarray,
    first_cell: np.ndarray,
    minute: np.ndarray,
    totals: np.ndarray,
    item: np.ndarray,
    time: np.ndarray,
    spans: np.ndarray,
    tallies: np.ndarray,
    first_shown: np.ndarray,
) -> None:
    """Fill `tallies` and `first_shown`. `spans` starts with 0, for the end that all the others share.

    A span's tallies are the difference between the `totals` at its two edges. Each of the three loops over a
    block prefetches what the next one reads.
    """
    prefixes = len(directory) - 1
    shift = 64
    while 1 << (64 - shift) < prefixes:
        shift -= 1
    # For each candidate of a block and each edge: its minute, and its bin or -1.
    edges, edge_bins = np.empty((_BLOCK, len(spans)), np.int64), np.empty((_BLOCK, len(spans)), np.int64)
    for first in range(0, len(item), _BLOCK):
        count = min(_BLOCK, len(item) - first)
        for i in range(count):
            row = first + i
            prefix = (item[row] >> shift) + prefixes // 2
            start, cells, origin, width, first_shown[row] = 0, 0, 0, 1, NEVER
            for place in range(directory[prefix], directory[prefix + 1]):
                if keys[place] == item[row]:
                    cells = offsets[place + 1] - offsets[place]
                    start = offsets[place] if cells else 0
                    origin, width, first_shown[row] = bins[place, 0], bins[place, 1], item_first_shown[place]
            for span in range(len(spans)):
                edges[i, span] = time[row] // MINUTE - spans[span]
                edge_bins[i, span] = start + min(int(max(edges[i, span] - origin, 0) / width), cells - 1)
                prefetch(first_cell, edge_bins[i, span])
        for i in range(count):
            for span in range(len(spans)):
                cell = np.int64(first_cell[edge_bins[i, span]])
                prefetch(minute, cell)
                prefetch(totals, cell * len(TALLIES))
                prefetch(totals, (cell + 2) * len(TALLIES))
        for i in range(count):
            end = 0
            for span in range(len(spans)):
                low = high = 0
                if edge_bins[i, span] >= 0:
                    low, high = first_cell[edge_bins[i, span]], first_cell[edge_bins[i, span] + 1]
                while low < high:
                    middle = (low + high) >> 1
                    is_before = minute[middle] < edges[i, span]
                    low, high = middle + 1 if is_before else low, high if is_before else middle
                if span == 0:
                    end = low
                    continue
                for tally in range(len(TALLIES)):
                    tallies[first + i, span - 1, tally] = totals[end, tally] - totals[low, tally]
