"""Migrating a store from format 1. No other module knows that format.

The migration first marks the store as format 2, which stops older servers from writing. It then copies a few
keys at a time through the ordinary write path and removes them. Copying a key twice changes nothing, so after
a crash the next start simply goes on with the keys that are left.
"""

import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import apsw
import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from wearout.data.log import DAY, MINUTE, Log, run_offsets
from wearout.data.schema import OPTIONAL_COLUMNS, ExtraColumns, kinds_of
from wearout.runtime.progress import notes
from wearout.runtime.threads import row_spans
from wearout.serving.state import cells, change_log, layout
from wearout.serving.state.event_clock import EventClock
from wearout.serving.state.layout import HEADER, MIN_TIME, Attributes, Header, Needs, format_version
from wearout.serving.state.records import FIXED_COLUMNS, Incoming, is_alive
from wearout.serving.state.state import State, batched
from wearout.serving.state.user_history import decode_user, encode_user
from wearout.serving.stores.base import Store, StoreUnavailable, Transaction, Values
from wearout.serving.stores.sqlite import SqliteStore

# The keys of format 1. These four are followed by a user's id:
_NEWEST_EVENTS, _OLDER_RECORDS, _OLDER_TEXTS, _USER_ATTRIBUTES = b"r:", b"s:", b"t:", b"u:"
# these two by an item's key:
_ITEM_CELLS, _ITEM_ATTRIBUTES = b"c:", b"i:"
_JOURNAL = b"journal"
_ARCHIVE = b"\xff"
"""After a user's id, it starts the name of an archive, which is laid out like a user of its own."""
_TEXT_COLUMNS = (
    *("item_id", "impression_id", "category", "base_score", "dwell"),
    *("gender", "age", "published", "arm"),
)
_KEYS_AT_ONCE = 256
_MIGRATED_PERIOD = layout.SHARED + b"migrated-period"
"""Until `recover_deletions` has run, the times of the first and the last event that were migrated."""


class _OldHeader(msgspec.Struct):
    retention: int | None
    oldest: int
    newest: int
    horizon: int
    further: ExtraColumns
    recorded: frozenset[str]
    of_items: frozenset[str]
    of_users: frozenset[str]
    clicks_only: bool


class _OldKeys:
    """The keys of format 1 in Redis, where they lie beside the new ones."""

    def __init__(self, store: Store):
        self._store = store

    def read(self, keys: Sequence[bytes]) -> Values:
        return self._store.read(keys, patient=True)

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        return self._store.keys(prefix)

    def remove(self, keys: Sequence[bytes]) -> None:
        self._store.update(lambda change: change.writes.update(dict.fromkeys(keys)), frees_space=True)

    def stop_old_writers(self) -> None:
        """In Redis, the new header does that, because it takes the old one's key."""

    def drop(self) -> None:
        """Remove what is left once the migration is complete."""


class _OldTables(_OldKeys):
    """The keys of format 1 in SQLite, where a value is the concatenation of rows in two tables."""

    def __init__(self, store: SqliteStore):
        self._sql = partial(store.sql_transaction, durable=False)

    def exist(self) -> bool:
        with self._sql() as connection:
            return connection.table_exists(None, "entries")

    def _execute(self, statement: str, *arguments: Any) -> list[Any]:
        with self._sql() as connection:
            return connection.execute(statement, arguments).fetchall()

    def read(self, keys: Sequence[bytes]) -> Values:
        parts: dict[bytes, list[bytes]] = {key: [] for key in keys}
        for key, _, value in self._execute(
            "SELECT key, part, value FROM entries WHERE key IN carray(?1) UNION ALL "
            "SELECT key, 1 << 62, value FROM waiting WHERE key IN carray(?1) ORDER BY 1, 2",
            apsw.carray(tuple(keys)),
        ):
            parts[key].append(value)
        return [b"".join(parts[key]) or None for key in keys]

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        rows = self._execute(
            "SELECT key FROM entries WHERE key >= ?1 AND key < ?2 UNION "
            "SELECT key FROM waiting WHERE key >= ?1 AND key < ?2",
            prefix,
            prefix[:-1] + bytes([prefix[-1] + 1]),
        )
        return (key for (key,) in rows)

    def remove(self, keys: Sequence[bytes]) -> None:
        for table in ("entries", "waiting"):
            self._execute(f"DELETE FROM {table} WHERE key IN carray(?)", apsw.carray(tuple(keys)))

    def stop_old_writers(self) -> None:
        self._execute(
            "UPDATE entries SET value = CAST(json_set(CAST(value AS TEXT), '$.version', 2) AS BLOB) "
            "WHERE key = ?",
            HEADER,
        )

    def drop(self) -> None:
        self._execute(
            "DROP TABLE IF EXISTS entries; DROP TABLE IF EXISTS waiting; DROP TABLE IF EXISTS waiting_size"
        )


