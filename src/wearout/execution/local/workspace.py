"""Reading a job's logs: into memory if they fit its budget, and otherwise into buckets on disk."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from wearout.data.attributes import columns_of
from wearout.data.build import Compactor
from wearout.data.log import Log, TableKind
from wearout.data.schema import SIMILAR
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.budget import Budget, OwnColumns, list_bytes
from wearout.execution.local.partitions import DiskPartitions
from wearout.execution.local.reading import (
    Chunk,
    ChunkInfo,
    Chunks,
    bucket_chunks,
    bucket_whole,
    chunks_of,
    rechunk,
)
from wearout.execution.local.spill_files import SpillStore, spill_folder
from wearout.execution.options import Resources
from wearout.execution.results import ResultTable
from wearout.io.options import ReadOptions
from wearout.io.read import Purpose, Reader, already_read, read_candidates
from wearout.io.tables import as_kind
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import notes, task

_FEWEST_BUCKETS = 4
_REQUIRED_ROW_BYTES, _COLUMN_BYTES = 32, 4
"""The size of a `Log`'s row: its required columns together, and each further one."""


@dataclass(frozen=True, eq=False)
class Source:
    """An input of a job, and how to read it."""

    given: Any
    """Anything that `read_log` takes."""
    options: ReadOptions | None = None
    purpose: Purpose = "log"
    for_store: bool = False
    """Whether to leave undone what a store does itself: linking ids, and finding near-duplicates."""
    all_outcomes: bool = False
    """Whether outcomes that have no impression are kept, as an A/B test needs."""

    def reader(self, opened: Any) -> Reader:
        """A reader of `opened`, which is `given` or stands for it."""
        return Reader(
            opened, self.checked, self.purpose, for_store=self.for_store, all_outcomes=self.all_outcomes
        )

    @property
    def checked(self) -> ReadOptions:
        return (self.options or ReadOptions()).checked()

    @property
    def own_columns(self) -> OwnColumns:
        """They are known before any row is read, and are the same for a `Log` as for its file."""
        named = self.given if isinstance(self.given, Log) else self.checked
        groups = set(named.groups) - {SIMILAR}
        return OwnColumns(len(groups), len(named.outcomes), len(named.by) + len(named.features))


@dataclass(eq=False)
class StagedSource:
    """A source that has been read, but not yet sorted."""

    reader: Reader | None
    content: BucketedLog | list[Chunk] | Chunks
    """A `Log` that the caller gave, rows in memory, or rows that are stored."""
    rows: int
    size: int
    """Bytes."""
    compact: Compactor | None = None

    @cached_property
    def _side_row_bytes(self) -> int:
        return 0 if self.reader is None else sum(map(list_bytes, self.reader.side_frames))

    @property
    def joined_size(self) -> int:
        """The `size` once the side tables are joined to the rows."""
        return self.size + self.rows * self._side_row_bytes


