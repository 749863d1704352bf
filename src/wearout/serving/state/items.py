"""What a worker knows about items. It is cached, and the store's journal says exactly what to forget."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields

import numpy as np
from numba import boolean

from wearout.data.labels import NO_KEY
from wearout.data.log import MINUTE, NEVER
from wearout.data.schema import ITEM_ATTRIBUTES, kinds_of
from wearout.features.items import ItemRates
from wearout.runtime.compiled import kernel, reads, writes
from wearout.runtime.threads import row_spans
from wearout.serving.columns import as_array
from wearout.serving.state import item_counters as cells
from wearout.serving.state import layout
from wearout.serving.state.digests import Digests
from wearout.serving.state.layout import Header, decode_attributes, item_keys
from wearout.serving.state.state import attribute_kinds
from wearout.serving.stores.base import JOURNAL, JOURNAL_LENGTH, Store, Values, notice_key

Columns = Mapping[str, np.ndarray]
Compute = Callable[[np.ndarray], Columns]
"""From ascending item keys, a row for each."""

_EMPTY, _STALE, _FRESH = range(-(1 << 62), -(1 << 62) + 3)
_FEWEST_SLOTS, _MOST_SLOTS = 1 << 13, 1 << 20
_ITEMS_AT_ONCE = 128
_RATE_FIELDS = [field.name for field in fields(ItemRates)]


class _Cache:
    """Rows by item key, each good while its stamp is the one asked for. It starts afresh when half full."""

    def __init__(self) -> None:
        self._reset(_FEWEST_SLOTS)

    def _reset(self, slots: int) -> None:
        self._keys, self.stamps, self._used = np.zeros(slots, np.int64), np.full(slots, _EMPTY), 0
        self.columns: dict[str, np.ndarray] = {}

    def find(self, items: np.ndarray, stamp: int, online: bool, compute: Compute) -> np.ndarray:
        """The items' slots in `columns`. Without the store, stale rows must do, and new ones start stale."""
        if 2 * (self._used + len(items)) > len(self._keys):
            self._reset(max(min(4 * len(self._keys), _MOST_SLOTS), 4 << len(items).bit_length()))
        slots = np.empty(len(items), np.int64)
        self._used += _find(self._keys, items, True, slots)
        wanted = self.stamps[slots] != stamp if online else self.stamps[slots] == _EMPTY
        if np.count_nonzero(wanted):
            keys, places = np.unique(items[wanted], return_index=True)
            for part in row_spans(len(keys), _ITEMS_AT_ONCE):
                rows = slots[wanted][places[part]]
                for name, column in compute(keys[part]).items():
                    if name not in self.columns:
                        self.columns[name] = np.zeros((len(self._keys), *column.shape[1:]), column.dtype)
                    self.columns[name][rows] = column
                self.stamps[rows] = stamp if online else _STALE
        return slots

    def holding(self, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those changes whose item has a row that is not stale, and the slots of these rows."""
        slots = np.empty(len(changes), np.int64)
        _find(self._keys, changes[:, 0], False, slots)
        held = self.stamps[slots] > _STALE
        return changes.compress(held, axis=0), slots[held]

    def forget_all(self) -> None:
        np.minimum(self.stamps, _STALE, out=self.stamps)


@kernel(writes(np.int64), reads(np.int64), boolean, writes(np.int64))
def _find(table: np.ndarray, keys: np.ndarray, insert: bool, slots: np.ndarray) -> int:
    """Each key's slot, or the free one where it belongs. Returns how many were inserted."""
    inserted = 0
    for row in range(len(keys)):
        slot = keys[row] & len(table) - 1
        while table[slot] != keys[row] and table[slot] != NO_KEY:
            slot = slot + 1 & len(table) - 1
        if insert and table[slot] == NO_KEY:
            table[slot] = keys[row]
            inserted += 1
        slots[row] = slot
    return inserted


class ItemCaches:
    """One process's caches of a store's items."""

    def __init__(self, store: Store):
        self._store, self._lock = store, threading.Lock()
        self.header, self._position = Header(), 0
        self._rates: dict[Hashable, _Cache] = {}
        self._digests: dict[Hashable, Digests] = {}
        self._given, self._told = _Cache(), _Cache()

    def catch_up(self, header: Header, position: int) -> None:
        """Follow the journal as far as `position`."""
        with self._lock:
            if header is not self.header:
                if (header.identity, header.further) != (self.header.identity, self.header.further):
                    self._rates, self._digests, self._given, self._told = {}, {}, _Cache(), _Cache()
                    self._position = position
                if header.horizon != self.header.horizon:
                    for cache in self._rates.values():
                        cache.forget_all()
                self.header = header
            if position < self._position:  # Another thread was quicker, or the store lost its last changes.
                position = int(self._store.read([JOURNAL])[0] or 0)
            if position != self._position:
                self._follow(range(self._position + 1, position + 1))
                self._position = position

    def _follow(self, numbers: range) -> None:
        notices = self._notices(numbers) if 0 < len(numbers) <= JOURNAL_LENGTH else None
        if notices is None:
            for cache in (*self._rates.values(), self._given, self._told):
                cache.forget_all()
            for digests in self._digests.values():
                digests.clear()
            return
        for digests in self._digests.values():
            for number, notice in zip(numbers, notices, strict=True):
                digests.follow(cells.decode_notice(notice), number)
        self._forget(cells.decode_notice(b"".join(notices)))

    def _notices(self, numbers: range) -> list[bytes] | None:
        """None unless each is still there and says what changed."""
        notices = []
        for number, value in zip(numbers, self._store.read(list(map(notice_key, numbers))), strict=True):
            found, _, notice = (value or b"").partition(b":")
            if found != b"%d" % number or not notice:
                return None
            notices.append(notice)
        return notices

    def _forget(self, changes: np.ndarray) -> None:
        for cache in self._rates.values():
            held, slots = cache.holding(changes)
            if len(slots):
                time, first_shown = cells.times(held), cache.columns["first_shown"][slots]
                matters = (time // MINUTE < cache.stamps[slots]) | (time <= first_shown)
                cache.stamps[slots[matters & (cells.kinds(held) == cells.COUNT)]] = _STALE
        if self._given.columns:
            held, slots = self._given.holding(changes)
            self._given.stamps[slots[cells.kinds(held) == cells.GIVEN]] = _STALE
        if self._told.columns:
            held, slots = self._told.holding(changes)
            for name, kind in attribute_kinds(self.header).items():
                differs = (cells.kinds(held) == kind) & (
                    cells.values(held) != self._told.columns[name][slots]
                )
                self._told.stamps[slots[differs]] = _STALE

    def rates(
        self, item: np.ndarray, minute: int, retention: int, spans: tuple[int, ...], online: bool
    ) -> ItemRates:
        window = retention, spans

        def compute(keys: np.ndarray) -> Columns:
            counts = self._digests[window].counts(
                keys, minute, self.header.horizon, self._store if online else None
            )
            rates = counts.rates(keys, np.full(len(keys), minute * MINUTE), retention, spans)
            return {name: getattr(rates, name) for name in _RATE_FIELDS}

        with self._lock:
            if window not in self._rates:
                self._rates[window], self._digests[window] = _Cache(), Digests((retention // MINUTE, *spans))
            cache = self._rates[window]
            slots = cache.find(item, minute, online, compute)
            return ItemRates(*[cache.columns[name].take(slots, axis=0) for name in _RATE_FIELDS])

    def given(self, attribute: str, item: np.ndarray, online: bool) -> np.ndarray:
        """An attribute from item tables."""

        def compute(keys: np.ndarray) -> Columns:
            rows = decode_attributes(self._read(layout.ITEM, keys, online))
            kinds = kinds_of(self.header.further, *ITEM_ATTRIBUTES)
            return {name: as_array([row.get(name) for row in rows], kind) for name, kind in kinds.items()}

        with self._lock:
            slots = self._given.find(item, _FRESH, online, compute)
            return self._given.columns[attribute][slots]

    def told(self, attribute: str, item: np.ndarray, online: bool) -> np.ndarray:
        """An attribute as each item's newest event had it."""

        def compute(keys: np.ndarray) -> Columns:
            newest = cells.newest_attributes(cells.decode(self._read(layout.CELLS, keys, online)))
            columns = {}
            for name, kind in attribute_kinds(self.header).items():
                found = newest[cells.kinds(newest) == kind]
                columns[name] = np.full(len(keys), NEVER if kind == cells.PUBLISHED else NO_KEY)
                columns[name][found[:, 0]] = cells.values(found)
            return columns

        with self._lock:
            slots = self._told.find(item, _FRESH, online, compute)
            return self._told.columns[attribute][slots]

    def _read(self, prefix: bytes, keys: np.ndarray, online: bool) -> Values:
        return self._store.read(item_keys(prefix, keys)) if online else [None] * len(keys)


class LiveRates:
    """The `ItemRateSource` of one request, whose candidates share one time."""

    def __init__(self, caches: ItemCaches, online: bool):
        self._caches, self._online = caches, online

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        return self._caches.rates(item, int(time[0]) // MINUTE, retention, spans, self._online)
