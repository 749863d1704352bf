"""A store's events as a log."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from wearout.data.attributes import with_side_tables
from wearout.data.build import build_log, stack
from wearout.data.log import NEVER
from wearout.data.schema import kinds_of
from wearout.errors import InputError
from wearout.io.tables import log_frame, write_frames
from wearout.runtime.progress import task
from wearout.runtime.threads import row_spans
from wearout.serving.ingest import dated
from wearout.serving.state import layout, records
from wearout.serving.state.layout import Header, decode_attributes, decode_header, item_keys, user_keys
from wearout.serving.state.user_history import read_rows
from wearout.serving.stores.base import Store

_USERS_AT_ONCE, _ROWS_AT_ONCE = 128, 250_000
_TYPES = {"number": pl.Float32, "time": pl.Int64}


@dataclass
class Exported:
    events: int = 0
    first: int = NEVER
    last: int = layout.MIN_TIME

    def __str__(self) -> str:
        span = f", from {dated(self.first)} to {dated(self.last)}," if self.events else ""
        return f"{self.events:,} events{span}"


def export(store: Store, path: str | Path) -> Exported:
    """Write the stored events to a file, a part at a time."""
    written = Exported()

    def noted(frame: pl.DataFrame) -> pl.DataFrame:
        time = frame["timestamp"].to_physical().to_numpy()
        written.first, written.last = time.min(initial=written.first), time.max(initial=written.last)
        return frame

    frames = map(noted, stored_frames(store))
    first = next(frames)
    written.events = write_frames(chain([first], frames), first.schema, path)
    return written


def stored_frame(store: Store) -> pl.DataFrame:
    return pl.concat(stored_frames(store))


def stored_frames(store: Store) -> Iterator[pl.DataFrame]:
    """The events that have not expired, with the attributes given for their items and users.

    They come as one or more tables of whole users that `read_log` takes. The store may be in use meanwhile.
    """
    header = decode_header(store.read([layout.HEADER], patient=True)[0])
    if not header.identity:
        raise InputError(f"{store.name} holds no wearout store. Name the one that 'wearout serve' was given.")
    users = sorted(
        {key.removeprefix(layout.RECENT) for key in store.keys(layout.RECENT) if layout.ARCHIVE not in key}
    )
    raw, rows = [_frame(store, header, [])], 0
    with task("Reading the store", len(users)) as advance:
        for part in row_spans(len(users), _USERS_AT_ONCE):
            if rows >= _ROWS_AT_ONCE:
                yield _as_log(store, header, stack(raw))
                raw, rows = [], 0
            raw.append(_frame(store, header, users[part]))
            rows += len(raw[-1])
            advance(part.stop - part.start)
    yield _as_log(store, header, stack(raw))


def _as_log(store: Store, header: Header, raw: pl.DataFrame) -> pl.DataFrame:
    """Merged, and with the same columns whichever events it has."""
    log = build_log(raw, "clicks" if header.clicks_only and header.recorded else "rows", header.groups)
    items, users = log.item.vocabulary, log.user.vocabulary.names
    log = with_side_tables(
        log,
        _table(store, header, "item_id", items.names, item_keys(layout.ITEM, items.keys)),
        _table(store, header, "user_id", users, user_keys(layout.USER, users.to_list())),
        set(header.groups),
    )
    frame = log_frame(log).drop(["impression_id"] * (log.impression is None)).drop("shown", strict=False)
    return frame.with_columns(shown=log.shown) if log.has_non_clicks else frame


def _frame(store: Store, header: Header, users: list[bytes]) -> pl.DataFrame:
    """A typed frame of raw events, with a row for each copy that said something else."""
    rows = read_rows(partial(store.read, patient=True), users, len(header.groups))
    rows = rows.take(np.flatnonzero(rows.records.alive(header.horizon)))
    lines = records.join_texts(rows.texts.tolist())
    if records.VARIANTS in lines:
        copies = [text.count(records.VARIANTS) + 1 for text in rows.texts]
        rows, lines = (
            rows.take(np.repeat(np.arange(len(rows)), copies)),
            lines.replace(records.VARIANTS, b"\n"),
        )

    events, names = rows.records, records.text_columns(header.further)
    texts = dict(zip(names, zip_longest(*msgspec.json.Decoder().decode_lines(lines)), strict=False))
    columns = {
        name: texts.get(name, [None] * len(rows)) for name in names if name in {"item_id", *header.recorded}
    }
    frame = _typed(columns, header).with_columns(
        user_id=pl.Series([user.decode() for user in users], dtype=pl.String).gather(rows.owner),
        timestamp=pl.Series(events[records.TIME]),
        click_time=pl.Series(events[records.OWN_CLICK_TIME]),
        shown=pl.Series(events.shown),
        history=pl.Series(events.history),
        position=pl.Series(events.position, nan_to_null=True),
    )
    return frame if "position" in header.recorded else frame.drop("position")


def _table(store: Store, header: Header, key: str, ids: pl.Series, keys: list[bytes]) -> pl.DataFrame | None:
    names = sorted(header.of_items if key == "item_id" else header.of_users)
    if not names:
        return None
    parts = (store.read(keys[part], patient=True) for part in row_spans(len(keys), 2048))
    rows = decode_attributes(chain.from_iterable(parts))
    return _typed({name: [row.get(name) for row in rows] for name in names}, header).with_columns(
        ids.alias(key)
    )


def _typed(columns: Mapping[str, Sequence[Any]], header: Header) -> pl.DataFrame:
    kinds = kinds_of(header.further, *records.text_columns(()))
    return pl.DataFrame(
        [
            pl.Series(name, list(values), _TYPES.get(kinds[name], pl.String))
            for name, values in columns.items()
        ]
    )