class Workspace:
    """Reads logs into buckets. They can be used until it is closed."""

    always_in_buckets = False
    """Whether even a log that fits in memory is cut into buckets."""

    def __init__(self, resources: Resources):
        self.budget = Budget.of(resources.memory)
        self._spill = SpillStore(spill_folder(resources.spill_dir))

    @property
    def local_folder(self) -> Path | None:
        """Where large files may be written beside the buckets. None if those are not on this machine."""
        return self._spill.folder

    def close(self) -> None:
        self._spill.close()

    def read(self, job: int, *sources: Source) -> list[BucketedLog]:
        """Read the sources, so that a user's rows are in the bucket of the same number in each.

        `job` is the bytes that the work needs for a row, such as `budget.TRAINING`.
        """
        self.budget = replace(self.budget, columns=sources[0].own_columns)
        staged: list[StagedSource] = []
        for source in sources:
            with task(f"Reading the {source.purpose}"):
                staged.append(self.stage(source, job, staged))
        if self._fits(job, staged) and not any(isinstance(each.content, Chunks) for each in staged):
            return [_whole(each) for each in staged]
        rows = sum(each.rows for each in staged)
        row_size = sum(each.joined_size for each in staged) / max(rows, 1)
        count = self.count_buckets(rows, row_size)
        with task("Sorting into buckets of users"):
            return [self._in_buckets(staged.pop(0), count) for _ in sources]

    def stage(self, source: Source, job: int, earlier: Sequence[StagedSource]) -> StagedSource:
        """Read a source into memory, and move on to disk once it and the `earlier` ones no longer fit."""
        log = source.given
        if isinstance(log, Log):
            if source.purpose == "log":
                already_read(log, source.checked)
            is_candidates = source.purpose == "candidates"
            whole = BucketedLog.whole(*read_candidates(log)) if is_candidates else BucketedLog.whole(log)
            row_size = _REQUIRED_ROW_BYTES + _COLUMN_BYTES * len(columns_of(log))
            row_size += sum(list_bytes(each.vocabulary.values.to_frame()) for each in log.groups.values())
            return StagedSource(None, whole, len(log), len(log) * row_size)
        reader = source.reader(source.given)
        held, compact = list[Chunk](), Compactor()
        staged, chunks = (
            StagedSource(reader, held, 0, 0, compact),
            chunks_of(reader.parser, reader.parser.frames()),
        )
        for chunk in chunks:
            held.append(Chunk(compact(chunk.typed), chunk.own))
            staged.rows, staged.size = staged.rows + len(chunk), staged.size + chunk.size
            if not self._fits(job, [*earlier, staged]):
                stored = self._store(chain(_drain(held), chunks))
                return StagedSource(reader, stored, stored.rows, stored.size)
        return staged

    def count_buckets(self, rows: int, row_size: float) -> int:
        """How many buckets to make: a multiple of the workers, so that all stay busy to the end."""
        rounds = math.ceil(rows / (self.budget.bucket_rows(row_size) * self.budget.workers))
        count = max(rounds * self.budget.workers, _FEWEST_BUCKETS)
        notes.info(
            "%s rows are worked through in %d buckets of users, kept in %s, to stay within --memory %s.",
            f"{rows:,}",
            count,
            self._spill.folder,
            self.budget,
        )
        return count

    def keep(self, values: Iterable[Any]) -> Partitions[Any]:
        """Store each value as a partition, outside this process's memory."""
        return DiskPartitions.write(values, self._spill, self.budget.workers)

    def table(self, result: ResultTable, kind: TableKind) -> Any:
        """A result as the kind of table that the Python caller gave."""
        return as_kind(result.frame(), kind)

    def _fits(self, job: int, staged: Sequence[StagedSource]) -> bool:
        rows, size = sum(each.rows for each in staged), sum(each.joined_size for each in staged)
        return not self.always_in_buckets and self.budget.fits(rows, size, job)

    def _store(self, chunks: Iterable[Chunk]) -> Chunks:
        infos: dict[int, ChunkInfo] = {}

        def measured() -> Iterator[Chunk]:
            for chunk in rechunk(chunks, self.budget.bucket_rows):
                infos[len(infos)] = ChunkInfo.of(chunk)
                yield chunk

        return Chunks(self.keep(measured()), infos)

    def _in_buckets(self, staged: StagedSource, count: int) -> BucketedLog:
        reader, content = staged.reader, staged.content
        if not staged.rows:
            content = _whole(staged)
        if isinstance(content, BucketedLog):
            return bucket_whole(content, count, self.keep)
        assert reader is not None
        return bucket_chunks(
            reader, content if isinstance(content, Chunks) else self._store(_drain(content)), count
        )


def _whole(staged: StagedSource) -> BucketedLog:
    reader, chunks = staged.reader, staged.content
    if isinstance(chunks, BucketedLog):
        return chunks
    assert reader is not None
    if isinstance(chunks, Chunks):  # There are no rows.
        chunks = [info.columns for info in chunks.infos.values()]
    own = [chunk.own for chunk in chunks if chunk.own is not None]
    frame: pl.DataFrame = (staged.compact or Compactor()).stack([chunk.typed for chunk in _drain(chunks)])
    return BucketedLog.whole(*reader.whole(frame, own))


def _drain(chunks: list[Chunk]) -> Iterator[Chunk]:
    """Yield the chunks while removing them from the list, so that each is freed once it is used."""
    while chunks:
        yield chunks.pop(0)
