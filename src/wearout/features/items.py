"""The item pass: what all users together did with each item, counted by minute."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numba import int64

from wearout.data.log import MINUTE, NEVER, Log
from wearout.runtime.compiled import kernel, reads, step, writes
from wearout.runtime.threads import in_threads, row_spans

TALLIES = ("views", "clicks", "steep", "gentle")
"""What is counted for an item in a minute. The last two are its views weighted by two curves that fall with
the position. A model mixes them with the plain views to match the position bias that it found, so the counts
need not know the model. Stores hold these numbers: the curves must never change.
"""

_SLOTS = np.array([0, 1, 2, 3, 4, 5, 6, 7, 9, 12, 16, 24, 40, 80])
"""Positions are tallied in classes that start at these slots. Then come "no position", and "a click"."""
_CLICK = len(_SLOTS) + 1
_WORTH = np.array(
    [*((1, 0, 512 // (1 + slot), 2560 // (10 + slot)) for slot in _SLOTS), (1, 0, 64, 128), (0, 1, 0, 0)]
)
CLICK_TALLY = _WORTH[_CLICK]


def view_tallies(position: np.ndarray) -> np.ndarray:
    """int64 [views, `TALLIES`]: what each view adds to its minute. A click adds `CLICK_TALLY` to its own."""
    return _WORTH[_classes(position)]


def _classes(position: np.ndarray) -> np.ndarray:
    return _CLASS_OF_SLOT[np.nan_to_num(position.clip(0, _SLOTS[-1]), nan=-1).astype(np.int8)]


_CLASS_OF_SLOT = np.append(_SLOTS.searchsorted(np.arange(_SLOTS[-1] + 1), "right") - 1, len(_SLOTS)).astype(
    np.int8
)


@dataclass(frozen=True, eq=False)
class ItemRates:
    """For each candidate, its item's record in the whole minutes before the candidate's own minute."""

    tallies: np.ndarray
    """float32 [candidates, 1 + spans, `TALLIES`]: within the retention, then within each span asked for."""
    first_shown: np.ndarray
    """int64: the item's first showing ever, which may lie after the candidate's time; else `NEVER`."""

    @property
    def views(self) -> np.ndarray:
        return self.tallies[:, 0, 0]

    @property
    def clicks(self) -> np.ndarray:
        return self.tallies[:, 0, 1]

    def ctr(self) -> np.ndarray:
        """Clicks a view; NaN without a view."""
        unknown = np.full(len(self.tallies), np.nan, np.float32)
        return np.divide(self.clicks, self.views, out=unknown, where=self.views > 0)


class ItemRateSource(Protocol):
    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        """Each item key's rates at each time. `retention` is microseconds, `spans` falling minutes."""


