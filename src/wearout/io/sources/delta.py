"""Delta tables. Their folders also hold overwritten and deleted rows, so only the log says what to read."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from wearout.errors import InputError, require_extra
from wearout.io.sources.files import file_errors
from wearout.io.sources.parquet import ParquetBatches
from wearout.io.sources.table import Table


def open_delta(path: Path) -> Table:
    """The table's current version. Later writes do not change what its batches hold."""
    require_extra("delta", f"Reading the Delta table {path}", "deltalake")
    from deltalake import DeltaTable

    try:
        version = DeltaTable(path).version()
        columns = pl.scan_delta(str(path.absolute()), version=version).collect_schema().names()
    except Exception as error:
        raise InputError(f"Cannot read the Delta table {path} ({error}). Export it as Parquet.") from None
    return Table(str(path), columns, _DeltaBatches(path, columns, version=version))


@dataclass(frozen=True)
class _DeltaBatches(ParquetBatches):
    version: int = 0

    def _scan(self) -> pl.LazyFrame:
        with file_errors(self.path):
            return pl.scan_delta(str(self.path.absolute()), version=self.version)
