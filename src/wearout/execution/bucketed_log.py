"""A log in buckets of whole users, and cutting and joining the logs of some users."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import polars as pl

from wearout.data.attributes import columns_of, missing
from wearout.data.build import stack
from wearout.data.labels import Labels, Vocabulary
from wearout.data.log import SIDE_TABLES, Log
from wearout.data.slices import slices_of
from wearout.runtime.partitions import MemoryPartitions, Partitions


@dataclass(frozen=True, eq=False)
class BucketedLog:
    """A log that fits in memory is one bucket. `source_row` counts the rows of all buckets."""

    buckets: Partitions[Log]
    outline: Log
    """The log's columns, `reading` and side tables, with all rows if it is whole, else `sample_rows`."""
    rows: int
    """As read, before any were merged."""
    own_rows: Partitions[pl.DataFrame] | None = None
    """For candidates: each bucket's rows as the caller gave them, by ascending `source_row`."""
    own_columns: pl.DataFrame | None = None
    """For candidates: no rows, and the columns of `own_rows`."""

    @classmethod
    def whole(cls, log: Log, own_rows: pl.DataFrame | None = None) -> "BucketedLog":
        if own_rows is None:
            return cls(MemoryPartitions.of([log]), log, len(log))
        return cls(
            MemoryPartitions.of([log]), log, len(log), MemoryPartitions.of([own_rows]), own_rows.clear()
        )

    @property
    def is_whole(self) -> bool:
        """Whether the outline is the log itself."""
        return len(self.buckets) == 1

    @property
    def slices(self) -> Partitions[Log]:
        """The buckets, or for a whole log enough of its slices to use every core."""
        return slices_of(self.outline) if self.is_whole else self.buckets


def compact(log: Log) -> Log:
    """Without side tables and index, and with only the labels that its rows have."""

    def used(column: Any) -> Any:
        if not isinstance(column, Labels):
            return column
        table = np.zeros(len(column.vocabulary) + 1, np.int32)
        table[column.codes] = 1
        codes = np.flatnonzero(table[:-1])
        table[codes], table[-1] = np.arange(len(codes)), -1
        vocabulary = Vocabulary(column.vocabulary.values.gather(codes), column.vocabulary.keys[codes])
        return Labels(table[column.codes], vocabulary)

    left_out: dict[str, Any] = dict.fromkeys((*SIDE_TABLES, "index"))
    return replace(_by_column([log], lambda columns: used(columns[0])), **left_out)


def join(logs: Sequence[Log]) -> Log:
    """One log from those of consecutive buckets. Its `reading` and side tables are the first one's."""

    def joined(columns: Sequence[Any]) -> Any:
        if not isinstance(columns[0], Labels):
            return np.concatenate(columns)
        vocabularies = [column.vocabulary for column in columns]
        keys, first, codes = np.unique(
            np.concatenate([each.keys for each in vocabularies]), return_index=True, return_inverse=True
        )
        values = stack(each.values.to_frame("label") for each in vocabularies).to_series().gather(first)
        tables = np.split(codes.astype(np.int32), np.cumsum([len(each) for each in vocabularies])[:-1])
        parts = [np.append(table, np.int32(-1))[c.codes] for table, c in zip(tables, columns, strict=True)]
        return Labels(np.concatenate(parts), Vocabulary(values, keys))

    return _by_column(logs, joined)


def sample_rows(log: Log) -> Log:
    """A few rows: an impression if there is one, and a value for each column that has any."""
    wanted = [log.shown, *(~missing(column) for column in columns_of(log).values())]
    return compact(log.take(np.unique([rows.argmax() for rows in wanted]) if len(log) else slice(0)))


def _by_column(logs: Sequence[Log], change: Callable[[Sequence[Any]], Any]) -> Log:
    changes: dict[str, Any] = {}
    for name in (column.name for column in fields(Log)):
        values = [getattr(log, name) for log in logs]
        if isinstance(values[0], np.ndarray | Labels):
            changes[name] = change(values)
        elif isinstance(values[0], Mapping):
            changes[name] = {key: change([value[key] for value in values]) for key in values[0]}
    return replace(logs[0], **changes)
