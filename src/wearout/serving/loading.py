"""Logs and side tables, in files or in memory, into a store."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from wearout.data.attributes import columns_of
from wearout.data.labels import Labels
from wearout.data.log import NEVER, Log
from wearout.data.schema import ITEM_ATTRIBUTES, USER_ATTRIBUTES, kinds_of
from wearout.errors import InputError
from wearout.io.columns import candidates_for
from wearout.io.opening import open_log, open_side
from wearout.io.options import ReadOptions
from wearout.io.read import read_history
from wearout.io.side_tables import Side, read_side_table
from wearout.io.sources.table import Table
from wearout.runtime.progress import task
from wearout.runtime.threads import row_spans
from wearout.serving.ingest import by_id, first_in_future, in_future
from wearout.serving.state.layout import CELLS, Further, Needs, Role, item_keys
from wearout.serving.state.records import Incoming
from wearout.serving.state.state import State

_ROWS_AT_ONCE = 20_000
_EVENTS_WORTH_COMPACTING = 64


def read_for(state: State, source: Any, options: ReadOptions) -> Log:
    """Read a log, with those of the store's further columns that it has."""
    if state.header.further and not isinstance(source, Log):
        tables = open_log(source, options)
        for side in ("items", "users"):
            if (given := getattr(options, side)) is not None:
                tables += open_side(given, side, options)
        options = _with_further(options, state.header.further, tables)
    return read_history(source, options)


def load_log(state: State, log: Log) -> int:
    """Store a log and its side tables, in several transactions. Returns how many events had expired."""
    _check_log(log)
    further = _further_of(log, state)
    state.require(Needs(0, further))
    _put_table(state, "items", log.item_table)
    _put_table(state, "users", log.user_table)
    ignored, is_bulk = 0, len(log) > _ROWS_AT_ONCE
    with task("Storing events", len(log)) as advance:
        for part in _log_parts(log, tuple(further.items()), state.store.bulk_rows):
            ignored += state.add_each([part], bulk=is_bulk)[0]
            advance(len(part.time))
        if is_bulk:
            busy = np.flatnonzero(np.bincount(log.item.codes) >= _EVENTS_WORTH_COMPACTING)
            state.compact(item_keys(CELLS, log.item.vocabulary.keys[busy]))
    return ignored


def load_table(state: State, side: Side, source: Any, options: ReadOptions) -> int:
    """Store the attributes of items or users. Returns their number."""
    options = _with_further(options, state.header.further, open_side(source, side, options))
    table = read_side_table(source, side, options)
    if table is not None:
        features = [series for series in table if series.name in options.features]
        state.require(Needs(0, {one.name: _role(one.name, one.dtype.is_float(), state) for one in features}))
    return _put_table(state, side, table)


def _put_table(state: State, side: Side, table: pl.DataFrame | None) -> int:
    if table is None:
        return 0
    for part in _table_parts(table, f"{side[:-1]}_id", state.header.further):
        state.put(side, part)
    return len(table)


def _with_further(options: ReadOptions, further: Further, tables: Sequence[Table]) -> ReadOptions:
    """The options, with those of the store's further columns that the tables have, each in its role."""
    present = {
        name: role
        for name, role in further
        if any(candidates_for(name, table.columns, options.columns, {}) for table in tables)
    }
    unnamed = [name for name in present if name not in (*options.groups, *options.features)]
    return replace(
        options,
        groups=(*options.groups, *(name for name in unnamed if present[name] == "group")),
        features=(*options.features, *(name for name in unnamed if present[name] != "group")),
        label_features=(*options.label_features, *(name for name in present if present[name] == "label")),
    )


def _further_of(log: Log, state: State) -> dict[str, Role]:
    further: dict[str, Role] = dict.fromkeys(log.groups, "group")
    for name, column in log.features.items():
        further[name] = _role(name, not isinstance(column, Labels), state)
    return further


def _role(feature: str, is_numeric: bool, state: State) -> Role:
    """In a `Log` that was read without the store, labels may have been taken for numbers."""
    return "number" if is_numeric and (feature, "label") not in state.header.further else "label"


def _table_parts(table: pl.DataFrame, key: str, further: Further) -> Iterator[dict[str, dict[str, Any]]]:
    """A side table's rows, as `by_id` gives them."""
    kinds = kinds_of(further, key, *ITEM_ATTRIBUTES, *USER_ATTRIBUTES)
    for part in table.select(name for name in table.columns if name in kinds).iter_slices(_ROWS_AT_ONCE):
        yield by_id({series.name: _values(series, kinds[series.name]) for series in part}, key)


def _check_log(log: Log) -> None:
    """Refuse a log, before any of it is stored."""
    for column in (log.time, log.click_time):
        if (row := first_in_future(column)) is not None:
            user, item = (labels[row : row + 1].decode().item() for labels in (log.user, log.item))
            raise InputError(f"The event of user '{user}' and item '{item}': {in_future(column[row])}")


def _log_parts(log: Log, further: Further, size: int) -> Iterator[Incoming]:
    """A log's events, without what was joined from its side tables, so that a later table still applies."""
    own = {"item_id": log.item, **columns_of(log)}
    if log.impression is not None:
        own["impression_id"] = log.impression
    kinds = kinds_of(further, *(own.keys() - {*log.groups, *log.features}))
    for rows in row_spans(len(log), size):
        frame = pl.DataFrame(
            [_series(name, column[rows]) for name, column in {"user_id": log.user, **own}.items()]
        )
        for table, key in ((log.item_table, "item_id"), (log.user_table, "user_id")):
            if table is not None:
                joined = frame.select(key).join(table, on=key, how="left", maintain_order="left")
                frame = frame.with_columns(
                    pl.when(pl.col(given.name).ne_missing(given.cast(frame[given.name].dtype))).then(
                        given.name
                    )
                    for given in joined.drop(key)
                    if given.name in own
                )
        given = [series for series in frame.drop("user_id") if series.null_count() < len(series)]
        yield Incoming(
            frame["user_id"].to_list(), log.time[rows], log.click_time[rows], log.shown[rows],
            {series.name: _values(series, kinds[series.name]) for series in given},
            clicks_only=not log.has_non_clicks, history="history" in log.reading.set_aside,
        )  # fmt: skip


def _series(name: str, column: np.ndarray | Labels) -> pl.Series:
    if isinstance(column, Labels):
        return column.decode(name).cast(pl.String)
    series = pl.Series(name, column, nan_to_null=True)
    return series.replace(NEVER, None) if name == "published" else series


def _values(series: pl.Series, kind: str) -> list[Any]:
    if kind == "number":  # By way of text, 0.1 stays 0.1 rather than 0.10000000149011612.
        return series.cast(pl.String).cast(pl.Float64).to_list()
    if kind == "label" and series.dtype.is_float():
        return series.cast(pl.String).str.strip_suffix(".0").to_list()
    return (series if kind == "time" else series.cast(pl.String)).to_list()
