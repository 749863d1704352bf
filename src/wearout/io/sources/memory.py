"""Polars, pandas and Arrow tables. Neither pandas nor PyArrow is imported unless the caller has."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import polars as pl

from wearout.data.log import TableKind
from wearout.errors import InputError
from wearout.io.sources.table import Table, frame_table, unique_names


def kind_of(source: Any) -> TableKind | None:
    """None for anything that is not a table."""
    if isinstance(source, pl.DataFrame | pl.LazyFrame | Table):
        return "polars"
    if any(
        kind.__module__.startswith("pandas") and kind.__name__ == "DataFrame" for kind in type(source).__mro__
    ):
        return "pandas"
    if hasattr(source, "__arrow_c_stream__"):
        return "arrow" if type(source).__module__.startswith("pyarrow") else "polars"
    return None


def open_memory(source: Any, name: str) -> Table:
    if isinstance(source, Table):
        return source
    if kind_of(source) == "pandas":
        return _pandas_table(source, name)
    if hasattr(type(source), "toArrow"):  # Spark's own Arrow stream can garble text.
        source = source.toArrow()
    try:
        return frame_table(
            name, source.collect() if isinstance(source, pl.LazyFrame) else pl.DataFrame(source)
        )
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {error}") from None


def _pandas_table(frame: Any, name: str) -> Table:
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    columns = unique_names([str(column) for column in frame.columns])

    def batches(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        converted = [_from_pandas(frame.iloc[:, columns.index(column)]).alias(column) for column in names]
        return frame_table(name, pl.DataFrame(converted)).batches(names)

    return Table(name, columns, batches)


def _from_pandas(column: Any) -> pl.Series:
    if zone := getattr(column.dtype, "tz", None):
        utc = _from_pandas(column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
        return utc.dt.convert_time_zone(getattr(zone, "key", "UTC"))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufmM":
        values = column.dt.as_unit("ms") if getattr(column.dtype, "str", "").endswith("[s]") else column
        return pl.Series(values.to_numpy(), nan_to_null=True)
    if column.dtype != object and find_spec("pyarrow"):
        with suppress(TypeError, ValueError, NotImplementedError, pl.exceptions.PolarsError):
            return pl.from_pandas(column.to_frame("column")).to_series()
    values = column.astype(object).where(column.notna(), None).tolist()
    if len(set(map(type, values)) - {type(None)}) < 2:
        with suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
            if (series := pl.Series(values)).dtype != pl.Object:
                return series
    return pl.Series([None if value is None else _text(value) for value in values], dtype=pl.String)


def _text(value: object) -> str:
    """A cell of a column that mixes types."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return f"{value:.0f}" if whole else str(value)
