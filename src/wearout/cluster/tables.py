"""A Spark DataFrame as a `Table`, for the driver and the executors alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl
import pyarrow as pa
from pyspark.sql import DataFrame

from wearout.logs.sources.table import PLACE, Table, unique_names

BATCH_ROWS = 250_000


class WholeColumnError(Exception):
    """An executor met rows whose spelling only the whole column can settle, such as whether days come first."""


@dataclass(frozen=True, eq=False)
class Stretch:
    """Consecutive rows of one partition."""

    rows: pl.DataFrame
    partition: int | None = None
    first: int = 1


class SparkBatches:
    """The `batches` of a Spark DataFrame.

    The first call after `offer` gets those rows. Other calls are a `Survey` of a whole column, which only the
    driver can make. It gets the distinct values.
    """

    def __init__(self, table: DataFrame):
        self.names, self._asked = unique_names(table.columns), set[str]()
        # Under plain names, which need no quoting in Spark.
        self._table: Any = table.toDF(*(f"c{place}" for place in range(len(self.names))))
        self._coming: Stretch | None = None
        self.partition: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}

    def __call__(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        self._asked.update(names)
        coming, self._coming = self._coming, None
        if coming is not None:
            stretches: Iterable[Stretch] = [coming]
        elif self._table is not None:
            stretches = self.stretches(pa.RecordBatchReader.from_stream(self._only(names).distinct()))
        else:
            raise WholeColumnError
        return (
            pl.DataFrame([each.rows[name] for name in names]).with_row_index(PLACE, each.first)
            for each in stretches
        )

    def offer(self, stretch: Stretch) -> None:
        self._coming, self.partition = stretch, stretch.partition

    def head(self, rows: int) -> Stretch:
        return Stretch(self._named(self._table.limit(rows).toArrow()))

    def used(self) -> DataFrame:
        """The columns that have been asked for."""
        return self._only(name for name in self.names if name in self._asked)

    def stretches(self, batches: Iterable[pa.RecordBatch], partition: int | None = None) -> Iterator[Stretch]:
        first = 1
        for batch in _larger(batches):
            yield Stretch(self._named(batch), partition, first)
            first += len(batch)

    def _only(self, names: Iterable[str]) -> DataFrame:
        return self._table.select(*(f"c{self.names.index(name)}" for name in names))

    def _named(self, rows: pa.Table) -> pl.DataFrame:
        return pl.DataFrame(rows).rename(lambda plain: self.names[int(plain[1:])])


@dataclass(frozen=True, eq=False)
class SparkTable(Table):
    source: SparkBatches = field(kw_only=True)

    @classmethod
    def of(cls, table: DataFrame) -> "SparkTable":
        source = SparkBatches(table)
        return cls("the Spark table", source.names, source, source=source)

    def where(self, place: int) -> str:
        partition = self.source.partition
        return super().where(place) + ("" if partition is None else f" of partition {partition}")


def _larger(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    waiting: list[pa.RecordBatch] = []
    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) >= BATCH_ROWS:
            yield pa.Table.from_batches(waiting).combine_chunks()
            waiting = []
    if waiting:
        yield pa.Table.from_batches(waiting).combine_chunks()
