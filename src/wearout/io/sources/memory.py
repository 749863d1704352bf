"""Polars, pandas and Arrow tables. Neither pandas nor PyArrow is imported unless the caller has."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from wearout.data.log import TableKind
from wearout.errors import InputError
from wearout.io.sources.nested import as_texts
from wearout.io.sources.table import Table, frame_table, unique_names

_CONVERSION_ERRORS = (TypeError, ValueError, OverflowError, NotImplementedError, pl.exceptions.PolarsError)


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
    except _CONVERSION_ERRORS as error:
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
    """By Polars; or value by value, if the column mixes types or needs PyArrow and that is absent."""
    if column.dtype != object:
        with suppress(ImportError, *_CONVERSION_ERRORS):
            return pl.from_pandas(column.to_frame("column")).to_series()
    values = column.astype(object).where(column.notna(), None).tolist()
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) < 2 and dict not in kinds:  # Polars would take every dict's keys from the first.
        with suppress(*_CONVERSION_ERRORS):
            if (series := pl.Series(values)).dtype != pl.Object:
                return series
    return as_texts(values)
