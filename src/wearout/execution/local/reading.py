"""Sorting typed rows, which come in the order of the input, into buckets of whole users."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from wearout.data.build import stack, stack_compactly
from wearout.data.labels import Labels
from wearout.data.log import Log, ReadReport
from wearout.data.ordering import sort_order
from wearout.data.strays import count_years, in_years
from wearout.execution.bucketed_log import BucketedLog, compact, join, sample_rows
from wearout.execution.budget import list_bytes
from wearout.io.log_parser import LogParser
from wearout.io.read import Reader, stack_own_rows
from wearout.runtime.partitions import Partitions, by_sender, partition_of

_SHORT_ENUM = 1000


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive rows of the input."""

    typed: pl.DataFrame
    own: pl.DataFrame | None
    """For candidates: the same rows as the caller gave them."""

    def __len__(self) -> int:
        return len(self.typed)

    def __getitem__(self, rows: slice | np.ndarray) -> "Chunk":
        return Chunk(self.typed[rows], None if self.own is None else self.own[rows])

    @cached_property
    def size(self) -> int:
        """Bytes, with an allowance for the work on long lists of values."""
        held = self.typed.estimated_size() + (0 if self.own is None else self.own.estimated_size())
        return int(held) + len(self) * list_bytes(self.typed)

    @classmethod
    def stacked(cls, chunks: Sequence["Chunk"]) -> "Chunk":
        """Text comes out plain, since categories would be stored again with every slice."""
        typed = [_plain(chunk.typed) for chunk in chunks]
        if any(frame.schema != typed[0].schema for frame in typed):
            typed = [_plain(stack_compactly(typed))]
        own = [chunk.own for chunk in chunks if chunk.own is not None]
        return cls(stack(typed), stack_own_rows(own) if own else None)


@dataclass(frozen=True, eq=False)
class ChunkInfo:
    """What must be known of a chunk before its rows can be sent to their buckets."""

    rows: int
    size: int
    years: Counter[int]
    """Its rows by year, from which stray timestamps are found."""
    columns: Chunk
    """No rows, and the chunk's columns."""

    @classmethod
    def of(cls, chunk: Chunk) -> "ChunkInfo":
        return cls(
            len(chunk),
            chunk.size,
            count_years(chunk.typed["timestamp"]),
            Chunk(chunk.typed.clear(), None if chunk.own is None else chunk.own.clear()),
        )


@dataclass(frozen=True, eq=False)
class Chunks:
    """All chunks of a source, stored outside this process's memory."""

    parts: Partitions[Chunk]
    infos: Mapping[int, ChunkInfo]
    """By the part's number, ascending."""

    @property
    def rows(self) -> int:
        return sum(info.rows for info in self.infos.values())

    @property
    def size(self) -> int:
        return sum(info.size for info in self.infos.values())


def chunks_of(parser: LogParser, frames: Iterable[pl.DataFrame]) -> Iterator[Chunk]:
    """The parser's frames, each with the caller's own rows if it keeps those."""
    for frame in frames:
        yield Chunk(frame, parser.own_rows.pop() if parser.own_rows else None)


def rechunk(chunks: Iterable[Chunk], most_rows: Callable[[float], int]) -> Iterator[Chunk]:
    """The same rows in chunks of `most_rows(bytes a row)`."""
    waiting: list[Chunk] = []
    rows = 0
    for chunk in chunks:
        limit = most_rows(chunk.size / max(len(chunk), 1))
        while rows + len(chunk) > limit:
            taken = max(limit - rows, 0)
            yield Chunk.stacked([*waiting, chunk[:taken]])
            waiting, rows, chunk = [], 0, chunk[taken:]
        waiting.append(chunk)
        rows += len(chunk)
    if waiting:
        yield Chunk.stacked(waiting)


