"""Reading a store's events back as a log: all of them for `wearout export`, or those of recent users."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from wearout.data.attributes import columns_of, with_side_tables, with_similar
from wearout.data.build import build_log, stack, with_outcome_events
from wearout.data.labels import NO_KEY, Labels
from wearout.data.log import NEVER, Layout, Log
from wearout.data.schema import LABEL_KINDS, SCHEMA, SIMILAR, Kind, kinds_of
from wearout.data.similar.embeddings import Embeddings
from wearout.errors import InputError
from wearout.features.sweep import MAX_EVENTS
from wearout.io.tables import check_table_path, log_frame, stream_frames
from wearout.runtime.outputs import new_file
from wearout.runtime.progress import task
from wearout.runtime.threads import row_spans
from wearout.serving.ingest import dated
from wearout.serving.migration import in_current_format
from wearout.serving.state import layout, records
from wearout.serving.state.embeddings import batched_items, decode_embeddings_header, read_embeddings
from wearout.serving.state.identities import attributes_of_person
from wearout.serving.state.layout import Header, decode_attributes, decode_header, item_keys, user_key
from wearout.serving.state.state import batched
from wearout.serving.state.user_history import (
    EventPage,
    UserRecord,
    decode_labels,
    decode_user,
    page_key,
    page_records,
    read_pages,
)
from wearout.serving.stores.base import Conflict, Store, retrying

_USERS_AT_ONCE, _ROWS_AT_ONCE, _KEYS_AT_ONCE = 256, 250_000, 2048
_MOST_USERS_LOOKED_AT = 100_000
_TYPES: dict[str, Any] = {"number": pl.Float32, "outcome": pl.Float32, "time": pl.Int64, "flag": pl.Boolean}
_EMBEDDINGS = pl.Schema({"item_id": pl.String(), "embedding": pl.List(pl.Float32)})


@dataclass
class Exported:
    """How many events an export holds, and the times of the first and the last."""

    events: int = 0
    first: int = NEVER
    last: int = layout.MIN_TIME
    embeddings: Path | None = None
    """The file of the items' embeddings, if the store has any."""

    def __str__(self) -> str:
        span = f", from {dated(self.first)} to {dated(self.last)}," if self.events else ""
        return f"{self.events:,} events{span}"


def export(store: Store, path: str | Path) -> Exported:
    """Write the stored events to a Parquet or CSV file that only its owner can read, a part at a time.

    Any embeddings go to a table of items beside it: `events.embeddings.parquet` for `events.parquet`.
    """
    check_table_path(path)
    written = Exported()

    def noted(frame: pl.DataFrame) -> pl.DataFrame:
        time = frame["timestamp"].to_physical().to_numpy()
        written.first, written.last = time.min(initial=written.first), time.max(initial=written.last)
        return frame

    with in_current_format(store) as current:
        frames = map(noted, stored_frames(current))
        first = next(frames)
        written.events = _write_privately(chain([first], frames), first.schema, path)
        if batches := decode_embeddings_header(current.read([layout.EMBEDDINGS], patient=True)[0]).batches:
            written.embeddings = Path(re.sub(r"(?i)\.(parquet|csv|csv\.gz)$", r".embeddings\g<0>", str(path)))
            read = partial(current.read, patient=True)
            parts = read_embeddings(read, batched_items(read, range(batches)))
            tables = (
                pl.DataFrame({"item_id": ids, "embedding": vectors}).cast(_EMBEDDINGS)
                for ids, vectors in parts
            )
            _write_privately(tables, _EMBEDDINGS, written.embeddings)
    return written


def _write_privately(frames: Iterable[pl.DataFrame], schema: pl.Schema, path: str | Path) -> int:
    with new_file(path) as draft, open(draft, "wb", opener=partial(os.open, mode=0o600)) as file:
        return stream_frames(frames, schema, file, str(path).lower())


