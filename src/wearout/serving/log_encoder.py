"""Turning the rows of a `Log` into the events that a store takes, without hashing any text twice."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from wearout.data.attributes import columns_of, has_own_similar
from wearout.data.labels import NO_KEY, Labels
from wearout.data.log import Column, Log
from wearout.data.schema import LABEL_KINDS, SCHEMA, SIMILAR, ExtraColumns, Kind, kinds_of
from wearout.serving.state.records import Incoming, as_array, lacking


@dataclass(frozen=True, eq=False)
class _LabelTable:
    """A column of labels, with the text and the key of each code. The last entries are for code -1."""

    codes: np.ndarray
    texts: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, column: Column) -> "_LabelTable":
        if not isinstance(column, Labels):  # A `Log` that was read apart may hold a label as numbers.
            column = Labels.encode(_as_text(pl.Series(column, nan_to_null=True)))
        texts = np.array([*column.vocabulary.names.to_list(), None], object)
        return cls(column.codes, texts, np.append(column.vocabulary.keys, NO_KEY))


class LogEncoder:
    """Encodes the buckets of one log.

    Args:
        outline: The log's columns, report and side tables.
        extra_columns: Those of the store, which must include the log's.
    """

    def __init__(self, outline: Log, extra_columns: ExtraColumns):
        self._outline, self._kinds = outline, kinds_of(extra_columns, *SCHEMA)

    def parts(self, log: Log, size: int) -> Iterator[Incoming]:
        """A bucket's events, at most `size` at a time."""
        users, (labels, numbers) = _LabelTable.of(log.user), self._columns(log)
        for rows in _spans_of_users(log.user_offsets, size):
            arrays = {name: own.keys[own.codes[rows]] for name, own in labels.items()}
            arrays |= {name: own[rows] for name, own in numbers.items()}
            arrays = {
                name: own
                for name, own in arrays.items()
                if name == "item_id" or not lacking(own, self._kinds[name]).all()
            }
            yield Incoming(
                user=users.texts[users.codes[rows]].tolist(),
                time=log.time[rows],
                click_time=log.click_time[rows],
                shown=log.shown[rows],
                columns={
                    name: labels[name].texts[labels[name].codes[rows]] if name in labels else own
                    for name, own in arrays.items()
                },
                clicks_only=not log.has_non_clicks,
                history="history" in self._outline.reading.set_aside,
                viewed=None if log.viewed is None else log.viewed[rows],
                arrays=arrays,
            )

    def _columns(self, log: Log) -> tuple[dict[str, _LabelTable], dict[str, np.ndarray]]:
        """The labels and the other columns, less the side tables' values, so that a later table applies."""
        columns: dict[str, Column] = {"item_id": log.item, **columns_of(log)}
        if log.impression is not None:
            columns["impression_id"] = log.impression
        for name in derived_columns(self._outline):
            columns.pop(name, None)
        labels, numbers = {}, {}
        for name, column in columns.items():
            if self._kinds[name] in LABEL_KINDS:
                labels[name] = _LabelTable.of(column)
            else:
                assert isinstance(column, np.ndarray)
                numbers[name] = column

        for name, joined in self._joined_values(log):
            if own := labels.get(name):
                codes = np.where(own.keys[own.codes] == joined, np.int32(-1), own.codes)
                labels[name] = _LabelTable(codes, own.texts, own.keys)
            elif name in numbers:
                missing = as_array([None], self._kinds[name])
                numbers[name] = np.where(numbers[name] == joined, missing, numbers[name])
        return labels, numbers

    def _joined_values(self, log: Log) -> Iterator[tuple[str, np.ndarray]]:
        """Each column of the side tables, with the table's value for each row of the log."""
        sides = (
            (self._outline.item_table, "item_id", log.item),
            (self._outline.user_table, "user_id", log.user),
        )
        for table, key, owners in sides:
            if table is not None:
                ids = owners.vocabulary.names.to_frame(key)
                for series in ids.join(table, on=key, how="left", maintain_order="left").drop(key):
                    if kind := self._kinds.get(series.name):
                        yield series.name, as_array([*plain_values(series, kind), None], kind)[owners.codes]


def _spans_of_users(offsets: np.ndarray, size: int) -> Iterator[slice]:
    """Spans of at most `size` rows that part no user who fits in one, since parts would have to be merged."""
    start = 0
    while start < offsets[-1]:
        last_boundary = int(offsets[offsets.searchsorted(start + size, "right") - 1])
        stop = last_boundary if last_boundary > start else start + size
        yield slice(start, stop)
        start = stop


def derived_columns(log: Log) -> tuple[str, ...]:
    """The columns that a store works out for itself: the key `similar`, if embeddings gave it."""
    return (SIMILAR,) if log.embeddings is not None and not has_own_similar(log) else ()


def plain_values(series: pl.Series, kind: Kind) -> list[Any]:
    """A column as a request gives it: floats, microseconds or text, and None where missing."""
    return (_as_text(series) if kind in LABEL_KINDS else series).to_list()


def _as_text(series: pl.Series) -> pl.Series:
    text = series.cast(pl.String)
    return text.str.strip_suffix(".0") if series.dtype.is_float() else text