def bucket_chunks(reader: Reader, chunks: Chunks, count: int) -> BucketedLog:
    """Send each user's rows to one of `count` buckets, and build each bucket's log."""
    build = reader.builder(sum((info.years for info in chunks.infos.values()), Counter()))
    columns = Chunk.stacked([info.columns for info in chunks.infos.values()])
    starts, total_rows = {}, 0
    for number, info in chunks.infos.items():
        starts[number] = total_rows
        total_rows += info.rows - sum(info.years[year] for year in build.stray_years)

    def send(number: int, chunk: Chunk) -> Iterator[tuple[int, Any]]:
        if build.stray_years:
            chunk = chunk[np.flatnonzero(~in_years(chunk.typed["timestamp"], build.stray_years))]
        if len(chunk):
            chunk = Chunk.stacked([columns, chunk])
            users = Labels.encode(chunk.typed["user_id"])
            for bucket, rows in split_rows(partition_of(users.vocabulary.keys, count)[users.codes]):
                yield bucket, (chunk[rows], rows + starts[number])

    def receive(inbox: Iterator[tuple[int, Any]]) -> tuple[Log, pl.DataFrame | None, Counter[str]]:
        pieces, rows = zip((columns, np.zeros(0, np.int64)), *by_sender(inbox), strict=True)
        chunk = Chunk.stacked(pieces)
        typed, own = chunk.typed.clone(), chunk.own  # Building empties the frame, and so frees its columns.
        del pieces, chunk
        log, counts = build(typed)
        return replace(log, source_row=np.concatenate(rows)[log.source_row]), own, counts

    built = chunks.parts.shuffle(send, count).map(receive).persist()
    samples, counts = zip(
        *built.map(lambda each: (sample_rows(each[0]), each[2])).collect().values(), strict=True
    )
    reading = ReadReport(
        merged=dict(_added(log.reading.merged for log in samples)),
        set_aside=dict(_added(log.reading.set_aside for log in samples)),
    )
    return BucketedLog(
        built.map(lambda each: each[0]),
        reader.finish(replace(join(samples), reading=reading), _added(counts)),
        total_rows,
        None if columns.own is None else built.map(lambda each: each[1]),  # type: ignore[arg-type,return-value]
        columns.own,
    )


def bucket_whole(
    whole: BucketedLog, count: int, keep: Callable[[Iterable[Any]], Partitions[Any]]
) -> BucketedLog:
    """Cut a log that is in memory as `bucket_chunks` would have."""
    log, own = whole.outline, None if whole.own_rows is None else next(iter(whole.own_rows))
    bounds = log.user.codes.searchsorted(
        partition_of(log.user.vocabulary.keys, count).searchsorted(range(count + 1))
    )

    def bucket(number: int) -> tuple[Log, pl.DataFrame | None]:
        part = replace(compact(log.take(slice(*bounds[number : number + 2]))), reading=ReadReport())
        return part, None if own is None else own[np.sort(part.source_row)]

    built = keep(map(bucket, range(count)))
    return replace(
        whole,
        buckets=built.map(lambda each: each[0]),
        outline=replace(sample_rows(log), index=log.index, **log.side_tables),
        rows=int(log.source_row.max(initial=-1)) + 1,
        own_rows=None if own is None else built.map(lambda each: each[1]),
    )


def split_rows(receivers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each receiver that occurs, and its rows in ascending order."""
    order, sizes = sort_order(receivers), np.bincount(receivers)
    for receiver, stop in enumerate(np.cumsum(sizes)):
        if sizes[receiver]:
            yield receiver, order[stop - sizes[receiver] : stop]


def _added(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter())


def _plain(frame: pl.DataFrame) -> pl.DataFrame:
    """With text in place of each categorical column that may have many categories."""
    long = [
        name
        for name, kind in frame.schema.items()
        if isinstance(kind, pl.Categorical)
        or (isinstance(kind, pl.Enum) and len(kind.categories) > _SHORT_ENUM)
    ]
    return frame.cast(dict.fromkeys(long, pl.String)) if long else frame
