"""What all users did with an item, as cells that writers only ever append. So hot items cause no conflicts.

A cell is three int64 words: a time with a kind in its low bits, and a value. A `COUNT`'s value is four int32
to add to the item's tallies. The other kinds hold, in one word, an attribute that an event of that time had.
A change is a cell behind its item's key.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from wearout.data.log import MINUTE, NEVER, run_offsets
from wearout.data.ordering import sort_order
from wearout.features.items import CLICK_TALLY, ItemCounts, view_tallies
from wearout.runtime.compiled import kernel, reads, step
from wearout.serving.state.layout import MIN_TIME

COUNT, GIVEN, PUBLISHED, CATEGORY, FIRST_GROUP = range(5)
"""`GIVEN` appears in notices only: the item's attributes were replaced."""
_KIND_BITS = 4
_KINDS = (1 << _KIND_BITS) - 1
CELL_BYTES, _TALLIES = 24, 4
_EXACT_VIEWS = 8
"""An item's first showings keep their exact times, so that its age stays right if their users are deleted."""


def changes(item: np.ndarray, time: np.ndarray | int, kind: int, value: np.ndarray | int = 0) -> np.ndarray:
    made = np.zeros((len(item), 4), np.int64)
    made[:, 0], made[:, 1], made[:, 2] = item, time << _KIND_BITS | kind, value
    return made


def views(item: np.ndarray, time: np.ndarray, position: np.ndarray, sign: int) -> np.ndarray:
    made = changes(item, time, COUNT)
    _tallies(made)[:] = sign * view_tallies(position)
    return made


def clicks(item: np.ndarray, time: np.ndarray, sign: int) -> np.ndarray:
    made = changes(item, time, COUNT)
    _tallies(made)[:] = sign * CLICK_TALLY
    return made


def times(made: np.ndarray) -> np.ndarray:
    return made[:, 1] >> _KIND_BITS


def kinds(made: np.ndarray) -> np.ndarray:
    return made[:, 1] & _KINDS


def values(made: np.ndarray) -> np.ndarray:
    return made[:, 2]


def _tallies(made: np.ndarray) -> np.ndarray:
    return made.view(np.int32)[:, -_TALLIES:]


def decode_notice(notice: bytes) -> np.ndarray:
    return np.frombuffer(notice, "<i8").reshape(-1, 4)


def decode(stored: Sequence[bytes | None]) -> np.ndarray:
    """The cells of several items as changes, each item's place standing in for its key."""
    cells, bounds = _joined(stored)
    return np.column_stack((np.repeat(np.arange(len(stored)), np.diff(bounds)), cells))


def encode(made: np.ndarray, offsets: np.ndarray) -> list[bytes]:
    """The cells of each run of changes."""
    data = made[:, 1:].tobytes()
    return [data[start:stop] for start, stop in pairwise((CELL_BYTES * offsets).tolist())]


def by_item(made: np.ndarray) -> tuple[np.ndarray, list[bytes]]:
    """The keys and cells of changes that are in the order of their items."""
    offsets = run_offsets(made[:, 0])
    return made[offsets[:-1], 0], encode(made, offsets)


def withdrawn(made: np.ndarray) -> np.ndarray:
    """The items from which these counts take views away."""
    return made[_tallies(made)[:, 0] < 0, 0]


