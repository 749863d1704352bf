"""A worker's cache of items' rates and attributes, which it keeps exact by following the store's log."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import MINUTE, NEVER
from wearout.data.schema import ITEM_ATTRIBUTES, kinds_of
from wearout.features.items import ItemRates
from wearout.runtime.threads import row_spans
from wearout.serving.state import cells, layout
from wearout.serving.state.change_log import read_entries
from wearout.serving.state.embeddings import EmbeddingCache
from wearout.serving.state.group_lists import ListCache
from wearout.serving.state.item_counters import ItemRecords, marks_impression, withdraws_first
from wearout.serving.state.key_tables import find_slots, rows_among
from wearout.serving.state.layout import HEADER, Header, decode_attributes, decode_header, item_keys
from wearout.serving.state.records import as_array
from wearout.serving.stores.base import LOG_END, Conflict, ReadValues, Store, retrying

CacheColumns = Mapping[str, np.ndarray]

_EMPTY, _STALE, _FRESH = range(-(1 << 62), -(1 << 62) + 3)
"""Stamps of cached rows. A row of rates is stamped with its minute instead of `_FRESH`."""
_FEWEST_SLOTS, _MOST_SLOTS = 1 << 13, 1 << 20
_ITEMS_PER_READ = 512
_LOG_POSITION = "log position"
"""A cached column: the log position of the stored record that a row was computed from."""


class _RowCache:
    """A hash table with a row for each item key. When it is half full, it is emptied and enlarged."""

    def __init__(self) -> None:
        self._reset(_FEWEST_SLOTS)

    def _reset(self, slots: int) -> None:
        self._keys, self.stamps, self._used = np.zeros(slots, np.int64), np.full(slots, _EMPTY), 0
        self.columns: dict[str, np.ndarray] = {}

    def find(
        self, items: np.ndarray, stamp: int, online: bool, compute: Callable[[np.ndarray], CacheColumns]
    ) -> np.ndarray:
        """The items' slots in `columns`. Rows without this `stamp` are computed, from ascending keys.

        Unless `online`, any cached row will do, and a newly computed one counts as stale.
        """
        if 2 * (self._used + len(items)) > len(self._keys):
            self._reset(max(min(4 * len(self._keys), _MOST_SLOTS), 4 << len(items).bit_length()))
        slots = np.empty(len(items), np.int64)
        self._used += find_slots(self._keys, items, True, slots)
        wanted = self.stamps[slots] != stamp if online else self.stamps[slots] == _EMPTY
        if np.count_nonzero(wanted):
            keys, places = np.unique(items[wanted], return_index=True)
            wanted_slots = slots[wanted][places]
            for part in row_spans(len(keys), _ITEMS_PER_READ):
                for name, column in compute(keys[part]).items():
                    if name not in self.columns:
                        self.columns[name] = np.zeros((len(self._keys), *column.shape[1:]), column.dtype)
                    self.columns[name][wanted_slots[part]] = column
                self.stamps[wanted_slots[part]] = stamp if online else _STALE
        return slots

    def affected(self, changes: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log cells that are news to a row that is not stale, and the slot of that row for each."""
        slots = np.empty(len(changes), np.int64)
        find_slots(self._keys, changes[:, 0], False, slots)
        is_news = self.stamps[slots] > _STALE
        if _LOG_POSITION in self.columns:
            is_news &= positions > self.columns[_LOG_POSITION][slots]
        return cells.select(changes, is_news), slots[is_news]

    def make_stale(self) -> None:
        np.minimum(self.stamps, _STALE, out=self.stamps)