def stored_frame(store: Store) -> pl.DataFrame:
    return pl.concat(stored_frames(store))


def stored_frames(store: Store) -> Iterator[pl.DataFrame]:
    """The events that have not expired, with the attributes given for their items and users.

    They come as one or more tables of whole users, all with the same columns, which `read_log` takes. The
    store may be in use meanwhile.
    """
    header = _read_header(store)
    keys = sorted(set(store.keys(layout.USER)))
    with task("Reading the store", len(keys)) as advance:
        raw, rows = [_raw_events(store, header, [])], 0
        for span in row_spans(len(keys), _USERS_AT_ONCE):
            if rows >= _ROWS_AT_ONCE:
                yield _as_frame(_as_log(store, header, raw, all_outcomes=not header.clicks_only))
                raw, rows = [], 0
            raw.append(_raw_events(store, header, keys[span]))
            rows += len(raw[-1])
            advance(span.stop - span.start)
    yield _as_frame(_as_log(store, header, raw, all_outcomes=not header.clicks_only))


def recent_log(store: Store, max_events: int, similar_threshold: float | None = None) -> Log:
    """The whole histories of the most recently active users, with at most `max_events` events in all.

    In a large store they are chosen from a sample, because keys are hashes and only the first are looked at.
    A user with more events than a candidate can see, such as a bot, is left out.
    """
    header, activity = _read_header(store), {}
    for keys in batched(islice(store.keys(layout.USER), _MOST_USERS_LOOKED_AT), _KEYS_AT_ONCE):
        for key, user in zip(keys, map(decode_user, store.read(keys, patient=True)), strict=True):
            if 0 < user.size <= min(MAX_EVENTS, max_events):
                activity[key] = (user.newest_time, user.size)
    newest_first = sorted(activity, key=lambda key: (activity[key], key), reverse=True)
    count = np.cumsum([activity[key][1] for key in newest_first]).searchsorted(max_events, "right")
    parts = [[], *batched(newest_first[:count], _USERS_AT_ONCE)]
    log = _as_log(store, header, [_raw_events(store, header, keys) for keys in parts])
    # The store does not tell segments from other labels, so each label may serve as either.
    log = replace(
        log,
        by={
            name: own.first()
            for name, own in columns_of(log).items()
            if isinstance(own, Labels) and name not in SCHEMA
        },
    )
    if found := list(read_embeddings(partial(store.read, patient=True), log.item.vocabulary.keys)):
        ids = pl.Series([id_ for ids, _ in found for id_ in ids], dtype=pl.String)
        embeddings = Embeddings.of(ids, np.concatenate([vectors for _, vectors in found]), similar_threshold)
        log = replace(
            log if SIMILAR in log.groups else with_similar(log, embeddings.duplicates), embeddings=embeddings
        )
    return log


def _read_header(store: Store) -> Header:
    header = decode_header(store.read([layout.HEADER], patient=True)[0])
    if not header.identity:
        raise InputError(f"{store.name} holds no wearout store. Name the one that 'wearout serve' was given.")
    return header


def _read_histories(store: Store, keys: list[bytes]) -> list[tuple[UserRecord, list[EventPage]]]:
    """Each user's record and all of the user's pages, the tail last."""
    read = partial(store.read, patient=True)

    def attempt() -> list[tuple[UserRecord, list[EventPage]]]:
        users = list(map(decode_user, read(keys)))
        wanted = [page_key(key, page) for key, user in zip(keys, users, strict=True) for page in user.pages]
        pages = chain.from_iterable(read_pages(read, wanted[span]) for span in row_spans(len(wanted), 256))
        return [(user, [*islice(pages, len(user.pages)), user.tail]) for user in users]

    try:
        return attempt() if len(keys) > 1 else retrying(attempt)
    except Conflict:
        if len(keys) <= 1:
            raise
        half = len(keys) // 2  # Among fewer users, it is less likely that one is being written.
        return _read_histories(store, keys[:half]) + _read_histories(store, keys[half:])


