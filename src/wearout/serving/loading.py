"""Loading logs and tables of attributes into a store, from files or frames."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import polars as pl
from xxhash import xxh3_128

from wearout.data.build import with_outcome_events
from wearout.data.labels import Labels
from wearout.data.log import DAY, NEVER, Log, run_offsets
from wearout.data.schema import (
    ITEM_ATTRIBUTES,
    SCHEMA,
    USER_ATTRIBUTES,
    ExtraColumns,
    Kind,
    kinds_of,
)
from wearout.errors import InputError
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.budget import Budget
from wearout.execution.local.workspace import Source, Workspace
from wearout.execution.options import Resources
from wearout.io.columns import candidates_for
from wearout.io.opening import open_log, open_side
from wearout.io.options import ReadOptions
from wearout.io.side_tables import KEYS, Side, read_identities, side_table, unit_embeddings
from wearout.io.sources.listing import DATA_FILES, find_files
from wearout.io.sources.table import Table
from wearout.runtime.progress import notes, task
from wearout.serving.ingest import by_id, in_future, is_in_future
from wearout.serving.log_encoder import LogEncoder, derived_columns, plain_values
from wearout.serving.state.event_clock import QUORUM
from wearout.serving.state.layout import Needs
from wearout.serving.state.records import Incoming
from wearout.serving.state.state import State

_EVENTS_AT_ONCE, _TABLE_ROWS_AT_ONCE = 200_000, 20_000
_MOST_FUTURE_SHARE = 0.01
_BYTES_PER_ROW = 150
"""What loading needs for each row of a log in memory, for sorting it and for the fold of its counts."""
_MEMORY_PER_FOLDED_BYTE, _MOST_FOLD_BYTES = 8, 512 << 20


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


@contextmanager
def read_for(state: State, source: Any, options: ReadOptions, resources: Resources) -> Iterator[BucketedLog]:
    """Read a log, with those of the store's extra columns that it has. A large one is kept on disk."""
    if isinstance(source, Log):
        yield BucketedLog.whole(with_outcome_events(source))
        return
    tables = []
    if state.header.extra_columns:
        tables = open_log(source, options)
        for side in KEYS:
            if (given := getattr(options, side)) is not None:
                tables += open_side(given, side, options)
    options = _with_extra_columns(options, state.header.extra_columns, tables)
    with closing(Workspace(resources)) as workspace:
        yield workspace.read(_BYTES_PER_ROW, Source(source, options, "history", for_store=True))[0]


def load_log(state: State, log: BucketedLog, budget: Budget) -> tuple[int, int]:
    """Store a log and its side tables, in several commits. Returns the events accepted, and those ignored."""
    outline = log.outline
    all_rows, slate_times = _survey(log.buckets)
    _load_side_tables(state, outline)
    encoder = LogEncoder(outline, state.header.extra_columns)
    offered = 0

    with task("Storing events", all_rows) as advance:

        def parts() -> Iterator[Incoming]:
            nonlocal offered
            for bucket in log.buckets:
                if (ahead := _is_ahead(bucket)).any():
                    bucket = bucket.take(~ahead)
                for part in encoder.parts(bucket, _EVENTS_AT_ONCE):
                    yield part
                    offered += len(part)
                    advance(len(part))

        fold_bytes = min(budget.room // _MEMORY_PER_FOLDED_BYTE, _MOST_FOLD_BYTES)
        ignored = state.add_log(parts(), slate_times, fold_bytes)
    return offered - ignored, all_rows - offered + ignored


def _load_side_tables(state: State, log: Log) -> None:
    """Have the store accept a log's columns, and store its links, embeddings and attributes."""
    extra_columns: dict[str, Kind] = {name: "label" for name in log.by if name not in SCHEMA}
    for name, column in log.features.items():
        extra_columns[name] = _feature_kind(state, name, is_numeric=not isinstance(column, Labels))
    extra_columns |= {name: "group" for name in log.groups if name not in derived_columns(log)}
    state.require(Needs(0, extra_columns | dict.fromkeys(log.outcomes, "outcome")))
    if log.identities is not None:
        state.link(log.identities.rows(), skip_deleted=True)
    if log.embeddings is not None:
        state.put_embeddings(
            log.embeddings.items.names.to_list(), log.embeddings.vectors, skip_unchanged=True
        )
    _put_table(state, "items", log.item_table, skip_unchanged=True)
    _put_table(state, "users", log.user_table, skip_unchanged=True)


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
    if (links := read_identities(source, options)) is None:
        raise InputError("Links are rows with anonymous_id and user_id, a table of them, or files; not None.")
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
        columns = {series.name: plain_values(series, kinds[series.name]) for series in part}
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


def _survey(buckets: Iterable[Log]) -> tuple[int, np.ndarray]:
    """A log's number of rows, and as many of its slates' times as the store's clock needs.

    A few events that are dated in the future are reported. Many mean a wrong unit, and are refused.
    """
    rows, rows_ahead, fault, slate_times = 0, 0, "", []
    for log in buckets:
        is_ahead = _is_ahead(log)
        rows, rows_ahead = rows + len(log), rows_ahead + int(np.count_nonzero(is_ahead))
        if not fault and is_ahead.any():
            first = log.take(np.flatnonzero(is_ahead)[:1])
            user, item = (labels.decode().item() for labels in (first.user, first.item))
            fault = f"The event of user '{user}' and item '{item}': {in_future(_last_times(first)[0])}"
        users, times = log.user.codes[~is_ahead], log.time[~is_ahead]
        days, slates = np.unique(times[run_offsets(users, times)[:-1]] // DAY, return_counts=True)
        slate_times.append((days * DAY).repeat(np.minimum(slates, QUORUM)))
    if rows_ahead:
        if rows_ahead == rows or rows_ahead > max(1, _MOST_FUTURE_SHARE * rows):
            raise InputError(fault)
        notes.warning(f"Left out {rows_ahead:,} events that are dated in the future. {fault}")
    return rows, np.concatenate(slate_times)


def _is_ahead(log: Log) -> np.ndarray:
    return is_in_future(_last_times(log))


def _last_times(log: Log) -> np.ndarray:
    return np.where(log.click_time == NEVER, log.time, log.click_time)
