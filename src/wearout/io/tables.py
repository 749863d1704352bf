"""Tables that go back to the user: a log as a frame, in the caller's kind, or in a file."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import Full, Queue
from typing import IO, Any

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from wearout.data.attributes import columns_of
from wearout.data.labels import Labels
from wearout.data.log import NEVER, Column, Log, TableKind
from wearout.data.schema import SCHEMA
from wearout.errors import InputError
from wearout.io.formulas import escape_formulas
from wearout.runtime.outputs import check_file, new_file

_ENDINGS = (".parquet", ".csv", ".csv.gz")
_ROWS_AT_ONCE = 250_000


def log_frame(log: Log, slates: np.ndarray | None = None) -> pl.DataFrame:
    """The log's rows, in its order, under our column names, with the user's own ids and times in UTC.

    If the log has no `impression_id`, that column holds `slates`, by default its `slate_numbers`. `clicked`
    and `click_time` are there if the log has non-clicks, and `shown` if some rows are only history.
    """
    columns: dict[str, Column] = {"user_id": log.user, "item_id": log.item, "timestamp": log.time}
    if log.impression is None:
        impression = pl.Series("impression_id", slate_numbers(log) if slates is None else slates)
    else:
        impression = log.impression.decode("impression_id")
    outcomes: dict[str, Column] = {}
    if log.has_non_clicks:
        outcomes = {"clicked": log.clicked.view(np.int8), "click_time": log.click_time}
    if not log.shown.all():
        outcomes["shown"] = log.shown
    series = [_series(name, column) for name, column in (columns | outcomes | columns_of(log)).items()]
    return pl.DataFrame([*series[:3], impression, *series[3:]])


def slate_numbers(log: Log, first: int = 0) -> np.ndarray:
    """The number of each row's slate, counted from `first`."""
    sizes = np.diff(log.slate_offsets())
    return np.repeat(np.arange(first, first + len(sizes)), sizes)


def _series(name: str, column: Column) -> pl.Series:
    if isinstance(column, Labels):
        return column.decode(name)
    series = pl.Series(name, column, nan_to_null=True)
    if name in SCHEMA and SCHEMA[name].kind == "time":
        known = series.replace(NEVER, None) if column.max(initial=0) == NEVER else series
        return known.cast(pl.Datetime("us", "UTC"))
    return series


def as_kind(frame: pl.DataFrame, kind: TableKind) -> Any:
    """`frame` as a Polars, pandas or Arrow table."""
    if kind == "polars":
        return frame
    if kind == "arrow":
        return frame.to_arrow()
    import pandas as pd

    return pd.DataFrame({series.name: _pandas_column(series) for series in frame}, copy=False)


def _pandas_column(series: pl.Series) -> Any:
    import pandas as pd

    if series.dtype.is_integer() and series.has_nulls():  # As floats, long ids would lose digits.
        return pd.arrays.IntegerArray(
            series.fill_null(0).to_numpy(writable=True), series.is_null().to_numpy()
        )
    if series.dtype.is_integer() or series.dtype.is_float():
        return series.to_numpy(writable=True)
    if find_spec("pyarrow"):
        return series.to_pandas()
    column = pd.Series(series.to_list() if series.dtype.is_nested() else series.to_numpy(writable=True))
    if isinstance(series.dtype, pl.Datetime) and series.dtype.time_zone:
        return column.dt.tz_localize("UTC").dt.tz_convert(series.dtype.time_zone)
    return column


def check_table_path(path: str | Path) -> Path:
    """Refuse, before any long work, a path that `write_table` would refuse. Returns its absolute path."""
    if not str(path).lower().endswith(_ENDINGS):
        raise InputError(f"Cannot tell how to write {path}. End its name in .parquet, .csv or .csv.gz.")
    return check_file(path)


def write_table(frame: pl.DataFrame, path: str | Path) -> None:
    """Write Parquet or CSV, by the path's ending. The file appears whole or not at all."""
    check_table_path(path)
    name = str(path).lower()
    with new_file(path) as draft, draft.open("wb") as file:
        if name.endswith(".parquet"):
            frame.write_parquet(file)
        else:
            _write_csv(frame, file, name)


def write_frames(
    frames: Iterable[pl.DataFrame],
    schema: pl.Schema,
    path: str | Path,
    metadata: dict[str, str] | None = None,
) -> int:
    """Like `write_table`, a frame at a time. Only Parquet holds `metadata`. Returns the number of rows."""
    check_table_path(path)
    with new_file(path) as draft, draft.open("wb") as file:
        return stream_frames(frames, schema, file, str(path).lower(), metadata)


def stream_frames(
    frames: Iterable[pl.DataFrame],
    schema: pl.Schema,
    file: IO[bytes],
    name: str,
    metadata: dict[str, str] | None = None,
) -> int:
    """`write_frames` into an open file, whose lower-case `name` gives the format."""
    rows = 0

    def pieces() -> Iterator[pl.DataFrame]:
        nonlocal rows
        for frame in frames:
            rows += len(frame)
            yield from frame.iter_slices(_ROWS_AT_ONCE)

    if name.endswith(".parquet"):
        _write_parquet(pieces(), schema, file, metadata)
    else:
        _write_csv(schema.to_frame(), file, name)
        for piece in pieces():
            _write_csv(piece, file, name, header=False)
    return rows


def _write_parquet(
    frames: Iterator[pl.DataFrame], schema: pl.Schema, file: IO[bytes], metadata: dict[str, str] | None
) -> None:
    """Polars writes on a thread of its own, because Python takes no signal while it waits in a sink."""
    queue: Queue[pl.DataFrame | None] = Queue(1)

    def source(*_query: object) -> Iterator[pl.DataFrame]:
        while (frame := queue.get()) is not None:
            yield frame

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(register_io_source(source, schema=schema).sink_parquet, file, metadata=metadata)

        def hand_over(frame: pl.DataFrame | None) -> None:
            while not writing.done():
                with suppress(Full):
                    return queue.put(frame, timeout=0.1)
            return None

        try:
            for frame in frames:
                hand_over(frame)
                if writing.done():
                    break
        finally:
            hand_over(None)
            with suppress(Full):  # A sink that failed may have left its source waiting.
                queue.put_nowait(None)
        try:
            writing.result()
        except pl.exceptions.PolarsError as error:
            raise OSError(str(error)) from None


def _write_csv(frame: pl.DataFrame, file: IO[bytes], name: str, *, header: bool = True) -> None:
    """Add rows to an open file, whose lower-case `name` says whether to compress them."""
    names = escape_formulas(pl.Series(frame.columns, dtype=pl.String))
    columns = {name: escape_formulas(_flat(series)) for name, series in zip(names, frame, strict=True)}
    pl.DataFrame(columns).write_csv(
        file,
        include_header=header,
        compression="gzip" if name.endswith(".gz") else "uncompressed",
        check_extension=False,
    )


def _flat(series: pl.Series) -> pl.Series:
    """A column as CSV can hold it."""
    if series.dtype.is_nested():
        texts = [None if value is None else json.dumps(value, default=str) for value in series.to_list()]
        return pl.Series(series.name, texts, pl.String)
    if series.dtype == pl.Duration:
        return series.dt.to_string("iso")
    if isinstance(series.dtype, pl.Categorical | pl.Enum):
        return series.cast(pl.String)
    return series.bin.encode("hex") if series.dtype == pl.Binary else series
