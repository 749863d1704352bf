"""Parquet files, a batch at a time."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import polars as pl

from wearout.io.sources.files import DataFile, file_errors
from wearout.io.sources.table import PLACE, Table, batch_rows, frame_table
from wearout.runtime.threads import row_spans


def open_parquet(file: DataFile) -> Table:
    """A Parquet file. One that is compressed or in an archive is read whole, since it allows no seeking."""
    with file.open() as stream:
        if file.member or not isinstance(getattr(stream, "raw", None), io.FileIO):
            return frame_table(str(file), pl.read_parquet(stream.read()))
        columns = (
            pl.scan_parquet(file.path.absolute(), glob=False, hive_partitioning=False)
            .collect_schema()
            .names()
        )
    return Table(str(file), columns, ParquetBatches(file.path, columns))


def read_whole(path: Path) -> pl.DataFrame:
    with file_errors(path):
        return pl.read_parquet(path.read_bytes())


@dataclass(frozen=True)
class ParquetBatches:
    """The `batches` of a Parquet file, or of its rows from `start` to `stop`."""

    path: Path
    columns: Sequence[str]
    start: int = 0
    stop: int | None = None

    def __call__(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        rows = self._scan().select(pl.nth(self.columns.index(name)) for name in names)
        for span in row_spans(self.rows, batch_rows(names)) or [slice(0, 0)]:
            start = self.start + span.start
            with file_errors(self.path):
                batch = rows.slice(start, span.stop - span.start).collect()
            yield batch.with_row_index(PLACE, start + 1)

    @cached_property
    def rows(self) -> int:
        if self.stop is not None:
            return self.stop - self.start
        with file_errors(self.path):
            return int(self._scan().select(pl.len()).collect().item())

    def split(self, most_rows: int) -> list["ParquetBatches"]:
        spans = row_spans(self.rows, most_rows)
        return [replace(self, start=span.start, stop=span.stop) for span in spans] or [self]

    def _scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.path.absolute(), glob=False, hive_partitioning=False)