def migrate(store: Store) -> None:
    """Bring a store of format 1 to the current format, in place. Any other store is left as it is."""
    old = _old_keys(store)
    if old is None:
        return
    try:
        old.stop_old_writers()
        if original := _start(store, old.read([HEADER])[0]):
            notes.warning(f"Migrating {store.name} to format 2. Earlier releases cannot open it afterwards.")
            _copy(old, original, store, remove=True)
        old.drop()
    except StoreUnavailable:
        if _old_keys(store) is not None:  # Otherwise another process has finished, and dropped the tables.
            raise
    else:
        store.erase_removed()


@contextmanager
def in_current_format(store: Store) -> Iterator[Store]:
    """Yield the store for reading; or for format 1 a temporary copy, so that its servers are not stopped."""
    old = _old_keys(store)
    original = old.read([HEADER])[0] if old else None
    if old is None or original is None or format_version(original) != 1:
        migrate(store)
        yield store
        return
    with tempfile.TemporaryDirectory() as folder, closing(SqliteStore(Path(folder) / "copy.db")) as copy:
        _copy(old, _start(copy, original), copy, remove=False)
        yield copy


def recover_deletions(state: State, history: Iterable[Log]) -> None:
    """Before the first history is loaded into a migrated store, find the users who were deleted earlier.

    Format 1 kept no tombstones. But if the store holds the history's events for at least half of its users,
    then it was loaded before, and the users whose events are gone have been deleted since.
    `history` is its buckets of whole users.
    """
    stored_period = state.store.read([_MIGRATED_PERIOD], patient=True)[0]
    if stored_period is None:
        return
    start, end = msgspec.json.decode(stored_period)
    users, tombstones = 0, {}
    for log in history:
        rows = np.flatnonzero((log.time >= max(start, state.header.horizon)) & (log.time <= end))
        offsets = run_offsets(log.user.codes[rows])
        keys = list(map(layout.user_key, log.user[rows[offsets[:-1]]].decode().cast(pl.String)))
        users += len(keys)
        for span in row_spans(len(keys), _KEYS_AT_ONCE):
            for place, value in enumerate(state.store.read(keys[span], patient=True), span.start):
                times = log.time[rows[offsets[place] : offsets[place + 1]]]
                # A deleted user may have come back. The minute allows for a file that has rounded its times.
                gone = times[times < decode_user(value).oldest_time - MINUTE]
                if len(gone):
                    tombstones[keys[place]] = int(gone[-1])
    if 2 * len(tombstones) > users:
        tombstones = {}

    def write(transaction: Transaction) -> None:
        for key, user in zip(tombstones, map(decode_user, transaction.get(list(tombstones))), strict=True):
            user.deleted_until = max(user.deleted_until, tombstones[key])
            transaction.set(key, encode_user(user))
        transaction.set(_MIGRATED_PERIOD, None)

    state.store.update(write)
    if tombstones:
        notes.warning(
            f"The migrated store lacks {len(tombstones):,} users of the history. They stay deleted."
        )


