"""Work on buckets of whole users, whose results add up.

Every pass of the diagnosis is a function of one bucket. Its result names shared things by key or by fixed
bin, and its random draws follow the user's key, so the sum does not depend on how users are bucketed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np
import polars as pl

from wearout.data.log import Log
from wearout.runtime.threads import cores, group_spans, in_threads

Bucket = TypeVar("Bucket", covariant=True)
Result = TypeVar("Result")


class Buckets(Protocol[Bucket]):
    """At least one bucket, wherever they are kept."""

    def map(self, work: Callable[[Bucket], Result]) -> "Buckets[Result]":
        """The result for each bucket, kept for later passes."""

    def total(self, work: Callable[[Bucket], Result]) -> Result:
        """`add_up` of the results for all buckets."""


@dataclass(frozen=True, eq=False)
class InMemory(Buckets[Bucket]):
    parts: Sequence[Bucket]

    def map(self, work: Callable[[Bucket], Result]) -> Buckets[Result]:
        return InMemory(in_threads(work, self.parts))

    def total(self, work: Callable[[Bucket], Result]) -> Result:
        sums: list[Result] = []
        together = 4 * cores()
        for first in range(0, len(self.parts), together):
            sums = [add_up([*sums, *in_threads(work, self.parts[first : first + together])])]
        return sums[0]


def slices_of(log: Log, rows: int | None = None) -> InMemory[Log]:
    """A log as buckets of about `rows` rows. They are views, so they take no memory."""
    offsets = log.user_offsets
    spans = group_spans(offsets, rows or min(max(len(log) // 4 + 1, 100_000), 650_000))
    return InMemory([log.take(slice(offsets[first], offsets[stop])) for first, stop in spans])


@dataclass(frozen=True, eq=False)
class Keyed:
    """A table that adds up by its `keys`: the `sums` are summed, and other columns keep their minimum."""

    table: pl.DataFrame
    keys: tuple[str, ...]
    sums: tuple[str, ...]

    def merged(self, *others: "Keyed") -> "Keyed":
        """One row for each key, in no set order."""
        rows = pl.concat([self.table, *(other.table for other in others)])
        rest = [name for name in rows.columns if name not in (*self.keys, *self.sums)]
        return replace(
            self,
            table=rows.group_by(self.keys)
            .agg(*map(pl.sum, self.sums), *map(pl.min, rest))
            .select(rows.columns),
        )


@dataclass(frozen=True, eq=False)
class Sparse:
    """An array of `size` rows that is 0 but at the distinct `places`, which hold the `values`."""

    size: int
    places: np.ndarray | None
    """None in a sum that `add_up` made. That holds every row, and later parts are added into it."""
    values: np.ndarray

    def dense(self) -> np.ndarray:
        if self.places is None:
            return self.values
        whole = np.zeros((self.size, *self.values.shape[1:]), self.values.dtype)
        whole[self.places] = self.values
        return whole

    def merged(self, *others: "Sparse") -> "Sparse":
        total = self.dense()
        for other in others:
            total[slice(None) if other.places is None else other.places] += other.values
        return Sparse(self.size, None, total)


def add_up(parts: Sequence[Any]) -> Any:
    """The sum of numbers, arrays, `Sparse` and `Keyed` tables, or of tuples, dicts and dataclasses of them.

    Text and None describe a result, are the same in every part, and pass through.
    """
    first = parts[0]
    if len(parts) == 1 or first is None or isinstance(first, str):
        return first
    if isinstance(first, Keyed | Sparse):
        return first.merged(*parts[1:])
    if isinstance(first, tuple):
        return tuple(add_up(column) for column in zip(*parts, strict=True))
    if isinstance(first, dict):
        return {key: add_up([part[key] for part in parts]) for key in first}
    if is_dataclass(first) and not isinstance(first, type):
        return replace(first, **{f.name: add_up([getattr(p, f.name) for p in parts]) for f in fields(first)})
    total = first + parts[1]
    for part in parts[2:]:
        total += part
    return total


def signs(user_keys: np.ndarray, count: int) -> np.ndarray:
    """float64 [users, count]: up to 64 fair draws of -1 or 1 for each user."""
    bits = scrambled(user_keys, 1)[:, None] >> np.arange(count, dtype=np.uint64) & np.uint64(1)
    return 2.0 * bits - 1


def sampled(user_keys: np.ndarray, share: float) -> np.ndarray:
    """A mask that picks about `share` of all users."""
    return (scrambled(user_keys, 2) >> np.uint64(11)) < share * 2.0**53


def scrambled(keys: np.ndarray, stream: int) -> np.ndarray:
    """SplitMix64, so that draws have nothing to do with the bits that choose a user's bucket."""
    state = keys.view(np.uint64) + np.uint64(stream * 0x9E3779B97F4A7C15 % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(multiplier)
    return state ^ state >> np.uint64(31)
