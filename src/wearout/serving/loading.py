"""Loading logs and tables of attributes into a store, from files or frames."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import polars as pl
from xxhash import xxh3_128

from wearout.data.attributes import columns_of, has_own_similar
from wearout.data.build import with_outcome_events
from wearout.data.labels import Labels
from wearout.data.log import NEVER, Log, run_offsets
from wearout.data.schema import (
    ITEM_ATTRIBUTES,
    LABEL_KINDS,
    SCHEMA,
    SIMILAR,
    USER_ATTRIBUTES,
    ExtraColumns,
    Kind,
    kinds_of,
)
from wearout.errors import InputError
from wearout.io.columns import candidates_for
from wearout.io.opening import open_log, open_side
from wearout.io.options import ReadOptions
from wearout.io.read import read_for_store
from wearout.io.side_tables import KEYS, Side, read_identities, side_table, unit_embeddings
from wearout.io.sources.listing import DATA_FILES, find_files
from wearout.io.sources.table import Table
from wearout.runtime.progress import notes, task
from wearout.runtime.threads import row_spans
from wearout.serving.ingest import by_id, in_future, is_in_future
from wearout.serving.state.layout import Needs
from wearout.serving.state.records import Incoming
from wearout.serving.state.state import State

_EVENTS_AT_ONCE, _TABLE_ROWS_AT_ONCE = 200_000, 20_000
_MOST_FUTURE_SHARE = 0.01


class SourceFiles:
    """Remembers in a store which files were loaded to the end, so that a restart can skip them.

    Args:
        state: The store.
        role: What the files are: `history`, `items`, `users` or `identities`.
        source: Paths, folders or globs. Anything else, such as a frame or a pipe, is never skipped.
        options: How the files are read.
    """

    def __init__(self, state: State, role: str, source: Any, options: ReadOptions):
        self._state, self._role, self._content = state, role, _content_hash(source)
        self._options = replace(options, items=None, users=None, identities=None, similar_threshold=None)

    def _fingerprint(self) -> str:
        """It covers the store's extra columns, because a new one must be read from the files too."""
        described = (self._content, self._options, self._state.header.extra_columns)
        return xxh3_128(repr(described).encode()).hexdigest()

    @property
    def are_loaded(self) -> bool:
        return self._content is not None and self._state.header.loaded.get(self._role) == self._fingerprint()

    def mark_loaded(self) -> None:
        if self._content is not None and not self.are_loaded:
            mark = {self._role: self._fingerprint()}
            self._state.change_header(
                lambda header: msgspec.structs.replace(header, loaded=header.loaded | mark)
            )


def can_be_read_again(source: Any) -> bool:
    """Whether it is rows, a frame or files. A pipe is not, and reading it again could wait for ever."""
    parts = source if isinstance(source, list | tuple) else [source]
    return not any(isinstance(part, str | os.PathLike) for part in parts) or _content_hash(source) is not None


def _content_hash(source: Any) -> str | None:
    parts = source if isinstance(source, list | tuple) else [source]
    if not parts or not all(isinstance(part, str | os.PathLike) for part in parts):
        return None
    digest = xxh3_128()
    for found in dict.fromkeys(file.path for file in find_files(parts, DATA_FILES, required=False)):
        for path in sorted(found.glob("_delta_log/*.*")) if found.is_dir() else [found]:
            if not (path.is_file() and os.access(path, os.R_OK)):
                return None
            partitions = [name for name in path.parts if "=" in name]  # A folder's name may hold a column.
            digest.update(repr((partitions, path.stat().st_size)).encode())
            with path.open("rb") as opened:
                while block := opened.read(1 << 20):
                    digest.update(block)
    return digest.hexdigest()


def read_for(state: State, source: Any, options: ReadOptions) -> Log:
    """Read a log, including those of the store's extra columns that it has."""
    if isinstance(source, Log):
        return with_outcome_events(source)
    tables = []
    if state.header.extra_columns:
        tables = open_log(source, options)
        for side in KEYS:
            if (given := getattr(options, side)) is not None:
                tables += open_side(given, side, options)
    return read_for_store(source, _with_extra_columns(options, state.header.extra_columns, tables))


def load_log(state: State, log: Log) -> int:
    """Store a log and its side tables, in several commits. Returns how many events were ignored."""
    all_rows, log = len(log), _without_future_events(log)
    if log.embeddings is not None and not has_own_similar(log):
        log = replace(log, groups={name: log.groups[name] for name in log.groups if name != SIMILAR})
    extra_columns: dict[str, Kind] = {name: "label" for name in log.by if name not in SCHEMA}
    for name, column in log.features.items():
        extra_columns[name] = _feature_kind(state, name, is_numeric=not isinstance(column, Labels))
    extra_columns |= {**dict.fromkeys(log.groups, "group"), **dict.fromkeys(log.outcomes, "outcome")}
    state.require(Needs(0, extra_columns))
    if log.identities is not None:
        state.link(log.identities.rows(), skip_deleted=True)
    if log.embeddings is not None:
        state.put_embeddings(
            log.embeddings.items.names.to_list(), log.embeddings.vectors, skip_unchanged=True
        )
    _put_table(state, "items", log.item_table, skip_unchanged=True)
    _put_table(state, "users", log.user_table, skip_unchanged=True)

    with task("Storing events", len(log)) as advance:

        def parts() -> Iterator[Incoming]:
            for rows in row_spans(len(log), _EVENTS_AT_ONCE):
                yield _events_of(log, rows, tuple(extra_columns.items()))
                advance(rows.stop - rows.start)

        ignored = state.add_log(parts(), log.time[run_offsets(log.user.codes, log.time)[:-1]])
    return ignored + all_rows - len(log)