def _raw_events(store: Store, header: Header, keys: list[bytes]) -> pl.DataFrame:
    """Some users' unmerged events, as a frame that `build_log` takes."""
    histories = _read_histories(store, keys)
    pages = [page for _, own in histories for page in own]
    events = page_records(pages, header.record_columns)
    owner = np.arange(len(histories)).repeat([user.size for user, _ in histories])
    alive = events.alive(header.horizon)
    events, owner = events.take(alive), owner[alive]

    label_keys, texts = decode_labels(b"".join(page.labels for page in pages))
    labels = pl.Series([*texts, None], dtype=pl.String)

    def series(name: str, kind: Kind) -> pl.Series:
        column = np.ascontiguousarray(events.column(name))
        if kind in LABEL_KINDS:
            places = label_keys.searchsorted(column)
            is_known = np.append(label_keys, NO_KEY)[places] == column
            return labels.gather(np.where(is_known, places, len(texts))).alias(name)
        values = pl.Series(name, column, nan_to_null=True)
        return values.replace(NEVER, None) if kind == "time" else values.cast(_TYPES[kind])

    kinds = {
        name: kind for name, kind in events.kinds().items() if name in {"item_id", *header.event_columns}
    }
    return pl.DataFrame([series(name, kind) for name, kind in kinds.items()]).with_columns(
        user_id=pl.Series([user.user_id for user, _ in histories], dtype=pl.String).gather(owner),
        timestamp=pl.Series(events[records.TIME]),
        click_time=pl.Series(events[records.OWN_CLICK_TIME]),
        shown=pl.Series(events.shown),
        history=pl.Series(events.history),
        **({"viewed": pl.Series(~events.unviewed)} if header.has_unviewed else {}),
    )


def _as_log(store: Store, header: Header, raw: list[pl.DataFrame], *, all_outcomes: bool = False) -> Log:
    """Merge raw events, and join the attributes that tables and PUTs gave."""
    kind: Layout = "clicks" if header.clicks_only and header.event_columns else "rows"
    log = build_log(stack(raw), kind, header.groups, outcomes=header.outcomes, all_outcomes=all_outcomes)
    items, users = log.item.vocabulary, log.user.vocabulary
    item_table = user_table = None
    if header.item_columns:
        stored = _read_all(store, item_keys(layout.ITEM, items.keys))
        rows = [decode_attributes(value).values for value in stored]
        item_table = _table(items.names.alias("item_id"), rows, header.item_columns, header)
    if header.user_columns:
        stored = _read_all(store, list(map(user_key, users.names)))
        rows = [
            attributes_of_person(decode_user(value), partial(store.read, patient=True)) for value in stored
        ]
        user_table = _table(users.names.alias("user_id"), rows, header.user_columns, header)
    return with_side_tables(log, item_table, user_table, set(header.groups))


def _as_frame(log: Log) -> pl.DataFrame:
    """The log as a table whose columns do not depend on which events it happens to have."""
    log = with_outcome_events(log)
    frame = log_frame(log).drop("shown", strict=False)
    if log.impression is None:
        frame = frame.drop("impression_id")
    return frame.with_columns(shown=log.shown) if log.has_non_clicks else frame


def _read_all(store: Store, keys: list[bytes]) -> Iterator[bytes | None]:
    for span in row_spans(len(keys), _KEYS_AT_ONCE):
        yield from store.read(keys[span], patient=True)


def _table(
    ids: pl.Series, rows: Sequence[dict[str, Any]], names: Iterable[str], header: Header
) -> pl.DataFrame:
    kinds = kinds_of(header.extra_columns, *SCHEMA)
    columns = [
        pl.Series(name, [row.get(name) for row in rows], _TYPES.get(kinds[name], pl.String))
        for name in sorted(names)
    ]
    return pl.DataFrame([*columns, ids])