@dataclass(frozen=True, eq=False)
class ItemCounts:
    """Tallies by item and minute. Item `i` has the cells `[offsets[i], offsets[i + 1])`."""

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
        """Count a log's showings and their clicks."""
        items = len(log.item.vocabulary)
        first_shown = np.full(items, NEVER)
        position = np.float32(np.nan) if log.position is None else log.position
        events = (log.item.codes, log.time, log.click_time, log.shown, np.broadcast_to(position, len(log)))
        origin = int(log.time.min(initial=0)) // MINUTE
        marks = _marks(*events, _CLASS_OF_SLOT, origin, first_shown)
        marks.sort()
        return cls(log.item.vocabulary.keys, first_shown, *_cells(marks, _WORTH, origin, items))

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        minutes = np.minimum((retention // MINUTE, *spans), retention // MINUTE)
        tallies = np.empty((len(item), len(minutes), len(TALLIES)), np.float32)
        first_shown = np.empty(len(item), np.int64)
        table = (self.keys, self._directory, self.first_shown, self.offsets, self._narrow_minute, self.totals)

        def look_up(rows: slice) -> None:
            _look_up(*table, item[rows], time[rows], minutes, tallies[rows], first_shown[rows])

        in_threads(look_up, row_spans(len(item)))
        return ItemRates(tallies, first_shown)

    @cached_property
    def _narrow_minute(self) -> np.ndarray:
        """Half the bytes, so that more of the searching happens in cache. It reaches the year 6000."""
        return np.minimum(self.minute, 2**31 - 1).astype(np.int32)

    @cached_property
    def _directory(self) -> np.ndarray:
        """Where the keys with each run of leading bits start. Keys are hashes, so a run holds about one."""
        bits = max(len(self.keys), 1).bit_length()
        starts = np.arange(-(1 << bits - 1), 1 << bits - 1) << 64 - bits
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


# A mark is one view or click in an int64, so that one plain sort orders them by item and minute: the item's
# code in 30 bits, the minute in 29 (a thousand years), and the class in 4.
_MINUTE_BITS, _CLASS_BITS = 29, 4
_LAST_MINUTE = (1 << _MINUTE_BITS) - 1


@kernel(
    *(reads(np.int32), reads(np.int64), reads(np.int64), reads(np.bool_), reads(np.float32)),
    *(reads(np.int8), int64, writes(np.int64)),
)
def _marks(
    item: np.ndarray,
    time: np.ndarray,
    click_time: np.ndarray,
    shown: np.ndarray,
    position: np.ndarray,
    class_of_slot: np.ndarray,
    origin: int,
    first_shown: np.ndarray,
) -> np.ndarray:
    marks = np.empty(2 * len(item), np.int64)
    count = 0
    for row in range(len(item)):
        if shown[row]:
            first_shown[item[row]] = min(first_shown[item[row]], time[row])
            slot = -1 if np.isnan(position[row]) else int(min(max(position[row], 0), len(class_of_slot) - 2))
            code = np.int64(item[row]) << _MINUTE_BITS
            marks[count] = (
                code | min(time[row] // MINUTE - origin, _LAST_MINUTE)
            ) << _CLASS_BITS | class_of_slot[slot]
            count += 1
            if click_time[row] != NEVER:
                marks[count] = (
                    code | min(click_time[row] // MINUTE - origin, _LAST_MINUTE)
                ) << _CLASS_BITS | _CLICK
                count += 1
    return marks[:count]


@kernel(reads(np.int64), reads(np.int64, 2), int64, int64)
def _cells(
    marks: np.ndarray, worth: np.ndarray, origin: int, items: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    cells = 0
    for i in range(len(marks)):
        cells += i == 0 or marks[i] >> _CLASS_BITS != marks[i - 1] >> _CLASS_BITS
    offsets = np.zeros(items + 1, np.int64)
    minute = np.empty(cells, np.int64)
    totals = np.zeros((cells + 1, len(TALLIES)), np.int64)
    cell = 0
    for i in range(len(marks)):
        place = marks[i] >> _CLASS_BITS
        if i == 0 or place != marks[i - 1] >> _CLASS_BITS:
            offsets[(place >> _MINUTE_BITS) + 1] += 1
            minute[cell] = (place & _LAST_MINUTE) + origin
            cell += 1
            for tally in range(len(TALLIES)):
                totals[cell, tally] = totals[cell - 1, tally]
        for tally in range(len(TALLIES)):
            totals[cell, tally] += worth[marks[i] & (1 << _CLASS_BITS) - 1, tally]
    for item in range(items):
        offsets[item + 1] += offsets[item]
    return offsets, minute, totals


_LANES = 64


@step
def _search(
    values: np.ndarray, low: np.ndarray, size: np.ndarray, bound: np.ndarray, probed: np.ndarray, lanes: int
) -> None:
    """Move each `low` past those of the next `size` values that are under its `bound`.

    The binary searches go in step and without branches, so that their waits for memory overlap.
    """
    widest = 0
    for lane in range(lanes):
        widest = max(widest, size[lane])
    while widest:
        widest >>= 1
        for lane in range(lanes):
            half = size[lane] >> 1
            probed[lane] = values[np.uint64(min(low[lane] + half, len(values) - 1))]
        for lane in range(lanes):  # Apart from the loads, or the compiler would branch on each.
            half = size[lane] >> 1
            low[lane] += (size[lane] - half) * (probed[lane] < bound[lane])
            size[lane] = half


@kernel(
    *[reads(np.int64)] * 4,
    reads(np.int32),
    reads(np.int64, 2),
    *[reads(np.int64)] * 3,
    writes(np.float32, 3),
    writes(np.int64),
)
def _look_up(
    keys: np.ndarray,
    directory: np.ndarray,
    item_first_shown: np.ndarray,
    offsets: np.ndarray,
    minute: np.ndarray,
    totals: np.ndarray,
    item: np.ndarray,
    time: np.ndarray,
    spans: np.ndarray,
    tallies: np.ndarray,
    first_shown: np.ndarray,
) -> None:
    runs = len(directory) - 1
    shift = 64
    while 1 << 64 - shift < runs:
        shift -= 1
    start, stop = np.empty(_LANES, np.int64), np.empty(_LANES, np.int64)
    size, bound = np.empty(_LANES, np.int64), np.empty(_LANES, np.int64)
    probed = np.empty(_LANES, np.int64)
    for first in range(0, len(item), _LANES):
        lanes = min(_LANES, len(item) - first)
        for lane in range(lanes):
            row = first + lane
            run = (item[row] >> shift) + runs // 2
            start[lane], size[lane], first_shown[row] = 0, 0, NEVER
            for place in range(directory[run], directory[run + 1]):
                if keys[place] == item[row]:
                    start[lane], size[lane] = offsets[place], offsets[place + 1] - offsets[place]
                    first_shown[row] = item_first_shown[place]
            stop[lane], bound[lane] = start[lane], time[row] // MINUTE
        _search(minute, stop, size, bound, probed, lanes)
        for span in range(len(spans)):
            for lane in range(lanes):
                bound[lane] = time[first + lane] // MINUTE - spans[span]
                start[lane] = max(start[lane], stop[lane] - spans[span])
                size[lane] = stop[lane] - start[lane]
                if size[lane] and minute[start[lane]] >= bound[lane]:
                    size[lane] = 0
            _search(minute, start, size, bound, probed, lanes)
            for lane in range(lanes):
                for tally in range(len(TALLIES)):
                    tallies[first + lane, span, tally] = (
                        totals[stop[lane], tally] - totals[start[lane], tally]
                    )
