"""Filling a log's item and user attributes from side tables, or from the rows of another log."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import polars as pl

from wearout.data.labels import Labels
from wearout.data.log import NEVER, Column, Log, run_offsets
from wearout.data.ordering import sort_order
from wearout.data.schema import ITEM_ATTRIBUTES, OPTIONAL_COLUMNS, SCHEMA, SIMILAR, USER_ATTRIBUTES
from wearout.data.similar.embeddings import Embeddings, similar_labels


def column_of(series: pl.Series) -> Column:
    """A column of a typed frame or side table, as a Log holds it."""
    if series.name in SCHEMA and SCHEMA[series.name].kind == "time":
        return series.fill_null(NEVER).to_numpy()
    return series.to_numpy() if series.dtype.is_float() else Labels.encode(series)


def columns_of(log: Log) -> dict[str, Column]:
    """A log's optional columns, groups, features, segments and outcomes, by name."""
    columns: dict[str, Column] = {**log.optional, **log.groups, **log.features}
    further: dict[str, Column] = {**log.by, **log.outcomes}
    return columns | {name: column for name, column in further.items() if name not in columns}


def with_columns(
    log: Log, columns: Mapping[str, Column], groups: Container[str], by: Container[str] = ()
) -> Log:
    """Set optional columns by name. One that is not in the schema, `groups` or `by` is a feature."""
    optional: dict[str, Any] = dict(log.optional)
    in_groups, features, segments = dict(log.groups), dict(log.features), dict(log.by)
    for name, column in columns.items():
        is_group, is_segment = name in groups, name in by or name in log.by
        if name in OPTIONAL_COLUMNS:
            optional[name] = column.first() if is_group and isinstance(column, Labels) else column
        if is_group:
            in_groups[name] = cast(Labels, column)
        if is_segment:
            segments[name] = in_groups[name].first() if is_group else cast(Labels, column)
        if name in log.features or not (is_group or is_segment or name in OPTIONAL_COLUMNS):
            features[name] = column
    optional = {name: optional[name] for name in OPTIONAL_COLUMNS if name in optional}
    return replace(log, optional=optional, groups=in_groups, features=features, by=segments)


def with_side_tables(
    log: Log,
    items: pl.DataFrame | None,
    users: pl.DataFrame | None,
    groups: Container[str],
    by: Container[str] = (),
) -> Log:
    """Fill what the rows lack from side tables, as `Log.item_table` describes them. The rows' values win."""
    for owners, table, key in ((log.item, items, "item_id"), (log.user, users, "user_id")):
        if table is not None:
            listed = Labels.encode(table[key])
            rows = np.full(len(table) + 1, -1)
            rows[listed.codes] = np.arange(len(table))
            places = np.append(rows[listed.vocabulary.codes_of(owners.vocabulary.keys)], -1)[owners.codes]
            known = columns_of(log)
            joined = {
                series.name: _filled(known.get(series.name), _gather(column_of(series), places))
                for series in table.drop(key)
            }
            log = with_columns(log, joined, groups, by)
    return replace(
        log,
        item_table=items if log.item_table is None else log.item_table,
        user_table=users if log.user_table is None else log.user_table,
    )


def with_similar(log: Log, duplicates: pl.DataFrame) -> Log:
    """Set the group `similar`, given `Embeddings.duplicates`."""
    return replace(log, groups={**log.groups, SIMILAR: similar_labels(log.item, duplicates)})


def shared_embeddings(log: Log, source: Log) -> Embeddings | None:
    """The embeddings of a history and its candidates together, in either order. The history's win."""
    history, candidates = (source, log) if log.layout == "candidates" else (log, source)
    if history.embeddings is None or candidates.embeddings is None:
        return history.embeddings or candidates.embeddings
    return history.embeddings.joined_by(candidates.embeddings)


def has_own_similar(*logs: Log) -> bool:
    """Whether `similar` is a column that the user named, which then overrules the embeddings' clusters."""
    return any(SIMILAR in log.reading.mapping for log in logs)


def rows_about(table: pl.DataFrame | None, owners: Labels) -> pl.DataFrame | None:
    """The rows of a side table that some items or users need, or all if those are not many more."""
    if table is None or len(table) <= 2 * len(owners.vocabulary):
        return table
    key = "item_id" if "item_id" in table.columns else "user_id"
    return table.filter(pl.col(key).is_in(owners.vocabulary.names.implode()))


