"""Cells: the fixed-width facts about items that the log and the items' records are made of.

A cell is a row of four int64 words: an item, a time with the cell's kind in its low bits, and two words of
payload. Under an item's own key, the first word is left out. The kinds are:

    COUNT       four int32 to add to the item's `TALLIES`; negative when events are deleted or expire
    PAGE        the total of a page of COUNT cells, at the time of the page's first impression
    FIRST       an impression that has expired, but may have been the item's first
    ATTRIBUTE   the value that an event had for an attribute, and the key of the attribute's name
    POSITION    in place of a time, the last log position that a stored value includes
    REPLACED    only in the log: a table or a PUT has replaced the item's attributes
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from wearout.data.labels import NO_KEY, keys_of
from wearout.data.log import MINUTE, NEVER, run_offsets
from wearout.data.ordering import sort_order
from wearout.features.items import CLICK_TALLY, TALLIES, view_tallies
from wearout.serving.state.records import CLICK_TIME, ITEM, TIME, Records, lacking

COUNT, PAGE, FIRST, ATTRIBUTE, POSITION, REPLACED = range(6)
KIND_BITS = 4
KIND_MASK = (1 << KIND_BITS) - 1
PERIOD = 128 * MINUTE
"""The span of time that one page of an item's counts covers."""

_EXACT_IMPRESSIONS = 8
"""This many impressions of a period keep their exact times, so an item's age survives their deletion."""
_LARGEST_TALLY = 1 << 30
_CELLS_WORTH_SORTING = 500


def make(item: np.ndarray, time: np.ndarray | int, kind: int) -> np.ndarray:
    cells = np.zeros((len(item), 4), np.int64)
    cells[:, 0], cells[:, 1] = item, time << KIND_BITS | kind
    return cells


def times(cells: np.ndarray) -> np.ndarray:
    return cells[:, -3] >> KIND_BITS


def kinds(cells: np.ndarray) -> np.ndarray:
    return cells[:, -3] & KIND_MASK


def tallies(cells: np.ndarray) -> np.ndarray:
    return cells.view(np.int32)[:, -len(TALLIES) :]


def impressions(cells: np.ndarray) -> np.ndarray:
    """How many impressions each cell adds. It is zero for the kinds that hold no tallies."""
    return np.where(kinds(cells) <= PAGE, tallies(cells)[:, 0], 0)


