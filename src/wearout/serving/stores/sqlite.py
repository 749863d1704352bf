"""The default store: one SQLite file, shared by the processes of one host.

It goes through APSW for its current SQLite. Builds before 3.51.3, which Python's own module often links,
can corrupt a write-ahead log when several processes write.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import apsw

from wearout.errors import InputError
from wearout.serving.stores.base import Result, Store, StoreUnavailable, Transaction, Values

_APPLICATION_ID = int.from_bytes(b"wear")

# A value is its parts in order, so that an append rewrites nothing. Small additions wait in a table of their
# own and are filed in bulk: one by one, each would cost a page of the write-ahead log.
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS entries (key BLOB NOT NULL, part INTEGER NOT NULL, value BLOB NOT NULL);
    CREATE UNIQUE INDEX IF NOT EXISTS entries_by_key ON entries (key, part);
    CREATE TABLE IF NOT EXISTS waiting (key BLOB PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS waiting_size AS SELECT 0 AS bytes;
    PRAGMA application_id = {_APPLICATION_ID};
"""
_MOST_WAITING_BYTES, _BYTES_BESIDE_ADDITION = 1 << 19, 8
# A thread copies the write-ahead log into the file, so that little is left when a commit has to finish that.
_PAGES_BETWEEN_COPIES, _MOST_LOG_PAGES = 4096, 16_384
_READ = """
    SELECT key, part, value, rowid FROM entries WHERE key IN carray(?1)
    UNION ALL SELECT key, 1 << 62, value, NULL FROM waiting WHERE key IN carray(?1)
    ORDER BY 1, 2
"""
_KEYS = """
    SELECT key FROM entries WHERE key > ?1 AND key < ?2
    UNION SELECT key FROM waiting WHERE key > ?1 AND key < ?2
    ORDER BY key LIMIT 1000
"""
_REMOVE = "DELETE FROM entries WHERE key IN carray(?); DELETE FROM waiting WHERE key IN carray(?)"
_APPEND = (
    "INSERT INTO entries VALUES (?1, coalesce((SELECT max(part) + 1 FROM entries WHERE key = ?1), 0), ?2)"
)
_DUE = "SELECT key, part FROM entries WHERE rowid > ? AND part > 0 AND part % ? = 0"
_PARTS_TO_JOIN = 8
_ADD = """
    INSERT INTO waiting VALUES (?, ?) ON CONFLICT DO UPDATE SET value = CAST(value || excluded.value AS BLOB)
"""

Rows = dict[bytes, int | None]
"""For values that have been read: the row that holds all of one, if there is such a row."""


class SqliteStore(Store):
    bulk_rows = 200_000  # A commit costs a page for each item in it. Other writers wait a second or two.

    def __init__(self, path: Path, *, create: bool = True):
        self.name = str(path)
        self._reading, self._writing, self._copying = (threading.Lock() for _ in range(3))
        try:
            if not path.exists():
                if not create:
                    raise InputError(f"There is no store at {path}.")
                path.parent.mkdir(parents=True, exist_ok=True)
                os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))  # It holds what users did.
            self._writer, self._reader, self._copier = (
                apsw.Connection(str(path.resolve())) for _ in range(3)
            )
            self._writer.set_busy_timeout(20_000)
            self._prepare(create)
            self._reader.set_busy_timeout(500)
        except (OSError, apsw.Error) as error:
            raise InputError(f"Cannot use {path} as a store: {error}. Name a new file, or a store.") from None

    def _prepare(self, create: bool) -> None:
        owner, tables = self._writer.execute(
            "SELECT application_id, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id"
        ).get
        if owner != _APPLICATION_ID:
            if owner or tables or not create:
                raise InputError(f"{self.name} is not a wearout store. Name a new file, or a store.")
            self._writer.pragma("auto_vacuum", "incremental")
            self._writer.execute(f"BEGIN IMMEDIATE; {_SCHEMA} COMMIT").fetchall()
        for setting, value in (
            ("journal_mode", "wal"),
            ("synchronous", "full"),
            ("secure_delete", "fast"),
            ("cache_size", -32_768),
            ("wal_autocheckpoint", _MOST_LOG_PAGES),
            ("journal_size_limit", 64 << 20),
        ):
            self._writer.pragma(setting, value)

    def read(self, keys: Sequence[bytes], *, patient: bool = False) -> Values:
        with self._using(self._reading):
            return _read(self._reader, {}, keys)

    def update(self, work: Callable[[Transaction], Result], *, optional: bool = False) -> Result:
        connection = self._writer
        with self._using(self._writing):
            connection.execute(f"PRAGMA synchronous = {'normal' if optional else 'full'}; BEGIN IMMEDIATE")
            try:
                rows: Rows = {}
                transaction = Transaction(partial(_read, connection, rows))
                result = work(transaction)
                transaction.number_notices()
                _write(connection, rows, transaction)
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
            written, _ = connection.status(apsw.SQLITE_DBSTATUS_CACHE_WRITE)
            if written >= _PAGES_BETWEEN_COPIES and self._copying.acquire(blocking=False):
                connection.status(apsw.SQLITE_DBSTATUS_CACHE_WRITE, reset=True)
                threading.Thread(target=self._copy_log).start()
            return result

    def _copy_log(self) -> None:
        try:
            with suppress(apsw.Error):  # The log still holds it all.
                self._copier.pragma("wal_checkpoint", "passive")
        finally:
            self._copying.release()

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        last, stop = prefix, prefix[:-1] + bytes([prefix[-1] + 1])
        while True:
            with self._using(self._reading):
                found = [key for (key,) in self._reader.execute(_KEYS, (last, stop))]
            if not found:
                return
            yield from found
            last = found[-1]

    def release_space(self) -> None:
        while True:  # In steps, so that other writers get their turn.
            with self._using(self._writing), self._copying:
                self._writer.execute("PRAGMA incremental_vacuum(4096)").fetchall()
                if not self._writer.pragma("freelist_count"):
                    self._writer.pragma("wal_checkpoint", "truncate")
                    return

    def close(self) -> None:
        with self._reading, self._writing, self._copying:
            self._copier.close()
            self._reader.close()
            self._writer.close()

    @contextmanager
    def _using(self, lock: threading.Lock) -> Iterator[None]:
        with lock:
            try:
                yield
            except apsw.Error as error:
                raise StoreUnavailable(f"The store {self.name} is unavailable: {error}") from error


