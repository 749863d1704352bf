"""Each item's counts over time, as a store holds them: one record of cells, and pages for busy periods.

A period with few cells keeps them in the item's record. A busier one moves them to a page and leaves their
total in the record. So the counts in any window need only the record and the pages at the window's two ends.

Every record and page starts with a POSITION cell. Log entries after that position are not included yet.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from wearout.data.log import MINUTE, NEVER, run_offsets
from wearout.features.items import TALLIES
from wearout.runtime.compiled import kernel, reads, writes
from wearout.serving.state import cells
from wearout.serving.state.cells import COUNT, FIRST, KIND_BITS, KIND_MASK, PAGE, PERIOD
from wearout.serving.state.layout import COUNTS, MINUTES, item_keys
from wearout.serving.stores.base import Conflict, ReadValues, Transaction, Values

_CELL_BYTES = 24
_TALLY_COUNT = len(TALLIES)
_MOST_CELLS_IN_RECORD = 4
"""A period with more cells than this gets a page."""


class ItemRecords:
    """The stored records of some items. In the cells that its methods take, an item is its place in `items`.

    Methods that read pages raise `Conflict` if the log has been folded into them since the records were read.

    Attributes:
        items: The items' keys, ascending.
        positions: For each item, the last log position that its record includes.
    """

    def __init__(self, items: np.ndarray, read: ReadValues, read_pages: ReadValues | None = None):
        self.items, self._read_pages = items, read_pages or read
        self._cells, self._offsets = _joined(read(item_keys(COUNTS, items)))
        self.positions = np.zeros(len(items), np.int64)
        is_stored = self._offsets[1:] > self._offsets[:-1]
        self.positions[is_stored] = cells.times(self._cells[self._offsets[:-1][is_stored]])

    def unapplied(self, changes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Of some log cells of these items, those that the records lack, with places in place of keys."""
        places = self.items.searchsorted(changes[:, 0])
        return cells.select(np.column_stack((places, changes[:, 1:])), positions > self.positions[places])

    def newest_attributes(self, changes: np.ndarray) -> np.ndarray:
        """Each item's newest ATTRIBUTE cells, in its record or among `changes`."""
        stored = self._with_places(np.flatnonzero(cells.kinds(self._cells) == cells.ATTRIBUTE))
        return cells.newest_attributes(np.concatenate((stored, changes)))

    def count(self, changes: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add up the stored cells and `changes`.

        Args:
            changes: The cells from `unapplied`.
            edges: Ascending times, in whole minutes.

        Returns:
            The tallies from each edge up to the next, as int64 [items, edges - 1, `TALLIES`], and the time
            of each item's first impression.
        """
        places = np.arange(len(self.items))
        sums = np.zeros((len(places), len(edges) + 1, _TALLY_COUNT), np.int64)
        first_shown = np.full(len(places), NEVER)
        split_pages = np.zeros(len(self._cells), bool)

        def add(part: np.ndarray, offsets: np.ndarray, owners: np.ndarray) -> None:
            _add_up(part[:, -3], cells.tallies(part), offsets, owners, edges, sums, first_shown, split_pages)

        add(self._cells, self._offsets, places)
        if len(rows := np.flatnonzero(split_pages)):
            owners, _, pages, offsets = self._open_pages(self._with_places(rows))
            add(pages, offsets, owners)
        if len(changes):
            add(changes, np.arange(len(changes) + 1), changes[:, 0])
            if withdraws_first(changes, first_shown[changes[:, 0]]).any():
                first_shown = self._first_shown_after(changes)
        return sums[:, 1:-1], first_shown

    def _first_shown_after(self, changes: np.ndarray) -> np.ndarray:
        untouched, counts, _ = self._merge(changes)
        merged = np.concatenate((untouched, counts, cells.earliest_firsts(changes)))
        shown = cells.select(merged, marks_impression(merged))
        first_shown = np.full(len(self.items), NEVER)
        np.minimum.at(first_shown, shown[:, 0], cells.times(shown))
        return first_shown

    def fold(self, changes: np.ndarray, position: int, transaction: Transaction) -> None:
        """Write the records and pages with `changes` applied, as of a log `position`."""
        untouched, counts, opened = self._merge(changes)
        for key in opened:
            transaction.set(key, None)

        periods = run_offsets(counts[:, 0], cells.times(counts) // PERIOD)
        sizes = np.diff(periods)
        is_paged = (sizes > _MOST_CELLS_IN_RECORD).repeat(sizes)
        summaries = self._write_pages(cells.select(counts, is_paged), position, transaction)

        is_count = cells.kinds(untouched) <= PAGE
        others = np.concatenate((cells.select(untouched, ~is_count), changes))
        record = np.concatenate(
            (
                cells.select(untouched, is_count),
                cells.select(counts, ~is_paged),
                summaries,
                cells.earliest_firsts(others),
                cells.newest_attributes(others),
            )
        )
        record = record.take(np.argsort(record[:, 0], kind="stable"), axis=0)
        values = _encoded(record, record[:, 0].searchsorted(np.arange(len(self.items) + 1)), position)
        for key, value, held in zip(item_keys(COUNTS, self.items), values, self.positions, strict=True):
            if held < position:  # Otherwise another worker has already folded as far, or further.
                transaction.set(key, value)

    def _write_pages(self, counts: np.ndarray, position: int, transaction: Transaction) -> np.ndarray:
        """Write a page for each item and period of these sorted cells, and return their PAGE cells."""
        if not len(counts):
            return counts
        time = cells.times(counts)
        offsets = run_offsets(counts[:, 0], time // PERIOD)
        starts = offsets[:-1]
        keys = _page_keys(self.items[counts[starts, 0]], time[starts] // PERIOD)
        transaction.writes.update(zip(keys, _encoded(counts, offsets, position), strict=True))

        period_end = (time // PERIOD + 1) * PERIOD - 1
        first = np.minimum.reduceat(np.where(cells.impressions(counts) > 0, time, period_end), starts)
        summaries = counts.copy()
        summaries[starts, 1] = first << KIND_BITS | PAGE
        return cells.totals(summaries, starts)

    def _merge(self, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[bytes]]:
        """Apply the COUNT cells among `changes` to the periods that they fall in.

        Returns:
            The records' other cells, the compacted cells of those periods, and the keys of their old pages.
        """
        stored = self._with_places(np.arange(len(self._cells)))
        changes = cells.select(changes, cells.kinds(changes) == COUNT)
        touched = np.isin(_period_codes(stored, len(self.items)), _period_codes(changes, len(self.items)))
        touched &= cells.kinds(stored) <= PAGE
        reopened = cells.select(stored, touched)
        owners, keys, pages, offsets = self._open_pages(cells.select(reopened, cells.kinds(reopened) == PAGE))
        counts = np.concatenate(
            (reopened, np.column_stack((owners.repeat(np.diff(offsets)), pages)), changes)
        )
        counts = cells.select(counts, cells.kinds(counts) == COUNT)
        return cells.select(stored, ~touched), cells.compacted(counts), keys

    def _open_pages(self, summaries: np.ndarray) -> tuple[np.ndarray, list[bytes], np.ndarray, np.ndarray]:
        """Read the pages of some PAGE cells. Returns their items' places, keys, cells and cell offsets."""
        summaries = summaries.take(run_offsets(summaries[:, 0], summaries[:, 1])[:-1], axis=0)
        owners = summaries[:, 0]
        keys = _page_keys(self.items[owners], cells.times(summaries) // PERIOD)
        values = self._read_pages(keys)
        pages, offsets = _joined(values)
        if not all(values) or (cells.times(pages[offsets[:-1]]) > self.positions[owners]).any():
            raise Conflict("The items' counts changed while they were being read.")
        return owners, keys, pages, offsets

    def _with_places(self, rows: np.ndarray) -> np.ndarray:
        places = self._offsets.searchsorted(rows, "right") - 1
        return np.column_stack((places, self._cells.take(rows, axis=0)))


def marks_impression(changes: np.ndarray) -> np.ndarray:
    """Which cells say that their item was shown at their time."""
    return (cells.impressions(changes) > 0) | (cells.kinds(changes) == FIRST)


def withdraws_first(changes: np.ndarray, first_shown: np.ndarray) -> np.ndarray:
    """Which cells may take away their item's first impression, whose time is given for each cell."""
    return (cells.impressions(changes) < 0) & (cells.times(changes) // MINUTE <= first_shown // MINUTE)


def _period_codes(rows: np.ndarray, items: int) -> np.ndarray:
    return cells.times(rows) // PERIOD * items + rows[:, 0]


def _page_keys(items: np.ndarray, periods: np.ndarray) -> list[bytes]:
    pairs = np.column_stack((items, periods)).astype("<i8").view("V16").ravel()
    return [MINUTES + pair for pair in pairs.tolist()]


def _joined(values: Values) -> tuple[np.ndarray, np.ndarray]:
    """The cells of several stored values, and the offsets at which each value's cells start."""
    present: Sequence[bytes] = [value or b"" for value in values]
    offsets = np.cumsum([0, *map(len, present)]) // _CELL_BYTES
    return np.frombuffer(b"".join(present), "<i8").reshape(-1, 3), offsets


def _encoded(rows: np.ndarray, offsets: np.ndarray, position: int) -> list[bytes]:
    start_cell = cells.make(np.zeros(1, np.int64), position, cells.POSITION)[:, 1:].tobytes()
    data = rows[:, 1:].tobytes()
    return [start_cell + data[start:stop] for start, stop in pairwise((_CELL_BYTES * offsets).tolist())]


@kernel(
    *(reads(np.int64), reads(np.int32, 2), reads(np.int64), reads(np.int64), reads(np.int64)),
    *(writes(np.int64, 3), writes(np.int64), writes(np.bool_)),
)
def _add_up(
    stamps: np.ndarray,
    tallies: np.ndarray,
    offsets: np.ndarray,
    owners: np.ndarray,
    edges: np.ndarray,
    sums: np.ndarray,
    first_shown: np.ndarray,
    split_pages: np.ndarray,
) -> None:
    """Add each cell to `sums[its owner, the number of edges at or before it]`, and lower `first_shown`.

    A PAGE cell whose period holds an edge is not added. It is marked in `split_pages` instead.
    """
    for run in range(len(owners)):
        owner, passed = owners[run], 0
        for cell in range(offsets[run], offsets[run + 1]):
            kind, time = stamps[cell] & KIND_MASK, stamps[cell] >> KIND_BITS
            if time < first_shown[owner] and (kind == FIRST or (kind <= PAGE and tallies[cell, 0] > 0)):
                first_shown[owner] = time
            if kind > PAGE:
                continue
            while passed < len(edges) and time >= edges[passed]:
                passed += 1
            while passed and time < edges[passed - 1]:
                passed -= 1
            if kind == PAGE:
                start = time // PERIOD * PERIOD
                follows_edge = passed > 0 and edges[passed - 1] > start
                if follows_edge or (passed < len(edges) and edges[passed] < start + PERIOD):
                    split_pages[cell] = True
                    continue
            for tally in range(_TALLY_COUNT):
                sums[owner, passed, tally] += tallies[cell, tally]