def _old_keys(store: Store) -> _OldKeys | None:
    if isinstance(store, SqliteStore):
        return tables if (tables := _OldTables(store)).exist() else None
    header = store.read([HEADER], patient=True)[0]
    is_old = header is not None and (format_version(header) == 1 or layout.decode_header(header).migrating)
    return _OldKeys(store) if is_old else None


def _start(store: Store, old_header: bytes | None) -> str:
    """Write the new header, unless it is there. Returns the old header, or "" if all has been copied."""

    def start(transaction: Transaction) -> str:
        stored = transaction.get([HEADER])[0]
        if stored and format_version(stored) != 1:
            return layout.decode_header(stored).migrating
        if not (original := stored or old_header):
            return ""
        old = msgspec.json.decode(original, type=_OldHeader)
        header = Header(
            clock=EventClock.starting_at(old.newest // DAY, old.retention)
            if old.newest > MIN_TIME
            else EventClock(),
            oldest=old.oldest,
            record_columns=tuple(
                (name, kind)
                for name, kind in kinds_of(old.further, *OPTIONAL_COLUMNS).items()
                if name in old.recorded and name not in FIXED_COLUMNS
            ),
            event_columns=old.recorded,
            item_columns=old.of_items,
            user_columns=old.of_users,
            clicks_only=old.clicks_only,
            migrating=original.decode(),
        ).meeting(Needs(old.retention, dict(old.further)))
        transaction.set(HEADER, msgspec.json.encode(header))
        return header.migrating

    return store.update(start, frees_space=True)


def _copy(old: _OldKeys, original_header: str, store: Store, *, remove: bool) -> None:
    header, state = msgspec.json.decode(original_header, type=_OldHeader), State(store, Needs())

    def batches(prefix: bytes, *companions: bytes) -> Iterator[tuple[list[bytes], list[Values]]]:
        """Names, with their values under each prefix. They are removed once the caller asks for more."""
        for keys in batched(old.keys(prefix), _KEYS_AT_ONCE):
            names = [key.removeprefix(prefix) for key in keys]
            keys = [each + name for name in names for each in (prefix, *companions)]
            values, step = old.read(keys), 1 + len(companions)
            present = [place for place in range(len(names)) if values[place * step]]
            yield [names[at] for at in present], [values[at * step : (at + 1) * step] for at in present]
            if remove:
                old.remove(keys)

    def histories() -> Iterator[Incoming]:
        for names, values in batches(_NEWEST_EVENTS, _OLDER_RECORDS, _OLDER_TEXTS):
            yield from _events(header, names, values)
            store.update(partial(_keep_attributes_of_expired_events, header, names, values))

    state.add_log(histories(), np.empty(0, np.int64))
    for names, values in batches(_USER_ATTRIBUTES):
        state.put(
            "users", {_user_id(name): _json(value) for name, (value,) in zip(names, values, strict=True)}
        )
    for names, values in batches(_ITEM_ATTRIBUTES):
        writes = {
            layout.ITEM + name: msgspec.msgpack.encode(Attributes(_json(value)))
            for name, (value,) in zip(names, values, strict=True)
        }
        store.update(partial(_write, writes, b""))
    for names, values in batches(_ITEM_CELLS):
        store.update(partial(_write, {}, _item_facts(header, names, values).tobytes()))
    for _ in batches(_JOURNAL):
        pass
    change_log.fold(store)
    period = msgspec.json.encode([max(header.oldest, header.horizon), header.newest])
    store.update(partial(_write, {_MIGRATED_PERIOD: period}, b""))
    state.change_header(lambda current: replace(current, migrating=""))


def _user_id(name: bytes) -> str:
    return _trimmed(name.partition(_ARCHIVE)[0].decode())


def _trimmed(id_: str) -> str:
    """Format 1 kept the white space around an id that came in a request. No request could name it now."""
    return id_.strip() or id_


def _keep_attributes_of_expired_events(
    header: _OldHeader, names: list[bytes], values: list[Values], transaction: Transaction
) -> None:
    """Format 1 kept these for good. So that no score changes, they stay for one more retention period."""
    for name, (newest, _, _) in zip(names, values, strict=True):
        attributes = msgspec.msgpack.decode(newest or b"")[6]
        if expired := {
            column: value for column, (time, value) in attributes.items() if time < header.horizon
        }:
            key = layout.user_key(_user_id(name))
            user = decode_user(transaction.get([key])[0])
            if user.deleted_until == MIN_TIME:
                user.last_known, user.last_known_time = expired, header.newest
                transaction.set(key, encode_user(user))


def _json(value: bytes | None) -> dict[str, Any]:
    return msgspec.json.decode(value or b"{}")


def _write(writes: dict[bytes, bytes], log_entry: bytes, transaction: Transaction) -> None:
    transaction.writes.update(writes)
    transaction.log_entry = log_entry


def _events(header: _OldHeader, names: list[bytes], values: list[Values]) -> Iterator[Incoming]:
    """The events of some users that have not expired."""
    users: list[str] = []
    words, lines = [np.empty((0, 6), np.int64)], []
    for name, (newest, older_records, older_texts) in zip(names, values, strict=True):
        fields = msgspec.msgpack.decode(newest or b"")
        groups, records, texts = (
            fields[0],
            (older_records or b"") + fields[7],
            (older_texts or b"") + fields[8],
        )
        # An event has one line of text. Where its copies disagreed, the line holds each, separated by tabs.
        variants = [line.split(b"\t") for line in texts.split(b"\n")[:-1]]
        copies = np.array([len(each) for each in variants], np.int64)
        words.append(np.frombuffer(records, "<i8").reshape(-1, 7 + groups)[:, :6].repeat(copies, axis=0))
        lines += [variant for each in variants for variant in each]
        users += [_user_id(name)] * len(words[-1])

    rows = np.concatenate(words)
    time, click_time, own_click_time = rows[:, :3].T
    position, shown, history = rows.view(np.float32)[:, 10], rows.view(bool)[:, 44], rows.view(bool)[:, 46]
    text_values = zip_longest(*map(msgspec.json.decode, lines))
    columns: dict[str, Sequence[Any]] = dict(
        zip((*_TEXT_COLUMNS, *dict(header.further)), text_values, strict=False)
    )
    columns["position"] = position.tolist()
    columns["item_id"] = list(map(_trimmed, columns.get("item_id", ())))
    columns = {name: own for name, own in columns.items() if name in {"item_id", *header.recorded}}
    events = Incoming(users, time, own_click_time, shown, columns, header.clicks_only)
    alive = is_alive(time, click_time, header.horizon)
    yield events.take(alive & ~history)
    yield dataclasses.replace(events.take(alive & history), history=True)


def _item_facts(header: _OldHeader, names: list[bytes], values: list[Values]) -> np.ndarray:
    """What the items' cells know beyond the stored events: first impressions, and attributes."""
    stored = [value or b"" for (value,) in values]
    items = np.frombuffer(b"".join(names), "<i8").repeat([len(value) // 24 for value in stored])
    old = np.column_stack((items, np.frombuffer(b"".join(stored), "<i8").reshape(-1, 3)))

    # A cell of kind 0 is laid out as a COUNT is now.
    counts = cells.compacted(cells.select(old, (cells.kinds(old) == 0) & (cells.times(old) < header.horizon)))
    shown = cells.select(counts, cells.impressions(counts) > 0)
    facts = [cells.earliest_firsts(cells.make(shown[:, 0], cells.times(shown), cells.FIRST))]
    groups = [name for name, kind in header.further if kind == "group"]
    for kind, name in enumerate(("published", "category", *groups), 2):
        own = cells.select(old, cells.kinds(old) == kind)
        facts.append(
            cells.newest_attributes(cells.attribute_cells(own[:, 0], cells.times(own), name, own[:, 2]))
        )
    return np.concatenate(facts)