def _read(connection: apsw.Connection, rows: Rows, keys: Sequence[bytes]) -> Values:
    found: dict[bytes, bytes] = {}
    later = defaultdict[bytes, list[bytes]](list)
    for key, _, value, row in connection.execute(_READ, (apsw.carray(tuple(keys)),)) if keys else ():
        if key in found:
            later[key].append(value)
        else:
            found[key], rows[key] = value, row
    for key, parts in later.items():
        found[key], rows[key] = b"".join([found[key], *parts]), None
    return [found.get(key) or None for key in keys]


def _write(connection: apsw.Connection, rows: Rows, transaction: Transaction) -> None:
    sets = transaction.sets
    in_place = {key: (value, row) for key, value in sets.items() if value and (row := rows.get(key))}
    connection.executemany("UPDATE entries SET value = ? WHERE rowid = ?", in_place.values())
    if others := tuple(sorted(sets.keys() - in_place.keys())):
        connection.execute(_REMOVE, (apsw.carray(others), apsw.carray(others)))
        kept = [(key, sets[key]) for key in others if sets[key]]
        connection.executemany("INSERT INTO entries VALUES (?, 0, ?)", kept)
    if transaction.appends:
        _append(connection, transaction.appends.items())
    additions = transaction.additions
    size = sum(map(len, additions.values())) + _BYTES_BESIDE_ADDITION * len(additions)
    if size > _MOST_WAITING_BYTES:
        _append(connection, sorted(additions.items()))
    elif size:
        connection.executemany(_ADD, additions.items())
        waiting = connection.execute("UPDATE waiting_size SET bytes = bytes + ? RETURNING bytes", (size,)).get
        if waiting > _MOST_WAITING_BYTES:
            _append(connection, connection.execute("SELECT key, value FROM waiting").fetchall())
            connection.execute("DELETE FROM waiting; UPDATE waiting_size SET bytes = 0")


def _append(connection: apsw.Connection, suffixes: Iterable[tuple[Any, ...]]) -> None:
    """Every few parts are joined into one, since each costs a reader a page of its own."""
    last_row = connection.execute("SELECT coalesce(max(rowid), 0) FROM entries").get
    connection.executemany(_APPEND, suffixes)
    due: list[Any] = connection.execute(_DUE, (last_row, _PARTS_TO_JOIN)).fetchall()
    for key, part in due:
        taken = connection.execute(
            "DELETE FROM entries WHERE key = ? AND part > ? RETURNING part, value",
            (key, part - _PARTS_TO_JOIN),
        )
        joined = b"".join(value for _, value in sorted(taken))
        connection.execute("INSERT INTO entries VALUES (?, ?, ?)", (key, part, joined))
