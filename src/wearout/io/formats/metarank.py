"""Metarank's events: JSON Lines of rankings, interactions, and the fields of items and users."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from wearout.errors import InputError
from wearout.io.formats.format import Format, expect
from wearout.io.options import ReadOptions
from wearout.io.sources.jsonlines import open_json_lines
from wearout.io.sources.table import FAULT, PLACE, Role, Table, frame_table
from wearout.io.sources.text import TextFile

_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("event", "id", "timestamp", "user", "session", "ranking", "item", "type"), pl.String),
    "items": pl.List(pl.Struct({"id": pl.String})),
    "fields": pl.List(pl.Struct({"name": pl.String, "value": pl.String})),
}
_COLUMNS = ("user_id", "item_id", "timestamp", "impression_id", "position", "event")
_EVENT = pl.col("event")


def _open(path: Path, options: ReadOptions) -> Table:
    file = TextFile.open(path, options.encoding)
    events = open_json_lines(file, _SCHEMA)
    described = open_json_lines(file, _SCHEMA, matching=r'"event"\s*:\s*"(item|user)"')

    def batches(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Only items' and users' `fields` are used, so the rankings need not be parsed for them."""
        return (described if "fields" in names else events).batches(names)

    return replace(events, batches=batches)


def _events(batch: pl.DataFrame) -> pl.DataFrame:
    ranking = _EVENT == "ranking"
    return (
        batch.filter(~_EVENT.is_in(["item", "user"]).fill_null(False))
        .with_columns(items=pl.when(ranking).then("items"))
        .with_columns(position=pl.int_ranges(1, pl.col("items").list.len() + 1))
        .explode("items", "position")
        .with_columns(
            user_id=pl.coalesce("user", "session"),
            item_id=pl.when(ranking).then(pl.col("items").struct.field("id")).otherwise("item"),
            impression_id=pl.when(ranking).then("id").otherwise("ranking"),
            event=pl.when(_EVENT == "interaction").then("type").otherwise(_EVENT),
        )
    )


def _attributes(name: str, described: pl.DataFrame, owner: str, role: Role) -> list[Table]:
    """A table of the newest value of each field."""
    time = pl.col("timestamp")
    fields = (
        described.filter(owner == _EVENT)
        .select("fields", time, pl.col(owner).alias(PLACE))
        .explode("fields")
        .unnest("fields")
        .drop_nulls([PLACE, "name"])
        .filter(~pl.col("name").is_in([f"{owner}_id", PLACE]))
        .sort(time.cast(pl.Float64, strict=False), time, "value")
    )
    if fields.is_empty():
        return []
    wide = fields.pivot("name", index=PLACE, values="value", aggregate_function="last", sort_columns=True)
    return [replace(frame_table(name, wide.rename({PLACE: f"{owner}_id"})), role=role, textual=True)]


def _reshape(tables: list[Table], options: ReadOptions) -> list[Table]:
    names = ["event", "timestamp", "item", "user", "fields"]
    described = [pl.DataFrame(schema={name: _SCHEMA[name] for name in names})]
    for table in tables:
        expect(table, list(_SCHEMA), "metarank")
        for batch in table.batches(names):
            if FAULT in batch.columns and not options.skip_bad_rows:
                place, fault = batch.select(PLACE, FAULT).drop_nulls().row(0)
                raise InputError(f"{table.where(place)}: {fault}.")
            described.append(batch.select(names))
    owners, name = pl.concat(described), f"{tables[0].name} (its fields)"
    return [
        *(
            table.derived(_COLUMNS, [name for name in _SCHEMA if name != "fields"], _events)
            for table in tables
        ),
        *_attributes(name, owners, "item", "items"),
        *_attributes(name, owners, "user", "users"),
    ]


FORMAT = Format(
    logs=("*.jsonl*", "*.json", "*.json.gz"),
    columns={"category": ["category", "genres"]},
    shown_events=("ranking",),
    open=_open,
    reshape=_reshape,
)
