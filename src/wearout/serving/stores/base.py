"""The interface that every store implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Values = list[bytes | None]

JOURNAL = b"journal"
"""Holds the number of the latest notice, in decimal."""
JOURNAL_LENGTH = 512


class StoreUnavailable(OSError):
    """The store cannot be reached or written now. Nothing was half done, and the call is safe to repeat."""


class Conflict(StoreUnavailable):
    """Another writer changed what a transaction had read."""


def notice_key(number: int) -> bytes:
    """Where a notice stands, behind its number and a colon, until a later one takes its place."""
    return b"%s%d" % (JOURNAL, number % JOURNAL_LENGTH)


class Transaction:
    """Changes that take effect together, and only if all that was read for them is still so."""

    def __init__(self, read: Callable[[Sequence[bytes]], Values]):
        self._read = read
        self.seen: dict[bytes, bytes | None] = {}
        self.sets: dict[bytes, bytes | None] = {}
        self.appends: dict[bytes, bytes] = {}
        """Added to the end of values, after `sets`. They read nothing, so they never conflict."""
        self.additions: dict[bytes, bytes] = {}
        """Like `appends`, for values whose parts may stand in any order."""
        self.notices: list[bytes] = []
        """For the journal, from which other processes learn what to drop from their caches."""

    def get(self, keys: Sequence[bytes]) -> Values:
        """The values before this transaction's own changes."""
        values = self._read(keys) if keys else []
        for key, value in zip(keys, values, strict=True):
            if self.seen.setdefault(key, value) != value:
                raise Conflict
        return values

    def set(self, key: bytes, value: bytes | None) -> None:
        """An empty value, or None, removes the key."""
        if key not in self.seen or self.seen[key] != (value or None):
            self.sets[key] = value or None

    def number_notices(self) -> None:
        """Turn the notices into plain changes. For stores that run one transaction at a time."""
        if self.notices:
            for number, notice in enumerate(self.notices, int(self.get([JOURNAL])[0] or 0) + 1):
                self.sets |= {JOURNAL: b"%d" % number, notice_key(number): b"%d:%s" % (number, notice)}


class Store(ABC):
    """Safe to share between threads. Any method may raise `StoreUnavailable`."""

    name: str
    """For messages. It never holds a password."""
    bulk_rows = 20_000
    """How many events of a log go into one transaction. A longer one would meet more conflicts."""

    @abstractmethod
    def read(self, keys: Sequence[bytes], *, patient: bool = False) -> Values:
        """The values at one instant; None where there is none. Unless `patient`, gives up quickly."""

    @abstractmethod
    def update(self, work: Callable[[Transaction], Result], *, optional: bool = False) -> Result:
        """Run `work` and commit its changes durably. After a conflict it runs again.

        An `optional` transaction raises `Conflict` instead, and a power cut may undo it.
        """

    @abstractmethod
    def keys(self, prefix: bytes) -> Iterator[bytes]:
        """At least once, each key with that prefix that exists throughout the iteration."""

    def release_space(self) -> None:  # noqa: B027
        """Give the room of removed values back to the system, if that does not happen by itself."""

    def close(self) -> None:  # noqa: B027
        """Let go of files and connections."""
