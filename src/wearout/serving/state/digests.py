"""Items' counts in brief, so that a worker reads an item's weeks of cells once an hour and not once a minute.

Within the coming hour, only the minutes that the ends of a window will pass over need to be told apart. A
digest keeps those, and one sum for each stretch between them; or all the cells, if they are few. New counts
reach it through the journal.
"""

from dataclasses import dataclass

import numpy as np

from wearout.data.log import MINUTE
from wearout.features.items import ItemCounts
from wearout.runtime.threads import row_spans
from wearout.serving.state import item_counters as cells
from wearout.serving.state.layout import CELLS, MIN_TIME, item_keys
from wearout.serving.stores.base import JOURNAL, Store

_MINUTES = 60
_MOST_BYTES, _BYTES_BESIDE_CELLS = 64 << 20, 256
_LONG = 512 * cells.CELL_BYTES
_ITEMS_AT_ONCE = 32


@dataclass(slots=True)
class _Digest:
    cells: bytes
    position: int
    """The last notice that the store's cells already held when they were read."""
    first_minute: int | None = None
    """Of the hour for which the cells are summed; None if they are as the store has them."""

    def serves(self, minute: int) -> bool:
        return self.first_minute is None or 0 <= minute - self.first_minute < _MINUTES


class Digests:
    """For windows of certain lengths, in minutes. It starts afresh when it is full."""

    def __init__(self, windows: tuple[int, ...]):
        self._ends = np.unique(-np.array([0, *windows]))
        """Of the windows, in minutes from now; `_edges` are where they come to lie within the hour."""
        self._edges = np.unique(np.arange(_MINUTES + 1) + self._ends[:, None])
        self.clear()

    def clear(self) -> None:
        self._digests: dict[int, _Digest] = {}
        self._size = 0

    def counts(self, keys: np.ndarray, minute: int, horizon: int, store: Store | None) -> ItemCounts:
        """Counts that are exact for these windows at this minute. Without a store, whatever is at hand."""
        if self._size > _MOST_BYTES:
            self.clear()
        digests, wanted = self._digests, keys.tolist()
        if store:
            lacking = [key for key in wanted if key not in digests or not digests[key].serves(minute)]
            for part in row_spans(len(lacking), _ITEMS_AT_ONCE):
                self._read(lacking[part], minute, horizon, store)
        found = [digest.cells if digest else None for digest in map(digests.get, wanted)]
        return cells.item_counts(keys, found, np.maximum(minute + self._ends, horizon // MINUTE))

    def _read(self, keys: list[int], minute: int, horizon: int, store: Store) -> None:
        journal, *stored = store.read([JOURNAL, *item_keys(CELLS, np.array(keys))])
        position, long = int(journal or 0), []
        for key, value in zip(keys, stored, strict=True):
            self._forget(key)
            self._digests[key] = digest = _Digest(value or b"", position)
            self._size += len(digest.cells) + _BYTES_BESIDE_CELLS
            if len(digest.cells) > cells.CELL_BYTES * len(self._edges):
                long.append(digest)
        if long:
            self._shorten(long, minute, horizon)

    def follow(self, changes: np.ndarray, number: int) -> None:
        """Take in the changes of one notice."""
        if not self._digests:
            return
        changes = changes.compress(cells.kinds(changes) == cells.COUNT, axis=0)
        for key in cells.withdrawn(changes).tolist():  # Its first showing may be gone.
            self._forget(key)
        items, parts = cells.by_item(changes)
        longest = _LONG + cells.CELL_BYTES * len(self._edges)
        for key, part in zip(items.tolist(), parts, strict=True):
            digest = self._digests.get(key)
            if digest and digest.position < number:
                digest.cells += part
                self._size += len(part)
                if len(digest.cells) > longest and digest.first_minute is not None:
                    self._shorten([digest], digest.first_minute, MIN_TIME)
                if len(digest.cells) > longest:
                    self._forget(key)

    def _shorten(self, digests: list[_Digest], minute: int, horizon: int) -> None:
        edges = np.maximum(minute + self._edges, horizon // MINUTE)
        counts = cells.item_counts(np.arange(len(digests)), [digest.cells for digest in digests], edges)
        for digest, summed in zip(digests, cells.encode_counts(counts), strict=True):
            if summed is not None:
                self._size += len(summed) - len(digest.cells)
                digest.cells, digest.first_minute = summed, minute

    def _forget(self, key: int) -> None:
        if digest := self._digests.pop(key, None):
            self._size -= len(digest.cells) + _BYTES_BESIDE_CELLS
