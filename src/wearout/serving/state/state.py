"""Everything that changes a store: events, attributes, deletion and expiry. One logic for all stores."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from wearout.data.labels import keys_of
from wearout.data.schema import USER_ATTRIBUTES
from wearout.errors import InputError
from wearout.io.side_tables import Side
from wearout.runtime.progress import notes
from wearout.runtime.threads import row_spans
from wearout.serving.columns import as_array, lacking
from wearout.serving.ingest import dated
from wearout.serving.state import item_counters as cells
from wearout.serving.state import layout, records
from wearout.serving.state.group_commit import SharedCommit
from wearout.serving.state.layout import Header, Needs, decode_header, item_keys, user_keys
from wearout.serving.state.records import Incoming, Rows
from wearout.serving.state.user_history import Writer, decode_recent
from wearout.serving.stores.base import (
    JOURNAL_LENGTH,
    Conflict,
    Store,
    StoreUnavailable,
    Transaction,
    notice_key,
)

_CELLS_BETWEEN_COMPACTIONS = 512
_LONGEST_NOTICE, _MOST_NOTICES = 4096, 64
_ANYTHING = b""
"""The notice that anything may have changed."""
_KEYS_AT_ONCE = 64


class State:
    """A store, as seen by a process with certain needs. Methods may raise `StoreUnavailable`."""

    def __init__(self, store: Store, needs: Needs):
        self.store, self._needs = store, Needs()
        self.header = Header()
        """As last read."""
        self._add_shared = SharedCommit(self.add_each)
        self._chance = random.Random()
        self._patience: dict[bytes, int] = {}
        """For items with many cells: how many bytes should come before all are rewritten again."""
        self.require(needs)

    def require(self, needs: Needs) -> None:
        """Have the store keep this too. No process can take away what another has asked for."""

        def widen(transaction: Transaction) -> Header:
            return self._save_header(transaction, self._read_header(transaction).meeting(needs))

        stored = decode_header(self.store.read([layout.HEADER], patient=True)[0])
        self.header = stored if stored.meeting(needs) == stored else self.store.update(widen)
        self._needs |= needs

    def keep_for(self, retention: int) -> None:
        """Set the store's retention, which is the only way to shorten it."""
        if self._needs.retention is not None and retention < self._needs.retention:
            raise InputError("The store must keep events as long as the model and the policy look back.")
        self._needs = Needs(retention, self._needs.further)
        self.header = self.store.update(
            lambda change: self._save_header(change, replace(self._read_header(change), retention=retention))
        )

    def add(self, incoming: Incoming) -> int:
        """Take all of these events or none. Returns how many were too old to matter."""
        return self._add_shared(incoming) if len(incoming.time) else 0

    def add_each(self, parts: Sequence[Incoming], *, bulk: bool = False) -> list[int]:
        """`add` for several batches, in one transaction. After a `bulk` load, the caller compacts."""
        self.header, admitted, appended = self.store.update(partial(self._add, Incoming.joined(parts), bulk))
        if not bulk:
            self._compact_some(appended)
        bounds = pairwise(accumulate((len(part.time) for part in parts), initial=0))
        return [int(np.count_nonzero(~admitted[start:stop])) for start, stop in bounds]

    def _compact_some(self, appended: Mapping[bytes, bytes]) -> None:
        """By chance, so that no writer has to read an item's cells to learn how many there are."""
        least, chance = cells.CELL_BYTES * _CELLS_BETWEEN_COMPACTIONS, self._chance.random
        due = [
            key for key, value in appended.items() if chance() * self._patience.get(key, least) < len(value)
        ]
        with suppress(StoreUnavailable):  # The events are safe, and the cells are right as they are.
            self.compact(due)

    def _add(
        self, incoming: Incoming, bulk: bool, transaction: Transaction
    ) -> tuple[Header, np.ndarray, dict[bytes, bytes]]:
        header = self._read_header(transaction).after(incoming.time)
        if not header.recorded.issuperset(incoming.columns):
            header = replace(header, recorded=header.recorded.union(incoming.columns))
        if header.clicks_only and not incoming.clicks_only:
            header = replace(header, clicks_only=False)
        self._save_header(transaction, header)

        users, rows = incoming.pack(header)
        writer = Writer(transaction, header, [user.encode() for user in users])
        _note_traits(writer, rows, incoming)
        changes = [_attributes(rows, incoming, header)]
        admitted = rows.records.alive(header.horizon)
        if not admitted.all():
            # No window reaches an expired showing, but it may be its item's first.
            old = rows.records.take(np.flatnonzero(rows.records.shown & ~admitted))
            changes.append(cells.views(old[records.ITEM], old[records.TIME], old.position, 1))
            rows = rows.take(np.flatnonzero(admitted))
        changes.append(writer.add(rows))
        appended = _append(transaction, np.concatenate(changes))
        if bulk:  # Following it would cost a worker more than starting afresh.
            transaction.notices = [_ANYTHING]
        return header, admitted, appended

    def put(self, side: Side, attributes: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace the attributes of each item or user, all or none."""
        ids = list(attributes)
        keys = item_keys(layout.ITEM, keys_of(ids)) if side == "items" else user_keys(layout.USER, ids)
        names = frozenset().union(*attributes.values())
        known = [
            {name: value for name, value in row.items() if value is not None} for row in attributes.values()
        ]

        def put(transaction: Transaction) -> Header:
            for key, row in zip(keys, known, strict=True):
                transaction.set(key, msgspec.json.encode(row) if row else None)
            header = self._read_header(transaction)
            if side == "users":
                return self._save_header(transaction, replace(header, of_users=header.of_users | names))
            _announce(transaction, cells.changes(keys_of(ids), 0, cells.GIVEN))
            return self._save_header(transaction, replace(header, of_items=header.of_items | names))

        self.header = self.store.update(put)

    def delete_user(self, user: bytes) -> None:
        def delete(transaction: Transaction) -> dict[bytes, bytes]:
            transaction.set(layout.USER + user, None)
            writer = Writer(transaction, self._read_header(transaction), [user])
            return _append(transaction, writer.remove())

        self._compact_some(self.store.update(delete))

    def sweep(self) -> Iterator[None]:
        """Remove what has expired, pausing after each small transaction."""
        horizon = self.store.update(self._read_header).horizon
        for keys in _batched(self.store.keys(layout.RECENT), _KEYS_AT_ONCE):
            found = zip(keys, self.store.read(keys, patient=True), strict=True)
            due = [key for key, value in found if decode_recent(value).oldest < horizon]
            if due:
                self.store.update(partial(self._expire, [key.removeprefix(layout.RECENT) for key in due]))
            yield
        for keys in _batched(self.store.keys(layout.CELLS), _KEYS_AT_ONCE):
            self.compact(keys)
            yield

        def finish(transaction: Transaction) -> Header:
            for number in range(JOURNAL_LENGTH):
                transaction.set(notice_key(number), None)
            header = self._read_header(transaction)
            return self._save_header(transaction, replace(header, swept=max(header.swept, horizon)))

        self.header = self.store.update(finish)
        self.store.release_space()
        if self.header.oldest < horizon:
            notes.info(f"Removed the events from before {dated(horizon)}. --keep-days keeps them for longer.")

    def _expire(self, names: list[bytes], transaction: Transaction) -> None:
        _append(transaction, Writer(transaction, self._read_header(transaction), names).expire())

    def compact(self, keys: Sequence[bytes]) -> None:
        """Shrink these items' cells. One that another writer is busy with is left for later."""

        def compact(part: Sequence[bytes], transaction: Transaction) -> None:
            for key, value in zip(
                part, cells.compact(transaction.get(part), self.header.horizon), strict=True
            ):
                transaction.set(key, value)
                if (
                    len(value) // 4 > cells.CELL_BYTES * _CELLS_BETWEEN_COMPACTIONS
                    and len(self._patience) < 100_000
                ):
                    self._patience[key] = len(value) // 4

        for part in _batched(keys, _KEYS_AT_ONCE):
            try:
                self.store.update(partial(compact, part), optional=True)
            except Conflict:
                for half in (part[::2], part[1::2]) if len(part) > 1 else ():
                    self.compact(half)

    def _read_header(self, transaction: Transaction) -> Header:
        return decode_header(transaction.get([layout.HEADER])[0]).meeting(self._needs)

    def _save_header(self, transaction: Transaction, header: Header) -> Header:
        if header != decode_header(transaction.seen[layout.HEADER]):
            transaction.set(layout.HEADER, msgspec.json.encode(header))
        return header


def _batched(keys: Iterable[bytes], size: int) -> Iterator[list[bytes]]:
    """Lists of distinct keys."""
    remaining = iter(keys)
    while part := list(dict.fromkeys(islice(remaining, size))):
        yield part


def attribute_kinds(header: Header) -> dict[str, int]:
    """The item attributes that events can tell, with their kind of cell."""
    groups = {name: kind for kind, name in enumerate(header.groups, cells.FIRST_GROUP)}
    return {"published": cells.PUBLISHED, "category": cells.CATEGORY, **groups}


def _attributes(rows: Rows, incoming: Incoming, header: Header) -> np.ndarray:
    item, time = rows.records[records.ITEM], rows.records[records.TIME]
    made = [cells.changes(item[:0], 0, cells.GIVEN)]
    for name, kind in attribute_kinds(header).items():
        if name in incoming.columns:
            if kind == cells.PUBLISHED:
                value = as_array(incoming.columns[name], "time")
            else:
                value = rows.records[records.CATEGORY + kind - cells.CATEGORY]
            known = ~lacking(value, "time" if kind == cells.PUBLISHED else "group")
            made.append(cells.changes(item, time, kind, value).compress(known, axis=0))
    found = np.concatenate(made)
    return cells.newest_attributes(found) if len(rows) > 64 else found


def _note_traits(writer: Writer, rows: Rows, incoming: Incoming) -> None:
    for name in USER_ATTRIBUTES:
        if name in incoming.columns:
            told = set(zip(rows.owner.tolist(), incoming.time.tolist(), incoming.columns[name], strict=True))
            for user, time, value in told:
                traits = writer.recents[user].traits
                if value is not None and (name not in traits or (time, value) > traits[name]):
                    traits[name] = (time, value)


def _append(transaction: Transaction, changes: np.ndarray) -> dict[bytes, bytes]:
    changes = changes.take(np.argsort(changes[:, 0], kind="stable"), axis=0)
    items, parts = cells.by_item(changes)
    appended = dict(zip(item_keys(layout.CELLS, items), parts, strict=True))
    transaction.additions |= appended
    _announce(transaction, changes)
    return appended


def _announce(transaction: Transaction, changes: np.ndarray) -> None:
    """In short notices, which bounds the journal's size."""
    parts = row_spans(len(changes), _LONGEST_NOTICE)
    transaction.notices = (
        [changes[part].tobytes() for part in parts] if len(parts) <= _MOST_NOTICES else [_ANYTHING]
    )