def select(cells: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return cells.compress(mask, axis=0)  # Several times faster than indexing with the mask.


def counts_of(events: Records, sign: int) -> np.ndarray:
    """The cells that add these events to their items' counts, or with a `sign` of -1 take them out."""
    is_counted = events.shown & ~events.merged
    counted, clicked = np.flatnonzero(is_counted), np.flatnonzero(is_counted & (events[CLICK_TIME] != NEVER))
    item = events[ITEM][np.concatenate((counted, clicked))]
    cells = make(item, np.concatenate((events[TIME][counted], events[CLICK_TIME][clicked])), COUNT)
    tallies(cells)[: len(counted)] = sign * view_tallies(events.position[counted])
    tallies(cells)[len(counted) :] = sign * CLICK_TALLY
    return cells


def firsts_of(events: Records) -> np.ndarray:
    """The cells that keep their items' ages when these events expire."""
    shown = events.take(events.shown & ~events.merged)
    return earliest_firsts(make(shown[ITEM], shown[TIME], FIRST))


def attributes_of(events: Records, names: Iterable[str]) -> np.ndarray:
    """The cells for the values that these events have of some item attributes."""
    is_about_item = (events[ITEM] != NO_KEY) & ~(events.unviewed & events.merged)
    found, kind_of = [np.empty((0, 4), np.int64)], events.kinds()
    for name in names:
        if (column := events.column(name)) is not None:
            rows = np.flatnonzero(is_about_item & ~lacking(column, kind_of[name]))
            words = column.view(np.int32) if column.dtype == np.float32 else column
            own = attribute_cells(events[ITEM][rows], events[TIME][rows], name, words[rows])
            found.append(newest_attributes(own) if len(own) > _CELLS_WORTH_SORTING else own)
    return np.concatenate(found)


def attribute_cells(item: np.ndarray, time: np.ndarray, name: str, value: np.ndarray) -> np.ndarray:
    cells = make(item, time, ATTRIBUTE)
    cells[:, 2], cells[:, 3] = value, name_key(name)
    return cells


@lru_cache(256)
def name_key(name: str) -> int:
    return int(keys_of([name])[0])


def earliest_firsts(cells: np.ndarray) -> np.ndarray:
    """Each item's earliest FIRST cell."""
    cells = select(cells, kinds(cells) == FIRST)
    cells = cells.take(sort_order(cells[:, 0], cells[:, 1]), axis=0)
    return cells.take(run_offsets(cells[:, 0])[:-1], axis=0)


def newest_attributes(cells: np.ndarray) -> np.ndarray:
    """Each item's newest ATTRIBUTE cell for each attribute. At equal times, the greatest value wins."""
    cells = select(cells, kinds(cells) == ATTRIBUTE)
    if not len(cells):
        return cells
    cells = cells.take(sort_order(cells[:, 0], cells[:, 3]), axis=0)
    offsets = run_offsets(cells[:, 0], cells[:, 3])
    starts, newest = offsets[:-1], cells.take(offsets[:-1], axis=0)
    newest[:, 1] = np.maximum.reduceat(cells[:, 1], starts)
    is_newest = cells[:, 1] == newest[:, 1].repeat(np.diff(offsets))
    newest[:, 2] = np.maximum.reduceat(np.where(is_newest, cells[:, 2], np.iinfo(np.int64).min), starts)
    return newest


def summed(counts: np.ndarray) -> np.ndarray:
    """COUNT cells sorted by item and time, with equal times added up and zero sums left out."""
    counts = counts.take(sort_order(counts[:, 0], times(counts)), axis=0)
    sums = totals(counts, run_offsets(counts[:, 0], counts[:, 1])[:-1])
    return select(sums, (sums[:, 2] | sums[:, 3]) != 0)


def totals(cells: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The first cell of each run, with the run's total tallies. A total beyond int32 takes several cells."""
    if len(starts) == len(cells):
        return cells
    sums = np.add.reduceat(tallies(cells), starts, dtype=np.int64)
    result = [cells.take(starts, axis=0)]
    while True:
        part = sums.clip(-_LARGEST_TALLY, _LARGEST_TALLY)
        tallies(result[-1])[:] = part
        overflows = (sums != part).any(axis=1)
        if not overflows.any():
            break
        sums = (sums - part)[overflows]
        result.append(result[-1][overflows])
    joined = np.concatenate(result)
    return joined.take(sort_order(joined[:, 0], joined[:, 1]), axis=0) if len(result) > 1 else joined


def compacted(counts: np.ndarray) -> np.ndarray:
    """COUNT cells sorted by item and time, with about one cell for each minute.

    Windows are whole minutes, so no count changes. An item's earliest cell that has impressions still gives
    the time of its first impression.
    """
    counts = summed(counts)
    if not len(counts):
        return counts
    item, time, shown = counts[:, 0], times(counts), tallies(counts)[:, 0]
    minutes, periods = run_offsets(item, time // MINUTE), run_offsets(item, time // PERIOD)
    starts, sizes = minutes[:-1], np.diff(minutes)

    # A removal may not find the cell of its impression, if that was merged. It then cancels by the minute.
    remains = (shown > 0) & (np.add.reduceat(shown, starts, dtype=np.int64) > 0).repeat(sizes)
    earlier: np.ndarray = np.cumsum(remains) - remains
    is_exact = remains & (earlier - earlier[periods[:-1]].repeat(np.diff(periods)) < _EXACT_IMPRESSIONS)

    # The other cells of a minute move to the earliest impression among them, or else to the minute's end.
    target = np.where(remains & ~is_exact, time, (time // MINUTE + 1) * MINUTE - 1)
    target = np.minimum.reduceat(target, starts).repeat(sizes)
    counts[:, 1] = np.where(is_exact, time, target) << KIND_BITS | COUNT
    return summed(counts)
