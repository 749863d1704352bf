"""A workspace whose buckets lie on Spark's executors."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import DataType, StructField, StructType, UserDefinedType

from wearout.data.log import Log, TableKind
from wearout.errors import InputError
from wearout.execution.budget import usual_rows
from wearout.execution.local.spill_files import spill_folder
from wearout.execution.local.workspace import Source, StagedSource, Workspace
from wearout.execution.options import Resources
from wearout.execution.results import ResultTable, cast_columns
from wearout.execution.spark.arrow_types import arrow_schema, spark_schema
from wearout.execution.spark.errors import on_executor
from wearout.execution.spark.partitions import Cluster, SparkPartitions, build_parts
from wearout.execution.spark.reading import CHUNK_ROWS, read_files, read_table
from wearout.execution.spark.session import is_spark_table, new_session, running_session
from wearout.io.opening import parts_of
from wearout.io.sources.memory import kind_of
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import notes

_ARROW_ROWS = 8_000
"""The rows of a batch that goes to Java, which reads it row by row. So it should fit the CPU's cache."""
_SIGNED = {pl.UInt8: pl.Int16, pl.UInt16: pl.Int32, pl.UInt32: pl.Int64, pl.UInt64: pl.Decimal(20, 0)}


class SparkWorkspace(Workspace):
    """Uses the session of a DataFrame among the `sources`, or the one that is running, or starts its own."""

    always_in_buckets = True

    def __init__(self, resources: Resources, sources: Sequence[Any]):
        super().__init__(resources)
        tables = [source for source in sources if is_spark_table(source)]
        # The result is a Spark DataFrame if any source is one, unless the first is a table in memory.
        self._returns_spark = bool(tables) and (is_spark_table(sources[0]) or not kind_of(sources[0]))
        self._user_defined_types: dict[str, DataType] = {}
        self._closing = ExitStack()
        if tables or not isinstance(resources.spark, str):
            session = tables[0].sparkSession if tables else resources.spark
        elif (session := running_session()) is None:
            session = self._closing.enter_context(
                new_session(resources.spark, spill_folder(resources.spill_dir))
            )
        elif (master := session.conf.get("spark.master", "")) != resources.spark:
            raise InputError(f"Spark is running already, with the master '{master}'. Name that, or stop it.")
        if not isinstance(session, SparkSession) or type(session).__module__.startswith(
            "pyspark.sql.connect"
        ):
            raise InputError(
                "Give a master such as 'local[2]', or a classic SparkSession. Spark Connect is not supported."
            )
        self._session, self._cluster = session, Cluster(session.sparkContext)
        self._closing.callback(self._cluster.release)

    @property
    def local_folder(self) -> Path | None:
        return None

    def close(self) -> None:
        # Ctrl-C may have interrupted this thread's connection to Java. A new thread gets a new connection.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._closing.close).result()

    def stage(self, source: Source, job: int, earlier: Sequence[StagedSource]) -> StagedSource:
        given = source.given
        if is_spark_table(given):
            reader, chunks = read_table(self._cluster, source, given)
            if source.purpose == "candidates":
                # Arrow turns user-defined types, such as ML vectors, into structs. `table` restores them.
                self._user_defined_types = {
                    column.name: column.dataType
                    for column in given.schema
                    if isinstance(column.dataType, UserDefinedType) and column.name not in ("score", "rank")
                }
        elif isinstance(given, Log) or any(map(kind_of, paths := parts_of(given))):
            return super().stage(source, job, earlier)
        elif any("://" in str(path) for path in paths):
            reader, chunks = read_table(self._cluster, source, self._parquet_at(paths))
        else:
            reader, chunks = read_files(self._cluster, source, paths)
        return StagedSource(reader, chunks, chunks.rows, chunks.size)

    def count_buckets(self, rows: int, row_size: float) -> int:
        tasks = max(self._cluster.context.defaultParallelism, 2)
        count = max(math.ceil(rows * usual_rows(row_size) / (CHUNK_ROWS * tasks)), 1) * tasks
        notes.info("Spark works through %s rows in %d buckets of users.", f"{rows:,}", count)
        return count

    def keep(self, values: Iterable[Any]) -> Partitions[Any]:
        return self._cluster.spread(values)

    def table(self, result: ResultTable, kind: TableKind) -> Any:
        """A Spark DataFrame if one was given. It is computed from the persisted buckets when it is used."""
        if not self._returns_spark:
            return super().table(result, kind)
        parts, schema = result.parts, result.schema
        assert isinstance(parts, SparkPartitions) and schema is not None
        self._cluster.cached.clear()  # Spark drops them once the DataFrame is gone.
        plain = spark_schema(_as_arrow(schema.to_frame(), schema).schema)
        kinds = [self._user_defined_types.get(column.name, column.dataType) for column in plain]
        columns = StructType(list(map(StructField, _unambiguous(plain.names), kinds)))
        wanted, build = arrow_schema(plain), parts.build

        def rows(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            with on_executor():
                records = (value.as_buffer() for batch in batches for value in batch.column(0))
                for _, (frame, _) in build_parts(build, records):
                    table = _as_arrow(frame, schema).cast(wanted).rename_columns(columns.names)
                    yield from table.to_batches(_ARROW_ROWS)

        return parts.records.table(self._session).mapInArrow(rows, columns)

    def _parquet_at(self, addresses: Sequence[Any]) -> DataFrame:
        try:
            return self._session.read.parquet(*map(str, addresses))
        except PySparkException as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"Spark cannot read {addresses[0]} as Parquet: {reason}") from None


def _unambiguous(names: Sequence[str]) -> list[str]:
    """Column names that differ in more than case, which Spark ignores.

    Our own columns come last and keep their names, so a caller's `Score` becomes `input_Score`.
    """
    free: dict[str, str] = {}
    for name in reversed(names):
        while name.lower() in free:
            name = f"input_{name}"
        free[name.lower()] = name
    return list(reversed(free.values()))


def _as_arrow(frame: pl.DataFrame, schema: pl.Schema) -> pa.Table:
    """The frame as an Arrow table, with only the types that Spark supports."""
    changes: dict[Any, Any] = {**_SIGNED, pl.Categorical: pl.String, pl.Enum: pl.String, pl.Null: pl.String}
    kinds = pl.Schema({name: changes.get(kind.base_type(), kind) for name, kind in schema.items()})
    return cast_columns(cast_columns(frame, schema), kinds).to_arrow(compat_level=pl.CompatLevel.oldest())
