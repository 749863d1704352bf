"""The default store: one SQLite file, shared by the processes of one host.

It uses APSW, which bundles a current SQLite. Versions before 3.51.3, which Python's own module often links,
can corrupt the write-ahead log (WAL) when several processes write.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import apsw

from wearout.errors import InputError
from wearout.serving.stores.base import Result, Store, StoreUnavailable, Transaction, Values

_APPLICATION_ID = int.from_bytes(b"wear")
_CREATE = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS pairs (key BLOB NOT NULL UNIQUE, value BLOB NOT NULL);
    PRAGMA application_id = {_APPLICATION_ID};
    COMMIT;
"""
_READ = "SELECT key, value FROM pairs WHERE key IN carray(?)"
_WRITE = "INSERT INTO pairs VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"
_REMOVE = "DELETE FROM pairs WHERE key IN carray(?)"
_KEYS = "SELECT key FROM pairs WHERE key > ? AND key < ? ORDER BY key LIMIT 1000"

_BACKGROUND_CHECKPOINT_PAGES = 4096
"""A thread checkpoints the WAL after this many pages, so that commits seldom have to."""
_MOST_WAL_PAGES = 16_384
_WRITER_TIMEOUT_MS, _READER_TIMEOUT_MS = 20_000, 500


class SqliteStore(Store):
    def __init__(self, path: Path, *, create: bool = True):
        self.name = str(path)
        self._reading, self._writing, self._checkpointing = (threading.Lock() for _ in range(3))
        try:
            if not path.exists():
                if not create:
                    raise InputError(f"There is no store at {path}.")
                path.parent.mkdir(parents=True, exist_ok=True)
                os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))  # Private: it holds what users did.
            self._path = path.resolve()
            self._file_status = self._path.stat()
            self._writer, self._reader, self._checkpointer = (
                apsw.Connection(str(self._path)) for _ in range(3)
            )
            self._writer.set_busy_timeout(_WRITER_TIMEOUT_MS)
            self._reader.set_busy_timeout(_READER_TIMEOUT_MS)
            self._prepare(create)
        except (OSError, apsw.Error) as error:
            raise InputError(f"Cannot use {path} as a store: {error}. Name a new file, or a store.") from None

    def _prepare(self, create: bool) -> None:
        writer = self._writer
        application, tables = writer.execute(
            "SELECT application_id, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id"
        ).get
        if application != _APPLICATION_ID:
            if application or tables or not create:
                raise InputError(f"{self.name} is not a wearout store. Name a new file, or a store.")
            writer.pragma("auto_vacuum", "incremental")
        if not writer.table_exists(None, "pairs"):
            writer.execute(_CREATE).fetchall()
        writer.pragma("journal_mode", "wal")
        writer.pragma("secure_delete", "on")
        writer.pragma("wal_autocheckpoint", _MOST_WAL_PAGES)
        writer.pragma("journal_size_limit", 64 << 20)
        for connection in (writer, self._reader):
            connection.pragma("cache_size", -32_768)  # In KiB.
        for connection in (writer, self._checkpointer):
            connection.pragma("fullfsync", "on")  # On macOS, a plain fsync leaves data in the drive's cache.

    def read(self, keys: Sequence[bytes], *, patient: bool = False) -> Values:
        try:  # Not `_locked`, whose overhead a rank would notice.
            with self._reading:
                return _read(self._reader, keys)
        except apsw.Error as error:
            raise self._unavailable(error) from error

    def update(
        self, work: Callable[[Transaction], Result], *, durable: bool = True, frees_space: bool = False
    ) -> Result:
        with self.sql_transaction(durable=durable) as connection:
            transaction = Transaction(partial(_read, connection))
            result = work(transaction)
            transaction.assign_log_position()
            writes = transaction.writes
            if removed := tuple(key for key, value in writes.items() if value is None):
                connection.execute(_REMOVE, (apsw.carray(removed),))
            connection.executemany(_WRITE, [pair for pair in writes.items() if pair[1] is not None])
        return result

    @contextmanager
    def sql_transaction(self, *, durable: bool = True) -> Iterator[apsw.Connection]:
        """Yield the writing connection inside a transaction, which is committed if the block succeeds."""
        # SQLite would go on writing to a removed file, and the events would vanish at the next restart.
        if not (self._path.exists() and os.path.samestat(self._path.stat(), self._file_status)):
            raise StoreUnavailable(f"The store {self.name} was removed or replaced. Restart the server.")
        connection = self._writer
        with self._locked(self._writing):
            connection.execute(f"PRAGMA synchronous = {'full' if durable else 'normal'}; BEGIN IMMEDIATE")
            try:
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
            written, _ = connection.status(apsw.SQLITE_DBSTATUS_CACHE_WRITE)
            if written >= _BACKGROUND_CHECKPOINT_PAGES and self._checkpointing.acquire(blocking=False):
                connection.status(apsw.SQLITE_DBSTATUS_CACHE_WRITE, reset=True)
                threading.Thread(target=self._checkpoint).start()

    def _checkpoint(self) -> None:
        try:
            with suppress(apsw.Error):  # Nothing is lost: the WAL still holds the pages.
                self._checkpointer.pragma("wal_checkpoint", "passive")
        finally:
            self._checkpointing.release()

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        last, stop = prefix, prefix[:-1] + bytes([prefix[-1] + 1])
        while True:
            with self._locked(self._reading):
                found = [key for (key,) in self._reader.execute(_KEYS, (last, stop))]
            if not found:
                return
            yield from found
            last = found[-1]

    def probe_write(self) -> None:
        with self.sql_transaction(durable=False) as connection:
            connection.pragma("application_id", _APPLICATION_ID)  # This rewrites one page, unchanged.

    def erase_removed(self) -> None:
        """`secure_delete` has zeroed the removed values, but the WAL still holds earlier copies."""
        while True:  # In steps, so that other writers get their turn.
            with self._locked(self._writing), self._checkpointing:
                self._writer.execute("PRAGMA incremental_vacuum(4096)").fetchall()
                if self._writer.pragma("freelist_count"):
                    continue
                is_blocked, _, _ = self._writer.pragma("wal_checkpoint", "truncate")
                if is_blocked:
                    raise StoreUnavailable(f"Another program keeps {self.name} locked. Try again.")
                return

    def close(self) -> None:
        with self._reading, self._writing, self._checkpointing:
            self._checkpointer.close()
            self._reader.close()
            self._writer.close()

    @contextmanager
    def _locked(self, lock: threading.Lock) -> Iterator[None]:
        with lock:
            try:
                yield
            except apsw.Error as error:
                raise self._unavailable(error) from error

    def _unavailable(self, error: apsw.Error) -> StoreUnavailable:
        return StoreUnavailable(f"The store {self.name} is unavailable: {error}.")


def is_sqlite_file(path: Path) -> bool:
    """Whether SQLite takes a file for a database.

    Only SQLite may open the file. If Python opened and closed it, this process would lose its locks on it.
    """
    try:
        with closing(apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READONLY)) as connection:
            connection.set_busy_timeout(_WRITER_TIMEOUT_MS)
            return bool(connection.pragma("page_count"))
    except apsw.Error:
        return False


def _read(connection: apsw.Connection, keys: Sequence[bytes]) -> Values:
    if not keys:
        return []
    found: dict[bytes, bytes] = dict(connection.execute(_READ, (apsw.carray(tuple(keys)),)))
    return list(map(found.get, keys))