def load_table(state: State, side: Side, source: Any, options: ReadOptions, *, skip_unchanged: bool) -> int:
    """Store a table of items' or users' attributes, as `State.put` does. Returns its number of rows."""
    options = _with_extra_columns(options, state.header.extra_columns, open_side(source, side, options))
    read = side_table(open_side(source, side, options), side, options.checked())
    if (table := read.frame) is None:
        return 0
    if embeddings := unit_embeddings([read.vectors]):
        state.put_embeddings(embeddings[0].to_list(), embeddings[1], skip_unchanged=skip_unchanged)
    features = {
        name: _feature_kind(state, name, is_numeric=dtype.is_float())
        for name, dtype in table.schema.items()
        if name in options.features
    }
    state.require(Needs(0, features))
    _put_table(state, side, table, skip_unchanged=skip_unchanged)
    return len(table)


def load_identities(state: State, source: Any, options: ReadOptions, *, skip_deleted: bool) -> int:
    """Store a table of links between ids, as `State.link` does. Returns their number."""
    links = read_identities(source, options)
    assert links is not None
    with task("Linking ids"):
        state.link(links.rows(), skip_deleted=skip_deleted)
    return len(links)


def _put_table(state: State, side: Side, table: pl.DataFrame | None, *, skip_unchanged: bool) -> None:
    if table is None:
        return
    kinds = kinds_of(state.header.extra_columns, KEYS[side], *ITEM_ATTRIBUTES, *USER_ATTRIBUTES)
    for part in table.select(name for name in table.columns if name in kinds).iter_slices(
        _TABLE_ROWS_AT_ONCE
    ):
        columns = {series.name: _plain_values(series, kinds[series.name]) for series in part}
        state.put(side, by_id(columns, KEYS[side]), skip_unchanged=skip_unchanged)


def _with_extra_columns(options: ReadOptions, columns: ExtraColumns, tables: Sequence[Table]) -> ReadOptions:
    """The options, changed to read those of the store's extra columns that the tables have."""

    def has(name: str) -> bool:
        return any(candidates_for(name, table.columns, options.columns, {}) for table in tables)

    outcomes = [name for name, kind in columns if kind == "outcome" and (has(name) or has("event"))]
    present = {name: kind for name, kind in columns if kind != "outcome" and has(name)}
    unnamed = [name for name in present if name not in (*options.groups, *options.features)]
    return replace(
        options,
        groups=(*options.groups, *(name for name in unnamed if present[name] == "group")),
        features=(*options.features, *(name for name in unnamed if present[name] != "group")),
        label_features=(*options.label_features, *(name for name in present if present[name] == "label")),
        outcomes=(*options.outcomes, *outcomes),
    )


def _feature_kind(state: State, name: str, *, is_numeric: bool) -> Kind:
    """A label of the store stays a label, although a `Log` that was read apart may hold it as numbers."""
    return "number" if is_numeric and (name, "label") not in state.header.extra_columns else "label"


def _without_future_events(log: Log) -> Log:
    """Leave out a few events that are dated in the future. Many mean a wrong unit, and are refused."""
    last_time = np.where(log.click_time == NEVER, log.time, log.click_time)
    ahead = np.flatnonzero(is_in_future(last_time))
    if not len(ahead):
        return log
    user, item = (labels[ahead[:1]].decode().item() for labels in (log.user, log.item))
    fault = f"The event of user '{user}' and item '{item}': {in_future(last_time[ahead[0]])}"
    if len(ahead) == len(log) or len(ahead) > max(1, _MOST_FUTURE_SHARE * len(log)):
        raise InputError(fault)
    notes.warning(f"Left out {len(ahead):,} events that are dated in the future. {fault}")
    return log.take(~is_in_future(last_time))


def _events_of(log: Log, rows: slice, extra_columns: ExtraColumns) -> Incoming:
    """Some rows of a log, without the values joined from its side tables, so that a later table applies."""
    columns = {"user_id": log.user, "item_id": log.item, **columns_of(log)}
    if log.impression is not None:
        columns["impression_id"] = log.impression
    frame = pl.DataFrame([_series(name, column[rows]) for name, column in columns.items()])
    for table, key in ((log.item_table, "item_id"), (log.user_table, "user_id")):
        if table is not None:
            joined = frame.select(key).join(table, on=key, how="left", maintain_order="left")
            frame = frame.with_columns(
                pl.when(pl.col(given.name).ne_missing(given.cast(frame[given.name].dtype))).then(given.name)
                for given in joined.drop(key)
                if given.name in columns
            )
    kinds = kinds_of(extra_columns, *SCHEMA)
    present = [series for series in frame.drop("user_id") if series.count() or series.name == "item_id"]
    return Incoming(
        user=frame["user_id"].to_list(),
        time=log.time[rows],
        click_time=log.click_time[rows],
        shown=log.shown[rows],
        columns={series.name: _plain_values(series, kinds[series.name]) for series in present},
        clicks_only=not log.has_non_clicks,
        history="history" in log.reading.set_aside,
        viewed=None if log.viewed is None else log.viewed[rows],
    )


def _series(name: str, column: np.ndarray | Labels) -> pl.Series:
    if isinstance(column, Labels):
        return column.decode(name).cast(pl.String)
    series = pl.Series(name, column, nan_to_null=True)
    return series.replace(NEVER, None) if series.dtype == pl.Int64 else series


def _plain_values(series: pl.Series, kind: Kind) -> list[Any]:
    """A column as a request gives it: floats, microseconds or text, and None where missing."""
    if kind == "label" and series.dtype.is_float():
        return series.cast(pl.String).str.strip_suffix(".0").to_list()
    return (series if kind not in LABEL_KINDS else series.cast(pl.String)).to_list()