class _LogTail:
    """A copy of the log's cells after position `start` and up to `end`."""

    def __init__(self, start: int):
        self.start = self.end = start
        self._size = 0
        self._words = np.empty((5, 0), np.int64)
        """The cells' four words and their positions, by column, so that the items can be scanned quickly."""

    def extend(self, changes: np.ndarray, positions: np.ndarray, end: int) -> None:
        size = self._size + len(changes)
        if size > self._words.shape[1]:
            old, self._words = self._words, np.empty((5, 2 * size), np.int64)
            self._words[:, : self._size] = old[:, : self._size]
        self._words[:4, self._size : size], self._words[4, self._size : size] = changes.T, positions
        self._size, self.end = size, end

    def drop_up_to(self, start: int) -> None:
        first = self._words[4, : self._size].searchsorted(start, "right")
        self._words = self._words[:, first : self._size].copy()
        self._size, self.start = self._words.shape[1], start

    def of_items(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells of some items, and their positions."""
        words = self._words.take(rows_among(self._words[0, : self._size], items), axis=1)
        return np.ascontiguousarray(words[:4].T), words[4]


class ItemCache:
    """What one process knows about a store's items. It is safe to share between threads.

    With `online=False`, its methods do not touch the store, and answer from whatever is still cached.
    """

    def __init__(self, store: Store):
        self._store, self._lock = store, threading.Lock()
        self.lists, self.embeddings = ListCache(store), EmbeddingCache(store)
        self._start_over(Header())

    def _start_over(self, header: Header) -> None:
        self.header, self._log = header, _LogTail(header.log_start)
        self._rates: dict[tuple[int, ...], _RowCache] = {}
        """By the lengths of the windows, in minutes."""
        self._from_table = _RowCache()
        self._from_events: dict[str, _RowCache] = {}

    def catch_up(self, header: Header, log_end: int) -> None:
        """Follow the log as far as `log_end`, which was read together with `header`."""
        with self._lock:
            if header is self.header and log_end >= self._log.end:
                with suppress(Conflict):
                    self._follow(header, log_end)
                    return
            # Another thread may have caught up further since these were read. Only a fresh read can tell
            # that from a store that has lost its newest writes.
            retrying(self._follow_to_the_end)

    def _follow_to_the_end(self) -> None:
        header, log_end = self._store.read([HEADER, LOG_END])
        self._follow(decode_header(header), int(log_end or 0))

    def _follow(self, header: Header, log_end: int) -> None:
        is_same_store = header.identity == self.header.identity
        is_same_store &= header.extra_columns == self.header.extra_columns
        if not is_same_store or not header.log_start <= self._log.end <= log_end:
            self._start_over(header)
        if header.horizon != self.header.horizon:
            for cache in self._rates.values():
                cache.make_stale()
        self.header = header
        if header.log_start > self._log.start:
            self._log.drop_up_to(header.log_start)
        if log_end > self._log.end:
            changes, positions = read_entries(self._store.read, self._log.end, log_end)
            self._log.extend(changes, positions, log_end)
            self._apply(changes, positions)

    def _apply(self, changes: np.ndarray, positions: np.ndarray) -> None:
        """Update the cached rows that new log cells change, or mark them stale."""
        for windows, cache in self._rates.items():
            news, slots = cache.affected(changes, positions)
            if len(slots):
                self._update_rates(cache, windows, news, slots)
        if self._from_table.columns:
            news, slots = self._from_table.affected(changes, positions)
            self._from_table.stamps[slots[cells.kinds(news) == cells.REPLACED]] = _STALE
        for name, cache in self._from_events.items():
            news, slots = cache.affected(changes, positions)
            if len(slots):
                is_named = (cells.kinds(news) == cells.ATTRIBUTE) & (news[:, 3] == cells.name_key(name))
                cache.stamps[slots[is_named & (news[:, 2] != cache.columns["word"][slots])]] = _STALE

    def _update_rates(
        self, cache: _RowCache, windows: tuple[int, ...], news: np.ndarray, slots: np.ndarray
    ) -> None:
        time, first_shown = cells.times(news), cache.columns["first_shown"]
        minutes_ago = cache.stamps[slots] - time // MINUTE
        late = np.flatnonzero((minutes_ago > 0) & (cells.kinds(news) == cells.COUNT))
        if len(late := late[time[late] // MINUTE >= self.header.horizon // MINUTE]):
            in_window = minutes_ago[late, None] <= np.array(windows)
            added = in_window[:, :, None] * cells.tallies(news)[late, None, :]
            np.add.at(cache.columns["tallies"], slots[late], added.astype(np.int64))
        if (time // MINUTE <= first_shown[slots] // MINUTE).any():
            shown = marks_impression(news)
            np.minimum.at(first_shown, slots[shown], time[shown])
            cache.stamps[slots[withdraws_first(news, first_shown[slots])]] = _STALE

    def rates(
        self, item: np.ndarray, minute: int, retention: int, spans: tuple[int, ...], online: bool
    ) -> ItemRates:
        """The items' rates in the whole minutes before `minute`. See `ItemRateSource` for the arguments."""
        longest = retention // MINUTE
        windows = (longest, *(min(span, longest) for span in spans))

        def compute(keys: np.ndarray) -> CacheColumns:
            starts = np.maximum(minute - np.array([*windows, 0]), self.header.horizon // MINUTE)
            records, changes = self._read_records(keys, online)
            sums, first_shown = records.count(changes, starts * MINUTE)
            tallies = sums[:, ::-1].cumsum(axis=1)[:, ::-1]
            return {"tallies": tallies, "first_shown": first_shown, _LOG_POSITION: records.positions}

        with self._lock:
            if windows not in self._rates:
                self._rates[windows] = _RowCache()
            cache = self._rates[windows]
            slots = retrying(lambda: cache.find(item, minute, online, compute))
            tallies = cache.columns["tallies"].take(slots, axis=0)
            return ItemRates(tallies.astype(np.float32), cache.columns["first_shown"][slots])

    def from_table(self, attribute: str, item: np.ndarray, online: bool) -> np.ndarray:
        """An attribute of each item, as a table or a PUT gave it."""

        def compute(keys: np.ndarray) -> CacheColumns:
            stored = self._reader(online)(item_keys(layout.ITEM, keys))
            rows = [decode_attributes(value).values for value in stored]
            kinds = kinds_of(self.header.extra_columns, *ITEM_ATTRIBUTES)
            return {name: as_array([row.get(name) for row in rows], kind) for name, kind in kinds.items()}

        with self._lock:
            slots = self._from_table.find(item, _FRESH, online, compute)
            return self._from_table.columns[attribute][slots]

    def from_events(self, attribute: str, item: np.ndarray, online: bool) -> np.ndarray:
        """An attribute of each item, as its newest event with that attribute had it."""
        kind = kinds_of(self.header.extra_columns, *ITEM_ATTRIBUTES)[attribute]
        missing = {"time": NEVER, "number": np.float32(np.nan).view(np.int32)}.get(kind, NO_KEY)

        def compute(keys: np.ndarray) -> CacheColumns:
            records, changes = self._read_records(keys, online)
            newest = records.newest_attributes(changes)
            newest = newest[newest[:, 3] == cells.name_key(attribute)]
            words = np.full(len(keys), missing, np.int64)
            words[newest[:, 0]] = newest[:, 2]
            return {"word": words, _LOG_POSITION: records.positions}

        with self._lock:
            if attribute not in self._from_events:
                self._from_events[attribute] = _RowCache()
            cache = self._from_events[attribute]
            slots = cache.find(item, _FRESH, online, compute)
            words = cache.columns["word"][slots]
        return words.astype(np.int32).view(np.float32) if kind == "number" else words

    def _read_records(self, keys: np.ndarray, online: bool) -> tuple[ItemRecords, np.ndarray]:
        """Some items' records, and the cells of the log that they do not include yet."""
        records = ItemRecords(keys, self._reader(online))
        return records, records.unapplied(*self._log.of_items(keys if online else keys[:0]))

    def _reader(self, online: bool) -> ReadValues:
        return self._store.read if online else lambda keys: [None] * len(keys)


@dataclass(frozen=True)
class LiveRates:
    """The `ItemRateSource` of one request, whose candidates all have the same time."""

    cache: ItemCache
    online: bool

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        return self.cache.rates(item, int(time[0]) // MINUTE, retention, spans, self.online)