def encode_counts(counts: ItemCounts) -> list[bytes | None]:
    """Each item's counts and first showing as cells; None if a cell cannot hold one of its sums."""
    items, first = len(counts.keys), np.where(counts.first_shown == NEVER, MIN_TIME, counts.first_shown)
    sums, owner = np.diff(counts.totals, axis=0), np.repeat(np.arange(items), np.diff(counts.offsets))
    made = changes(owner, np.maximum(counts.minute * MINUTE, first[owner]), COUNT)
    _tallies(made)[:] = sums

    # A first showing before the first edge is in no sum. Its cell lies before any window, so never counts.
    earliest = np.append(counts.minute, NEVER)[np.where(np.diff(counts.offsets), counts.offsets[:-1], -1)]
    old = np.flatnonzero((counts.first_shown != NEVER) & (counts.first_shown // MINUTE < earliest))
    made = np.concatenate((views(old, counts.first_shown[old], np.zeros(len(old), np.float32), 1), made))
    made = made.take(np.argsort(made[:, 0], kind="stable"), axis=0)
    too_large = set(owner[(sums >= 2**31).any(axis=1)].tolist())
    parts = encode(made, made[:, 0].searchsorted(np.arange(items + 1)))
    return [None if item in too_large else part for item, part in enumerate(parts)]


def _joined(stored: Sequence[bytes | None]) -> tuple[np.ndarray, np.ndarray]:
    cells = np.frombuffer(b"".join(filter(None, stored)), "<i8").reshape(-1, 3)
    return cells, np.cumsum([0, *[len(value) if value else 0 for value in stored]]) // CELL_BYTES


def newest_attributes(made: np.ndarray) -> np.ndarray:
    """Of these changes, those that hold each item's newest attribute of each kind."""
    made = made.compress(kinds(made) > GIVEN, axis=0)
    made = made.take(np.lexsort((values(made), made[:, 1], kinds(made), made[:, 0])), axis=0)
    return made.take(run_offsets(made[:, 0], kinds(made))[1:] - 1, axis=0)


def compact(stored: Sequence[bytes | None], horizon: int) -> list[bytes]:
    """Each item's cells in time order, one a minute. Of what has expired, only the first showing stays."""
    made = decode(stored)
    sums = summed(made.compress(kinds(made) == COUNT, axis=0))
    time, shown = times(sums), _tallies(sums)[:, 0]
    minutes = run_offsets(sums[:, 0], time // MINUTE)
    starts, sizes = minutes[:-1], np.diff(minutes)
    standing = np.flatnonzero((shown > 0) & (np.add.reduceat(shown, starts) > 0).repeat(sizes))
    turn = np.full(len(sums), _EXACT_VIEWS)
    turn[standing] = np.arange(len(standing)) - np.searchsorted(sums[standing, 0], sums[standing, 0])

    # The other cells of a minute become one, at the time of the earliest showing among them.
    folded = turn >= _EXACT_VIEWS
    offered = np.where(folded & (shown > 0), time, time // MINUTE * MINUTE + MINUTE - 1)
    sums[:, 1] = (
        np.where(folded, np.minimum.reduceat(offered, starts).repeat(sizes), time) << _KIND_BITS | COUNT
    )
    sums = summed(sums.compress((time >= horizon) | (turn == 0), axis=0))

    kept = np.concatenate((sums, newest_attributes(made)))
    kept = kept.take(np.argsort(kept[:, 0], kind="stable"), axis=0)
    return encode(kept, np.searchsorted(kept[:, 0], np.arange(len(stored) + 1)))


def summed(made: np.ndarray) -> np.ndarray:
    """Counts in order, those of one item and time added up, and none that add up to nothing."""
    if not len(made):
        return made
    made = made.take(sort_order(made[:, 0], times(made)), axis=0)
    starts = run_offsets(made[:, 0], made[:, 1])[:-1]
    sums = made.take(starts, axis=0)
    _tallies(sums)[:] = np.add.reduceat(_tallies(made), starts, dtype=np.int32)
    return sums.compress((sums[:, 2] | sums[:, 3]) != 0, axis=0)


def item_counts(keys: np.ndarray, stored: Sequence[bytes | None], edges: np.ndarray) -> ItemCounts:
    """The counts of the items with these ascending keys and stored values, from the first edge on.

    `edges` are ascending minutes. All counts from one edge to the next stand under the earlier, which is
    exact for any window between two edges, and needs no sort.
    """
    cells, bounds = _joined(stored)
    return ItemCounts(keys, *_count(cells[:, 0], _tallies(cells), bounds, edges))


@step
def _first_view(stamps: np.ndarray, tallies: np.ndarray, start: int, stop: int, since: int, unit: int) -> int:
    """The start of the first `unit` of time, from `since` on, whose views do not cancel out."""
    while True:
        earliest, shown = NEVER, 0
        for cell in range(start, stop):
            time = stamps[cell] >> _KIND_BITS
            if time - unit < earliest and time >= since and stamps[cell] & _KINDS == COUNT:
                if time < earliest:
                    earliest, shown = time // unit * unit, 0
                shown += tallies[cell, 0]
        if shown > 0 or earliest == NEVER:
            return earliest
        since = earliest + unit


@kernel(reads(np.int64), reads(np.int32, 2), reads(np.int64), reads(np.int64))
def _count(
    stamps: np.ndarray, tallies: np.ndarray, bounds: np.ndarray, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    items = len(bounds) - 1
    most = min(len(stamps), items * len(edges))
    first_shown, offsets = np.empty(items, np.int64), np.zeros(items + 1, np.int64)
    minutes, totals = np.empty(most, np.int64), np.zeros((most + 1, _TALLIES), np.int64)
    sums = np.zeros((len(edges) + 1, _TALLIES), np.int64)  # By how many edges a cell has passed.
    filled = 0
    for item in range(items):
        start, stop, passed = bounds[item], bounds[item + 1], 0
        for cell in range(start, stop):
            if stamps[cell] & _KINDS == COUNT:
                time = stamps[cell] >> _KIND_BITS
                while passed < len(edges) and time >= edges[passed] * MINUTE:
                    passed += 1
                while passed and time < edges[passed - 1] * MINUTE:
                    passed -= 1
                for tally in range(_TALLIES):
                    sums[passed, tally] += tallies[cell, tally]
        for edge in range(len(edges)):
            if sums[edge + 1, 0] or sums[edge + 1, 1]:
                minutes[filled] = edges[edge]
                filled += 1
                for tally in range(_TALLIES):
                    totals[filled, tally] = totals[filled - 1, tally] + sums[edge + 1, tally]
            for tally in range(_TALLIES):
                sums[edge + 1, tally] = 0
        offsets[item + 1] = filled
        # By the minute first: a view that `compact` has moved cancels only within its minute.
        minute = _first_view(stamps, tallies, start, stop, MIN_TIME, MINUTE)
        first_shown[item] = _first_view(stamps, tallies, start, stop, minute, 1)
    return first_shown, offsets, minutes[:filled], totals[: filled + 1]
