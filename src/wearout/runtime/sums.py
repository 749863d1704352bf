"""Adding up the results of several partitions: numbers, arrays, keyed tables and structures of them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import polars as pl


@dataclass(frozen=True, eq=False)
class Keyed:
    """A table that is added to others by its `keys`: `sums` are summed; other columns keep their minimum."""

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
    """An array of `size` rows that is zero except at the distinct indices `places`, which hold `values`."""

    size: int
    places: np.ndarray | None
    """None once `add_up` has made the array dense. Further parts are then added to `values` in place."""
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

    Text and None are taken to be the same in every part, and are returned unchanged.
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
