"""Encoding ids and labels as small integer codes, and as the 64-bit keys that models and stores hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from wearout.data.ordering import gather
from wearout.data.scalars import GROUP_SEPARATOR, segment_values
from wearout.runtime.threads import row_spans

NO_KEY = 0
"""The key of a missing label."""


def keys_of(names: Iterable[str | None]) -> np.ndarray:
    """Each name's key, as int64: the XXH3 hash of its UTF-8 text, or `NO_KEY` for None.

    Saved models and stores hold these keys, so this function must never change.
    """
    hashes = [NO_KEY if name is None else xxh3_64_intdigest(name.encode()) for name in names]
    return np.array(hashes, np.uint64).view(np.int64)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The distinct values of a column, in the order of their keys, which no order of rows can change."""

    values: pl.Series
    """As the user gave them: text or integers."""
    keys: np.ndarray
    """int64, ascending: the key of each value's text, so that 42 and "42" have the same."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def names(self) -> pl.Series:
        """The values as text."""
        return self.values.cast(pl.String)

    @cached_property
    def keys_by_code(self) -> np.ndarray:
        """`keys`, and last `NO_KEY`, which the code -1 of a missing label picks."""
        return np.append(self.keys, NO_KEY)

    def codes_of(self, keys: np.ndarray) -> np.ndarray:
        """Where each key stands here, or -1."""
        if not len(self):
            return np.full(len(keys), -1, np.int32)
        places = np.minimum(np.searchsorted(self.keys, keys), len(self) - 1)
        return np.where(self.keys[places] == keys, places, -1).astype(np.int32)

    @cached_property
    def split(self) -> "tuple[np.ndarray, Labels] | None":
        """For a group: offsets by code into a column of single values. None if no label lists several."""
        if self.values.dtype.is_integer() or not self.names.str.contains(GROUP_SEPARATOR, literal=True).any():
            return None
        lists = self.names.str.split(GROUP_SEPARATOR)
        return np.append(0, np.cumsum(lists.list.len().to_numpy(), dtype=np.int64)), Labels.encode(
            lists.explode()
        )

    @cached_property
    def segment_lists(self) -> tuple[np.ndarray, np.ndarray] | None:
        """For a segment: offsets by code into the keys of its `segment_values`. None if there are none."""
        lists = list(map(segment_values, self.names))
        if not any(lists):
            return None
        return np.cumsum([0, *map(len, lists)]), keys_of(value for values in lists for value in values)


@dataclass(frozen=True, eq=False)
class Labels:
    """A column of labels."""

    codes: np.ndarray
    """int32, one a row: a place in the vocabulary, or -1 where the label is missing."""
    vocabulary: Vocabulary = field(repr=False)
    """It may hold values that no row has."""

    @classmethod
    def encode(cls, column: pl.Series) -> "Labels":
        """Encode a column of integers or text, which may be categorical."""
        column = column.alias("label")
        if column.dtype == pl.String:
            column = column.cast(pl.Categorical(pl.Categories.random()))
        numbers = column.to_physical()
        if numbers.dtype.is_integer() and (span := _narrow_span(numbers)):
            # Integers that lie close together index a table directly, with no hashing.
            if span.start or numbers.has_nulls():
                numbers = (numbers.cast(pl.Int64) - span.start).fill_null(len(span))
            places = numbers.to_numpy()
            table = np.zeros(len(span) + 1, np.int32)
            for rows in row_spans(len(places)):
                table[places[rows].astype(np.intp)] = 1
            present = np.flatnonzero(table[:-1])
            distinct = pl.Series("label", present + span.start).cast(column.to_physical().dtype)
            vocabulary, order = _vocabulary(
                distinct if column.dtype.is_integer() else _texts(distinct, column)
            )
            table[present[order]], table[-1] = np.arange(len(order)), -1
            return cls(gather(table, places), vocabulary)
        column = column if column.dtype.is_integer() else column.cast(pl.String)
        vocabulary, _ = _vocabulary(column.drop_nulls().unique())
        numbered = vocabulary.values.to_frame().with_row_index("code")
        codes = column.to_frame().join(numbered, on="label", how="left", maintain_order="left")["code"]
        return cls(codes.cast(pl.Int32).fill_null(-1).to_numpy(), vocabulary)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> "Labels":
        return Labels(self.codes[rows], self.vocabulary)

    def keys(self) -> np.ndarray:
        """Each row's key."""
        return gather(self.vocabulary.keys_by_code, self.codes)

    def members(self) -> tuple[np.ndarray, np.ndarray, Vocabulary]:
        """The values that each label stands for: offsets by code, the values' codes, and their vocabulary.

        This is for groups, where a label such as `a|b` lists several values. The label with code `c` has
        the values `codes[offsets[c] : offsets[c + 1]]`.
        """
        if self.vocabulary.split is not None:
            offsets, values = self.vocabulary.split
            return offsets, values.codes, values.vocabulary
        codes = np.arange(len(self.vocabulary) + 1, dtype=np.int32)
        return codes.astype(np.int64), codes[:-1], self.vocabulary

    def first(self) -> "Labels":
        """For a group: each row's first value."""
        if self.vocabulary.split is None:
            return self
        offsets, values = self.vocabulary.split
        firsts = Labels.encode(values[offsets[:-1]].decode())
        return Labels(gather(np.append(firsts.codes, np.int32(-1)), self.codes), firsts.vocabulary)

    def decode(self, name: str = "") -> pl.Series:
        """Each row's value, as the user gave it."""
        places = pl.Series(self.codes)
        places = (
            places.replace(-1, None) if self.codes.min(initial=0) < 0 else places.reinterpret(signed=False)
        )
        return self.vocabulary.values.gather(places).alias(name)


def _vocabulary(distinct: pl.Series) -> tuple[Vocabulary, np.ndarray]:
    """The vocabulary of some distinct values, and the order in which it holds them."""
    keys = np.empty(len(distinct), np.uint64)
    for rows in row_spans(len(distinct)):
        texts = distinct[rows].cast(pl.String).cast(pl.Binary).to_list()
        keys[rows] = np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts))
    order = np.argsort(keys.view(np.int64))
    return Vocabulary(distinct.gather(order), keys.view(np.int64)[order]), order


def _texts(codes: pl.Series, column: pl.Series) -> pl.Series:
    """What some of a categorical column's codes stand for."""
    kind = column.dtype
    assert isinstance(kind, pl.Categorical | pl.Enum)
    names = kind.categories.to_series() if isinstance(kind, pl.Categorical) else kind.categories
    return names.gather(codes).alias("label")


def _narrow_span(column: pl.Series) -> range:
    """A range that holds the integers, from 0 if possible. Empty if a table of that size would be costly."""
    low, high = column.min(), column.max()
    if isinstance(low, int) and isinstance(high, int) and abs(high) < 2**62:
        for start in (min(low, 0), low):
            if high - start <= 2 * len(column):
                return range(start, high + 1)
    return range(0)
