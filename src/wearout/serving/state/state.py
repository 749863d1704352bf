"""Every change to a store, whatever its kind: events, attributes, deletion, expiry and shared values."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from wearout.data.labels import keys_of
from wearout.data.log import DAY
from wearout.data.schema import ITEM_ATTRIBUTES, SCHEMA, Kind
from wearout.data.strays import STRAY_GAP_YEARS, YEAR
from wearout.errors import InputError
from wearout.io.side_tables import Side
from wearout.runtime.progress import notes
from wearout.runtime.threads import row_spans
from wearout.serving.ingest import dated, now
from wearout.serving.state import cells, change_log, layout
from wearout.serving.state.embeddings import EMBEDDINGS_AT_ONCE, Replacing, write_embeddings
from wearout.serving.state.event_clock import QUORUM
from wearout.serving.state.group_commit import GroupCommit
from wearout.serving.state.group_lists import packed_lists, write_lists
from wearout.serving.state.health import HealthMonitor
from wearout.serving.state.history_writer import HistoryWriter
from wearout.serving.state.identities import People, under_people
from wearout.serving.state.layout import (
    MIN_TIME,
    Attributes,
    Header,
    Needs,
    decode_attributes,
    decode_header,
    item_keys,
    user_key,
)
from wearout.serving.state.records import FIXED_COLUMNS, ORIGIN, OUTCOME_TIME, Incoming, is_alive
from wearout.serving.state.reservations import Reservation, unexpired
from wearout.serving.state.user_history import UserRecord, decode_user, encode_user
from wearout.serving.stores.base import Result, Store, StoreUnavailable, Transaction

_FOLD_EVERY_ENTRIES = 4096
_FOLD_EVERY_BYTES = 8 << 20
"""A process folds the log once it has written this much. Every worker holds the unfolded part in memory."""
FOLD_BYTES_IN_BULK = 128 << 20
_MOST_FOLDS_BEHIND = 3
_SMALL_TIMES_END = STRAY_GAP_YEARS * YEAR
_USERS_PER_SWEEP_STEP = _LINKS_PER_COMMIT = 128


class State:
    """A store as one process uses it. It is safe to share between threads.

    Any method may raise `StoreUnavailable`, and is then safe to call again.

    Attributes:
        header: The store's header, as last read.
        monitor: The store's health.
        folds_in_background: Whether a thread calls `fold_if_due`, so that writers need not wait for folds.
    """

    def __init__(self, store: Store, needs: Needs):
        self.store, self.header, self.monitor = store, Header(), HealthMonitor(store)
        self.folds_in_background = False
        self._needs = Needs()
        self._group_commit = GroupCommit(self._add_together, store.events_per_commit)
        self._folding = threading.Lock()
        self._unfolded_bytes, self._fold_due = 0, False
        self.require(needs)

    def require(self, needs: Needs) -> None:
        """Have the store meet these needs too. No process can take away what another has asked for."""
        self.header = decode_header(self.store.read([layout.HEADER], patient=True)[0])
        if self.header.meeting(needs) != self.header:
            self.change_header(lambda header: header.meeting(needs))
        self._needs |= needs

    def keep_for(self, retention: int) -> None:
        """Set the store's retention, which is the only way to shorten it."""
        if self._needs.retention is not None and retention < self._needs.retention:
            raise InputError(
                "The store must keep events as long as the model and the policy look back, which is "
                f"{self._needs.retention / DAY:g} days. Raise --keep-days, or leave it out."
            )
        self._needs = Needs(retention, self._needs.extra_columns)
        if retention != self.header.retention:
            self.change_header(lambda header: header.with_retention(retention))

    def change_header(self, change: Callable[[Header], Header]) -> None:
        def work(transaction: Transaction) -> Header:
            return _write_header(transaction, change(self._read(transaction, [])[0]))

        self.header = self._commit(work, frees_space=True)  # A full store must accept a shorter retention.

    def add(self, batches: Sequence[Incoming]) -> list[int]:
        """Store batches of live events. Returns how many of each were ignored, as expired or as deleted."""
        parts = [list(self._in_commits(batch)) for batch in batches]
        ignored = iter(self._group_commit(list(chain.from_iterable(parts))))
        self._fold_if_behind()
        return [sum(islice(ignored, len(own))) for own in parts]

    def add_log(
        self, parts: Iterable[Incoming], slate_times: np.ndarray, fold_bytes: int = FOLD_BYTES_IN_BULK
    ) -> int:
        """Store the parts of a log, and return how many events were ignored, as `add` does.

        Events that would expire at once are not stored. They still give their items' ages and attributes,
        as they do when the same log is ranked offline.

        Args:
            parts: The log's events.
            slate_times: The time of each of its slates. The clock moves first, so that the order of the
                parts does not matter.
            fold_bytes: How large the store's log may grow before it is folded. Each fold rewrites most of
                the items' counts, and holds the log in memory about four times.
        """
        moves_clock = len(self.header.clock.ahead(slate_times)) >= QUORUM
        if moves_clock:
            self.change_header(lambda old: replace(old, clock=old.clock.after(slate_times, old.retention)))
        ignored = 0
        for part in parts:
            for events in self._in_commits(part):
                add = partial(self._add, events, from_log=True, votes=not moves_clock)
                self.header, admitted = self._commit(add)
                ignored += int(np.count_nonzero(~admitted))
                self._fold_if_due(fold_bytes)
        self._fold_if_due(_FOLD_EVERY_BYTES // 32)
        return ignored

    def _in_commits(self, events: Incoming) -> Iterable[Incoming]:
        spans = row_spans(len(events), self.store.events_per_commit)
        return [events] if len(spans) == 1 and len(events) else map(events.take, spans)

    def _add_together(self, parts: Sequence[Incoming]) -> list[int]:
        self.header, admitted = self._commit(partial(self._add, Incoming.joined(parts)))
        if np.count_nonzero(admitted) == len(admitted):
            return [0] * len(parts)
        starts = np.cumsum([0, *map(len, parts[:-1])])
        return np.add.reduceat(~admitted, starts, dtype=np.int64).tolist()

    def _add(
        self, events: Incoming, transaction: Transaction, *, from_log: bool = False, votes: bool = True
    ) -> tuple[Header, np.ndarray]:
        """Returns the new header, and a mask of the events that were not ignored."""
        header, places, users, owner = self._users_of(transaction, events)
        undeleted = events.time > np.array([user.deleted_until for user in users])[owner]
        if people := {id_: user.person for id_, user in zip(places, users, strict=True) if user.person}:
            events = under_people(events, people)
            header, places, users, owner = self._users_of(transaction, events)
            undeleted &= events.time > np.array([user.deleted_until for user in users])[owner]
        admitted = undeleted & is_alive(events.time, events.click_time, header.horizon)
        if not from_log and events.time.min() <= 0:
            admitted &= ~_is_placeholder(events.time, header)
        changes = []
        if from_log and (expired := undeleted & ~admitted).any():
            old = events.take(expired)
            header = _with_lists(_header_with(header, old), old.columns, transaction)
            records = old.as_records(header.record_columns)
            changes += [cells.firsts_of(records), cells.attributes_of(records, item_attributes(header))]
        if admitted.any():
            if not admitted.all():
                events, owner = events.take(admitted), owner[admitted]
            header = _with_lists(_header_with(header, events), events.columns, transaction)
            columns = header.record_columns
            writer = HistoryWriter(transaction, columns, list(places.values()), users)
            records, labels = events.as_records(columns), events.labels(columns)
            result = writer.add(records, owner, labels, list(places), late_views=header.has_unviewed)
            news = result.added.followed_by(result.changed) if len(result.changed) else result.added
            changes += [result.count_changes, cells.attributes_of(news, item_attributes(header))]
            if votes:
                clock = header.clock.after(result.slate_times(), header.retention, one_user=len(users) == 1)
                header = replace(header, clock=clock)
        transaction.log_entry = np.concatenate(changes).tobytes() if changes else b""
        return _write_header(transaction, header), admitted

    def _users_of(
        self, transaction: Transaction, events: Incoming
    ) -> tuple[Header, dict[str, bytes], list[UserRecord], np.ndarray]:
        """The header, the key and the record of each of the events' users, and each event's user's place."""
        places = {user_id: place for place, user_id in enumerate(dict.fromkeys(events.user))}
        owner = np.fromiter(map(places.__getitem__, events.user), np.int64, len(events))
        keys = {user_id: user_key(user_id) for user_id in places}
        header, values = self._read(transaction, list(keys.values()))
        return header, keys, list(map(decode_user, values)), owner

    def link(self, links: Sequence[tuple[str, str]], *, skip_deleted: bool = False) -> None:
        """Note that each anonymous id and user id are one person. `skip_deleted` undoes no deletion."""

        def add(part: Sequence[tuple[str, str]], transaction: Transaction) -> Header:
            header = _with_record_columns(self._read(transaction, [])[0], {ORIGIN: "label"})
            changes = People(transaction, header.record_columns).link(part, skip_deleted=skip_deleted)
            transaction.log_entry = changes.tobytes()
            return _write_header(transaction, header)

        for span in row_spans(len(links), _LINKS_PER_COMMIT):
            self.header = self._commit(partial(add, links[span]))
            self._fold_if_behind()

    def put_embeddings(
        self, ids: Sequence[str], vectors: np.ndarray, *, skip_unchanged: bool = False
    ) -> None:
        """Store the unit vectors of distinct items. `skip_unchanged` is as for `put`."""
        replacing: Replacing = "changed rows" if skip_unchanged else "all"
        for span in row_spans(len(ids), EMBEDDINGS_AT_ONCE):
            self._commit(partial(write_embeddings, ids[span], vectors[span], replacing))

    def put(self, side: Side, rows: Mapping[str, Mapping[str, Any]], *, skip_unchanged: bool = False) -> None:
        """Replace the attributes of items or users, which `rows` gives by id.

        Args:
            side: Whose attributes they are.
            rows: The attributes of each id.
            skip_unchanged: The rows are a start-up table's, and must undo no PUT or DELETE. They are applied
                by `Attributes.with_table_row`, and those of deleted users are skipped.
        """
        ids, names = list(rows), frozenset[str]().union(*rows.values())

        def replaced(old: Attributes | None, id_: str) -> Attributes | None:
            values = {name: value for name, value in rows[id_].items() if value is not None}
            old = old or Attributes()
            new = old.with_table_row(values) if skip_unchanged else Attributes(values, old.table_hashes)
            return new if new.values or new.table_hashes else None

        def with_lists(header: Header, ids: list[str], transaction: Transaction) -> Header:
            labels = {name: [rows[id_].get(name) for id_ in ids] for name in header.label_columns}
            return _with_lists(header, labels, transaction)

        def put_users(ids: list[str], transaction: Transaction) -> Header:
            keys = list(map(user_key, ids))
            header, values = self._read(transaction, keys)
            for id_, key, user in zip(ids, keys, map(decode_user, values), strict=True):
                if not (skip_unchanged and user.deleted_until > MIN_TIME):
                    user.attributes = replaced(user.attributes, id_)
                    transaction.set(key, encode_user(user))
            header = with_lists(header, ids, transaction)
            return _write_header(transaction, replace(header, user_columns=header.user_columns | names))

        def put_items(ids: list[str], transaction: Transaction) -> Header:
            items = keys_of(ids)
            keys = item_keys(layout.ITEM, items)
            header, values = self._read(transaction, keys)
            for id_, key, value in zip(ids, keys, values, strict=True):
                attributes = replaced(decode_attributes(value), id_)
                transaction.set(key, msgspec.msgpack.encode(attributes) if attributes else None)
            changed = items[[key in transaction.writes for key in keys]]
            transaction.log_entry = cells.make(changed, 0, cells.REPLACED).tobytes()
            header = with_lists(header, ids, transaction)
            return _write_header(transaction, replace(header, item_columns=header.item_columns | names))

        for span in row_spans(len(ids), self.store.events_per_commit):
            self.header = self._commit(partial(put_items if side == "items" else put_users, ids[span]))
            self._fold_if_behind()

    def reserve(self, user_id: str, as_read: bytes | None, reservations: Sequence[Reservation]) -> bool:
        """Add reservations, unless the user's record is no longer `as_read`. Returns whether it was."""
        key, user = user_key(user_id), decode_user(as_read)
        user.reservations = unexpired([*user.reservations, *reservations], now())

        def add(transaction: Transaction) -> bool:
            if transaction.get([key])[0] != as_read:
                return False
            transaction.set(key, encode_user(user))
            return True

        return self._commit(add, durable=False)

    def delete_user(self, user_id: str) -> None:
        """Replace a person by tombstones, take their events out of the items' counts, and erase the bytes."""

        def delete(transaction: Transaction) -> None:
            header = _write_header(transaction, self._read(transaction, [])[0])
            transaction.log_entry = (
                People(transaction, header.record_columns).delete(user_id, now()).tobytes()
            )

        self._commit(delete, frees_space=True)
        self.store.erase_removed()
        self._fold_if_behind()

    def sweep(self) -> Iterator[None]:
        """Remove the expired events, if any are due. It yields after each step, and may be abandoned."""
        self.header = decode_header(self.store.read([layout.HEADER], patient=True)[0])
        if not self.header.sweep_due:
            return
        horizon = self.header.horizon

        def expire(keys: list[bytes], transaction: Transaction) -> None:
            header, writer = self._writer(transaction, keys)
            transaction.log_entry = writer.expire(header.horizon, now()).tobytes()

        for keys in batched(self.store.keys(layout.USER), _USERS_PER_SWEEP_STEP):
            users = map(decode_user, self.store.read(keys, patient=True))
            oldest = [MIN_TIME if u.reservations else min(u.oldest_time, u.last_known_time) for u in users]
            if due := [key for key, time in zip(keys, oldest, strict=True) if time < horizon]:
                self._commit(partial(expire, due), durable=False, frees_space=True)
                self._fold_if_behind()
            yield
        self._fold_if_due(0)
        self.change_header(lambda header: replace(header, swept=min(horizon, header.horizon)))
        self.store.erase_removed()
        notes.info(f"Removed the events from before {dated(horizon)}. --keep-days keeps them for longer.")

    def update_shared_value(self, name: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        key = layout.SHARED + name.encode()

        def update(transaction: Transaction) -> bytes | None:
            value = change(transaction.get([key])[0])
            transaction.set(key, value)
            return value

        return self._commit(update, frees_space=True)  # The value is small, so a full store takes it too.

    def _commit(self, work: Callable[[Transaction], Result], **options: bool) -> Result:
        """`Store.update`, noting failures for the store's health and log entries for the next fold."""
        try:
            transaction, result = self.store.update(lambda each: (each, work(each)), **options)
        except StoreUnavailable as error:
            self.monitor.write_failed(error)
            raise
        if transaction.log_entry:
            self._unfolded_bytes += len(transaction.log_entry)
            self._fold_due |= transaction.log_position % _FOLD_EVERY_ENTRIES == 0
        return result

    def fold_if_due(self) -> None:
        """Fold the store's log, if this process has written enough to it."""
        self._fold_if_due(_FOLD_EVERY_BYTES)

    def _fold_if_behind(self) -> None:
        if not self.folds_in_background or self._unfolded_bytes >= _MOST_FOLDS_BEHIND * _FOLD_EVERY_BYTES:
            self.fold_if_due()

    def _fold_if_due(self, most_bytes: int) -> None:
        if (self._fold_due or self._unfolded_bytes >= most_bytes) and self._folding.acquire(blocking=False):
            try:
                self._unfolded_bytes, self._fold_due = 0, False
                with suppress(StoreUnavailable):  # The entries are safe in the log until the next fold.
                    change_log.fold(self.store)
            finally:
                self._folding.release()

    def _read(self, transaction: Transaction, keys: list[bytes]) -> tuple[Header, list[bytes | None]]:
        """Read and watch the header and some keys. The header is restored if the store has been emptied."""
        header, *values = transaction.get([layout.HEADER, *keys])
        return decode_header(header).meeting(self._needs), values

    def _writer(self, transaction: Transaction, keys: list[bytes]) -> tuple[Header, HistoryWriter]:
        header, values = self._read(transaction, keys)
        _write_header(transaction, header)
        return header, HistoryWriter(transaction, header.record_columns, keys, list(map(decode_user, values)))


def item_attributes(header: Header) -> tuple[str, ...]:
    """The columns for which an item's newest event stands in, where no table gives them."""
    return (*ITEM_ATTRIBUTES, *header.groups)


def batched(keys: Iterable[bytes], size: int) -> Iterator[list[bytes]]:
    """Cut the keys of a scan into lists without repeats."""
    remaining = iter(keys)
    while part := list(dict.fromkeys(islice(remaining, size))):
        yield part


def _is_placeholder(time: np.ndarray, header: Header) -> np.ndarray:
    """Which times are 0 or less. As in a file, they are real only beside other small, made-up times."""
    has_small_times = header.oldest < _SMALL_TIMES_END or ((time > 0) & (time < _SMALL_TIMES_END)).any()
    return (time <= 0) & (not has_small_times)


def _header_with(header: Header, events: Incoming) -> Header:
    """The header of a store that holds these events too."""
    own: dict[str, Kind] = {**FIXED_COLUMNS, **dict(header.extra_columns), ORIGIN: "label"}
    kinds = {name: own.get(name) or SCHEMA[name].kind for name in events.columns}
    kinds |= {OUTCOME_TIME + name: "time" for name in header.outcomes if name in kinds}
    return replace(
        _with_record_columns(header, kinds),
        oldest=min(header.oldest, int(events.time.min()) // DAY * DAY),
        event_columns=header.event_columns.union(events.columns.keys() - {ORIGIN}),
        clicks_only=header.clicks_only and events.clicks_only,
        has_unviewed=header.has_unviewed or not (events.viewed is None or events.viewed.all()),
    )


def _with_record_columns(header: Header, kinds: Mapping[str, Kind]) -> Header:
    held = FIXED_COLUMNS | dict(header.record_columns)
    new = tuple((name, kind) for name, kind in kinds.items() if name not in held)
    return replace(header, record_columns=header.record_columns + new) if new else header


def _with_lists(header: Header, columns: Mapping[str, Sequence[Any]], transaction: Transaction) -> Header:
    """Store the lists among the labels of some columns, and return the header that notes those columns."""
    for name, kind in header.label_columns.items():
        if lists := packed_lists(columns.get(name, ()), kind):
            write_lists(transaction, lists)
            header = replace(header, list_columns=header.list_columns | {name})
    return header


def _write_header(transaction: Transaction, header: Header) -> Header:
    if header != decode_header(transaction.watched[layout.HEADER]):
        transaction.set(layout.HEADER, msgspec.json.encode(header))
    return header
