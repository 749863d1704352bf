"""Typing a log's rows on the executors, from files or from a Spark DataFrame.

The driver types the first rows itself. They raise most of the questions that only a whole column can settle,
and the answers then travel with the reader.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import polars as pl
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from wearout.errors import InputError
from wearout.execution.local.reading import Chunk, ChunkInfo, Chunks, chunks_of, rechunk
from wearout.execution.local.workspace import Source
from wearout.execution.spark.byte_rdd import ByteRdd
from wearout.execution.spark.errors import on_driver, on_executor
from wearout.execution.spark.partitions import Cluster, SparkPartitions, record
from wearout.execution.spark.session import batches_by_rows
from wearout.execution.spark.tables import BATCH_ROWS, HEAD_ROWS, RowRange, SparkTable, WholeColumnError
from wearout.io.column_parser import ReadTally
from wearout.io.log_parser import LogParser
from wearout.io.read import Reader
from wearout.io.sources.parquet import ParquetBatches
from wearout.io.sources.table import Table
from wearout.runtime.partitions import MemoryPartitions

CHUNK_ROWS = 1_000_000
_CHUNK_BITS = 24
"""A chunk's number is its partition's, then its own within that."""


@dataclass(frozen=True, eq=False)
class _TalliedChunk:
    """A chunk, and what was counted since the one before."""

    chunk: Chunk
    tally: ReadTally


def read_files(cluster: Cluster, source: Source, paths: Sequence[Any]) -> tuple[Reader, Chunks]:
    """Executors must see the files under the same paths. Parquet is split; any other file is one task."""
    reader = source.reader([Path(path).expanduser().absolute() for path in paths])
    parser, tasks, tag = reader.parser, cluster.context.defaultParallelism, next(cluster.tags)
    pieces = [(table, piece) for table in parser.mappings for piece in _pieces(table, tasks)]
    long = sum(isinstance(piece, ParquetBatches) and piece.rows >= CHUNK_ROWS // 2 for _, piece in pieces)
    for table, batches in pieces[:1]:
        head = (batch.head(HEAD_ROWS) for batch in islice(batches(parser.wanted(table)), 1))
        _try_out(parser, parser.frames_of(table, head))

    def read(partition: int, places: Iterable[Any]) -> Iterator[bytes]:
        own = (pieces[place] for place in places)
        frames = (parser.frames_of(table, batches(parser.wanted(table))) for table, batches in own)
        return _packed_chunks(parser, tag, partition, chain.from_iterable(frames))

    places = cluster.context.parallelize(range(len(pieces)), max(min(len(pieces), max(4 * tasks, long)), 1))
    parts = cluster.keep(tag, ByteRdd(places).map_partitions(read))
    return reader, _finished(parser, parts, parts.map(_chunk_info).collect())


def _pieces(table: Table, tasks: int) -> Sequence[Callable[[Sequence[str]], Iterator[pl.DataFrame]]]:
    if not isinstance(table.batches, ParquetBatches):
        return [table.batches]
    return table.batches.split(min(max(table.batches.rows // tasks + 1, BATCH_ROWS), CHUNK_ROWS))


def read_table(cluster: Cluster, source: Source, given: DataFrame) -> tuple[Reader, Chunks]:
    table = SparkTable.of(given)
    reader = source.reader(table)
    parser, rows, tag = reader.parser, table.source, next(cluster.tags)

    def frames(stretch: RowRange | Literal["head"]) -> Iterator[pl.DataFrame]:
        rows.offer(stretch)
        for each in parser.mappings:
            yield from parser.frames_of(each, each.batches(parser.wanted(each)))

    def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context, doubtful = TaskContext.get(), list[RowRange]()
        assert context is not None
        partition = context.partitionId()

        def until_in_doubt() -> Iterator[pl.DataFrame]:
            for stretch in rows.stretches(batches, partition):
                try:
                    yield from frames(stretch)
                except WholeColumnError:
                    return doubtful.append(stretch)
            return None

        last = map(partial(record, tag, (partition + 1 << _CHUNK_BITS) - 1), doubtful)
        for data in chain(_packed_chunks(parser, tag, partition, until_in_doubt()), last):
            yield pa.record_batch({"data": [data]})

    with on_driver(), batches_by_rows(given.sparkSession):
        try:
            head = _try_out(parser, frames("head"))
        except InputError as error:
            if not str(error).startswith(f"{table.name}, row"):
                raise
            # The head mixes partitions in any order. An executor will meet that row, and knows its place.
            head = _try_out(parser, ())
        if rows.is_empty:
            return reader, Chunks(MemoryPartitions.of(head), dict(enumerate(map(ChunkInfo.of, head))))
        while True:  # Each round settles at least one question for good.
            parts = cluster.keep(tag, ByteRdd.of(rows.used().mapInArrow(read, "data binary")))
            found = parts.map(_chunk_info).collect()
            if None not in found.values():
                return reader, _finished(parser, parts, found)
            _try_out(parser, frames(_one(parts, min(number for number in found if found[number] is None))))
            cluster.cached.pop().rdd.unpersist()


def _try_out(parser: LogParser, frames: Iterable[pl.DataFrame]) -> list[Chunk]:
    """Type rows that the executors will type again, and so must not be counted here."""
    chunks = list(chunks_of(parser, frames))
    parser.take_tally()
    return chunks


def _packed_chunks(
    parser: LogParser, tag: int, partition: int, frames: Iterable[pl.DataFrame]
) -> Iterator[bytes]:
    with on_executor():
        chunks = rechunk(chunks_of(parser, frames), lambda _: CHUNK_ROWS)
        for number, chunk in enumerate(chunks, partition << _CHUNK_BITS):
            yield record(tag, number, _TalliedChunk(chunk, parser.take_tally()))


def _chunk_info(part: _TalliedChunk | RowRange) -> tuple[ChunkInfo, ReadTally] | None:
    return (ChunkInfo.of(part.chunk), part.tally) if isinstance(part, _TalliedChunk) else None


def _one(parts: SparkPartitions[Any], wanted: int) -> Any:
    return parts.map_with_index(lambda number, part: part if number == wanted else None).collect()[wanted]


def _finished(parser: LogParser, parts: SparkPartitions[_TalliedChunk], found: dict[int, Any]) -> Chunks:
    parser.finish(tally for _, tally in found.values())
    return Chunks(parts.map(lambda each: each.chunk), {number: info for number, (info, _) in found.items()})
