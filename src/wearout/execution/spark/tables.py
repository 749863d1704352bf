"""A Spark DataFrame as a `Table`, for the driver and the executors alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import polars as pl
import pyarrow as pa
from pyspark.errors import PySparkTypeError
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from wearout.errors import InputError
from wearout.execution.spark.arrow_types import arrow_schema
from wearout.io.sources.table import PLACE, Table, quoted, unique_names

BATCH_ROWS = 250_000
HEAD_ROWS = 1000


class WholeColumnError(Exception):
    """An executor met a spelling that only the whole column can settle, such as whether days come first."""


@dataclass(frozen=True, eq=False)
class RowRange:
    """Consecutive rows of one partition."""

    rows: pl.DataFrame
    partition: int | None = None
    first: int = 1


class SparkBatches:
    """The `batches` of a Spark DataFrame.

    The first call after `offer` gets those rows. Any other call is a `ColumnScan` of a whole column, which
    only the driver can make, and gets the distinct values. Only columns that are asked for ever leave Spark.
    """

    def __init__(self, table: DataFrame):
        self.names, self._asked = unique_names(table.columns), set[str]()
        # Under plain names, which need no quoting in Spark.
        self._table: Any = table.toDF(*(f"c{place}" for place in range(len(self.names))))
        self._coming: RowRange | Literal["head"] | None = None
        self.partition: int | None = None
        self.is_empty = not self.names
        """Known once the head has been read."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}

    def __call__(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        self._asked.update(names)
        coming, self._coming = self._coming, None
        if coming == "head":
            coming = RowRange(self._named(_collected(self._only(names).limit(HEAD_ROWS))))
            self.is_empty = not len(coming.rows)
        if coming is not None:
            stretches: Iterable[RowRange] = [coming]
        elif self._table is not None:
            stretches = self.stretches(_streamed(self._only(names).distinct()))
        else:
            raise WholeColumnError
        return (
            pl.DataFrame([each.rows[name] for name in names]).with_row_index(PLACE, each.first)
            for each in stretches
        )

    def offer(self, stretch: RowRange | Literal["head"]) -> None:
        self._coming, self.partition = stretch, None if stretch == "head" else stretch.partition

    def used(self) -> DataFrame:
        """The columns that have been asked for."""
        return self._only([name for name in self.names if name in self._asked])

    def stretches(
        self, batches: Iterable[pa.RecordBatch], partition: int | None = None
    ) -> Iterator[RowRange]:
        first = 1
        for batch in _larger(batches):
            yield RowRange(self._named(batch), partition, first)
            first += len(batch)

    def _only(self, names: Sequence[str]) -> Any:
        table = self._table.select(*(f"c{self.names.index(name)}" for name in names))
        for name, column in zip(names, table.schema, strict=True):
            try:
                arrow_schema(StructType([column]))
            except PySparkTypeError:
                raise InputError(
                    f"the Spark table, column {quoted(name)}: Spark cannot hand "
                    f"{column.dataType.simpleString()} to Python. Cast the column, or drop it."
                ) from None
        return table

    def _named(self, rows: pa.Table) -> pl.DataFrame:
        rows = rows.cast(pa.schema(map(_in_utc, rows.schema)))
        return pl.DataFrame(rows).rename(lambda plain: self.names[int(plain[1:])])


@dataclass(frozen=True, eq=False)
class SparkTable(Table):
    source: SparkBatches = field(kw_only=True)

    @classmethod
    def of(cls, table: DataFrame) -> "SparkTable":
        if table.isStreaming:
            raise InputError("the Spark table is a stream. Give one from spark.read, or use foreachBatch.")
        source = SparkBatches(table)
        return cls("the Spark table", source.names, source, source=source)

    def sample(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        self.source.offer("head")
        return self.batches(names)

    def where(self, place: int) -> str:
        partition = self.source.partition
        return super().where(place) + ("" if partition is None else f" of partition {partition}")


def _collected(table: DataFrame) -> pa.Table:
    """Spark 3.5 has no `toArrow`, and later ones fail on a null struct whose fields are not nullable."""
    batches = list(_streamed(table))
    return pa.Table.from_batches(batches) if batches else arrow_schema(table.schema).empty_table()


def _streamed(table: DataFrame) -> Iterator[pa.RecordBatch]:
    """A partition at a time. Spark's own Arrow stream garbles text in a session with `useLargeVarTypes`."""

    def packed(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            schema, rows = (each.serialize().to_pybytes() for each in (batch.schema, batch))
            yield pa.record_batch({"schema": [schema], "rows": [rows]})

    for schema, rows in table.mapInArrow(packed, "schema binary, rows binary").toLocalIterator():
        yield pa.ipc.read_record_batch(pa.py_buffer(rows), pa.ipc.read_schema(pa.py_buffer(schema)))


def _in_utc(column: pa.Field) -> pa.Field:
    """Spark labels instants with its session's zone, which may be one that only Java knows, such as GMT+8."""
    kind = column.type
    if pa.types.is_timestamp(kind) and kind.tz:
        kind = pa.timestamp(kind.unit, "UTC")
    elif pa.types.is_struct(kind):
        kind = pa.struct(_in_utc(part).with_nullable(True) for part in kind)
    elif pa.types.is_map(kind):
        kind = pa.map_(_in_utc(kind.key_field), _in_utc(kind.item_field))
    elif pa.types.is_list(kind):
        kind = pa.list_(_in_utc(kind.value_field))
    return column.with_type(kind)


def _larger(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    waiting: list[pa.RecordBatch] = []
    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) >= BATCH_ROWS:
            yield pa.Table.from_batches(waiting).combine_chunks()
            waiting = []
    if waiting:
        yield pa.Table.from_batches(waiting).combine_chunks()
