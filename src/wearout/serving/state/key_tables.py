"""Hash tables of 64-bit keys, for the look-ups that a rank makes for each candidate and past event."""

import numpy as np
from numba import boolean

from wearout.data.labels import NO_KEY
from wearout.runtime.compiled import kernel, reads, writes


class KeyIndex:
    """Where each of some distinct keys stands among them. None of them is `NO_KEY`."""

    def __init__(self, keys: np.ndarray):
        self._table, slots = _table_of(keys)
        self._places = np.full(len(self._table), -1)
        self._places[slots] = np.arange(len(keys))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's place, or -1."""
        slots = np.empty(len(keys), np.int64)
        find_slots(self._table, keys, False, slots)
        return self._places.take(slots)


def distinct_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys other than `NO_KEY`, in no order, and each key's place among them or -1."""
    table, slots = _table_of(keys)
    used, places = (table != NO_KEY).nonzero()[0], np.empty(len(table), np.int64)
    places[used] = np.arange(len(used))
    return table.take(used), np.where(keys == NO_KEY, -1, places.take(slots))


def rows_among(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The ascending places of those of many keys that are among a few `wanted` ones, other than `NO_KEY`."""
    table = np.zeros(max(4 << len(wanted).bit_length(), 4096), np.int64)  # Sparse, so misses are quick.
    find_slots(table, wanted, True, np.empty(len(wanted), np.int64))
    rows = np.empty(len(keys), np.int64)
    return rows[: _find_rows(table, keys, rows)]


def _table_of(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A table that holds the keys, and each one's slot in it."""
    table, slots = np.zeros(2 << len(keys).bit_length(), np.int64), np.empty(len(keys), np.int64)
    if len(keys):  # A store without embeddings need not load the kernel.
        find_slots(table, keys, True, slots)
    return table, slots


@kernel(writes(np.int64), reads(np.int64), boolean, writes(np.int64))
def find_slots(table: np.ndarray, keys: np.ndarray, insert: bool, slots: np.ndarray) -> int:
    """Find each key's slot, or the free one where it belongs. Returns how many keys were inserted."""
    inserted, mask = 0, len(table) - 1
    for row in range(len(keys)):
        slot = keys[row] & mask
        while table[slot] != keys[row] and table[slot] != NO_KEY:
            slot = (slot + 1) & mask
        if insert and table[slot] == NO_KEY:
            table[slot] = keys[row]
            inserted += 1
        slots[row] = slot
    return inserted


@kernel(reads(np.int64), reads(np.int64), writes(np.int64))
def _find_rows(table: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> int:
    """Fill the start of `rows` with the places of the keys that the table holds. Returns their number."""
    found, mask = 0, len(table) - 1
    for row in range(len(keys)):
        slot = keys[row] & mask
        while table[slot] != keys[row] and table[slot] != NO_KEY:
            slot = (slot + 1) & mask
        rows[found] = row
        found += table[slot] != NO_KEY
    return found