def with_attributes(log: Log, source: Log) -> Log:
    """Fill the item and user attributes that `log` lacks, so that bare ids can be ranked against a history.

    They come from `source`'s side tables, or else from its newest row of that item or user that has one and
    is strictly earlier. Candidates as the `source` stand in for a table of items: they fill only columns that
    `log` lacks altogether, and their first value also holds for the time before it.
    """
    if source is log:
        return log
    log = with_side_tables(log, source.item_table, source.user_table, source.groups, source.by)
    if (embeddings := shared_embeddings(log, source)) is not None:
        log = replace(log, embeddings=embeddings)
        if not has_own_similar(log, source):
            log = with_similar(log, embeddings.duplicates)
    known, available, filled = columns_of(log), columns_of(source), {}
    as_table = source.layout == "candidates"
    for name in (*ITEM_ATTRIBUTES, *source.groups, *USER_ATTRIBUTES):
        if name in available and (name not in known or (not as_table and missing(known[name]).any())):
            ours, theirs = (log.user, source.user) if name in USER_ATTRIBUTES else (log.item, source.item)
            owners = theirs.vocabulary.codes_of(ours.vocabulary.keys)
            wanted = np.zeros(len(theirs.vocabulary) + 1, bool)
            wanted[owners] = True
            rows = _changes(theirs.codes, source.time, available[name], wanted[theirs.codes])
            found = _as_of(theirs.codes[rows], source.time[rows], owners[ours.codes], log.time, as_table)
            filled[name] = _filled(known.get(name), _gather(available[name], np.append(rows, -1)[found]))
    return with_columns(log, filled, source.groups, source.by)


def lending_rows(log: Log) -> np.ndarray:
    """A mask of the rows that `with_attributes` needs for items, given all rows of those items.

    They are each item's first row, and each row that changes one of its attributes.
    """
    mask, every, columns = np.zeros(len(log), bool), np.ones(len(log), bool), columns_of(log)
    attributes = [columns[name] for name in (*ITEM_ATTRIBUTES, *log.groups) if name in columns]
    for column in (log.item, *attributes):
        mask[_changes(log.item.codes, log.time, column, every)] = True
    return mask


def _changes(owners: np.ndarray, time: np.ndarray, column: Column, among: np.ndarray) -> np.ndarray:
    """The rows that give their owner its first value or a new one, by owner and time."""
    rows = np.flatnonzero(among & ~missing(column))
    rows = rows[sort_order(owners[rows], time[rows])]
    values = column.codes if isinstance(column, Labels) else column
    return rows[run_offsets(owners[rows], values[rows])[:-1]]


def _as_of(
    owners: np.ndarray, times: np.ndarray, asking: np.ndarray, moments: np.ndarray, or_first: bool
) -> np.ndarray:
    """An as-of join: for each of `asking`, its last row in the sorted `owners` and `times` before its moment.

    The result is -1 where there is none, or with `or_first` the owner's first row.
    """
    clock = np.unique(times)
    width = np.int64(len(clock) + 1)
    following = (owners * width + clock.searchsorted(times)).searchsorted(
        asking * width + clock.searchsorted(moments)
    )
    owners = np.append(owners, -2)
    first = np.where(owners[following] == asking, following, -1) if or_first else -1
    return np.where(owners[following - 1] == asking, following - 1, first)


def _gather(column: Column, places: np.ndarray) -> Column:
    """The values at `places`, where -1 gives a missing value."""
    if isinstance(column, Labels):
        return Labels(np.append(column.codes, np.int32(-1))[places], column.vocabulary)
    return np.append(column, column.dtype.type(np.nan if column.dtype.kind == "f" else NEVER))[places]


def missing(column: Column) -> np.ndarray:
    """Which rows have no value."""
    if isinstance(column, Labels):
        return column.codes < 0
    return np.isnan(column) if column.dtype.kind == "f" else column == NEVER


def _filled(column: Column | None, fallback: Column) -> Column:
    """`column`, with its missing values taken from `fallback`."""
    if column is None or missing(column).all():
        return fallback
    if isinstance(column, np.ndarray) and isinstance(fallback, np.ndarray):
        return np.where(missing(column), fallback, column)
    if isinstance(column, Labels) and isinstance(fallback, Labels) and missing(column).any():
        ours, theirs = column.vocabulary, fallback.vocabulary
        alike = ours.values.dtype == theirs.values.dtype
        both = Labels.encode(pl.concat([ours.values, theirs.values] if alike else [ours.names, theirs.names]))
        places = np.where(missing(column) & ~missing(fallback), fallback.codes + len(ours), column.codes)
        return _gather(both, places)
    return column
