"""The interface that every store implements: keys and values, transactions, and an append-only log."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")
Values = list[bytes | None]
ReadValues = Callable[[Sequence[bytes]], Values]

LOG_END = b"log-end"
"""The key that holds the position of the newest log entry, in decimal. Positions count from 1."""
LOG_ENTRY = b"log/"
"""Followed by a position in decimal, the key of that log entry."""
_MOST_RETRIES = 20


class StoreUnavailable(OSError):
    """The store cannot be reached or written now. The call is safe to repeat."""


class Conflict(StoreUnavailable):
    """Another writer changed values while they were being read."""


def log_key(position: int) -> bytes:
    return b"%s%d" % (LOG_ENTRY, position)


def retrying(read: Callable[[], Result]) -> Result:
    """Run a read of several steps, and repeat it if a writer gets between them."""
    for _ in range(_MOST_RETRIES):
        with suppress(Conflict):
            return read()
    return read()


class Transaction:
    """Changes that take effect together, and only if the values that `get` returned are still current.

    Attributes:
        peek: Reads values without watching them. Use it for values that change only with a watched one.
        watched: The values that `get` returned, by key.
        writes: The values to set, by key. None removes the key.
        log_entry: Bytes to append to the log, if any. Appending reads nothing, so it never conflicts.
        log_position: After the commit, the position that `log_entry` was given.
    """

    def __init__(self, read: ReadValues):
        self.peek = read
        self.watched: dict[bytes, bytes | None] = {}
        self.writes: dict[bytes, bytes | None] = {}
        self.log_entry = b""
        self.log_position = 0

    def get(self, keys: Sequence[bytes]) -> Values:
        """Read and watch values. They do not reflect this transaction's own writes."""
        values = self.peek(keys)
        for key, value in zip(keys, values, strict=True):
            if self.watched.setdefault(key, value) != value:
                raise Conflict
        return values

    def set(self, key: bytes, value: bytes | None) -> None:
        """Write a value. An empty value, or None, removes the key."""
        if key in self.writes or self.watched.get(key, b"") != (value or None):
            self.writes[key] = value or None

    def assign_log_position(self) -> None:
        """Turn the log entry into ordinary writes. Only for stores that run one transaction at a time."""
        if self.log_entry:
            self.log_position = int(self.peek([LOG_END])[0] or 0) + 1
            self.writes[LOG_END] = b"%d" % self.log_position
            self.writes[log_key(self.log_position)] = self.log_entry


class Store(ABC):
    """A key-value store. It is safe to share between threads, and any method may raise `StoreUnavailable`."""

    name: str
    """What messages call the store. It never holds a password."""
    events_per_commit = 200_000
    """The most events that one transaction should write, so that other clients do not wait too long."""
    failovers = 0
    """How many times `probe_write` has found that another server took over."""

    @abstractmethod
    def read(self, keys: Sequence[bytes], *, patient: bool = False) -> Values:
        """Read values at one instant; None for a missing key. Unless `patient`, time out quickly."""

    @abstractmethod
    def update(
        self, work: Callable[[Transaction], Result], *, durable: bool = True, frees_space: bool = False
    ) -> Result:
        """Run `work` and commit its changes. After a conflict with another writer, run it again.

        Args:
            work: Reads and writes through the transaction. Its result is returned.
            durable: If false, a power cut may undo the commit, though only together with all later ones.
            frees_space: Commit even if the store has reached its memory limit.
        """

    @abstractmethod
    def keys(self, prefix: bytes) -> Iterator[bytes]:
        """Yield, at least once, each key with that prefix that exists throughout the iteration."""

    def probe_write(self) -> None:  # noqa: B027
        """Raise `StoreUnavailable` if the store would refuse a write. No value changes."""

    def erase_removed(self) -> None:  # noqa: B027
        """Erase removed values from the store's files and release their space, as far as it can."""

    def close(self) -> None:  # noqa: B027
        """Close files and connections."""
