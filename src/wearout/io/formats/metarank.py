"""Metarank's events: JSON Lines of rankings, interactions, and the fields of items and users."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import polars as pl

from wearout.errors import InputError
from wearout.io.formats.format import Format, expect
from wearout.io.options import ReadOptions
from wearout.io.sources.jsonlines import open_json_lines
from wearout.io.sources.table import ASIDE, FAULT, PLACE, Role, Table, frame_table

_FIELDS = pl.List(pl.Struct({"name": pl.String, "value": pl.String}))
_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("event", "id", "timestamp", "user", "session", "ranking", "item", "type"), pl.String),
    "items": pl.List(
        pl.Struct({"id": pl.String, "relevancy": pl.String, "label": pl.String, "fields": _FIELDS})
    ),
    "fields": _FIELDS,
}
_COLUMNS = ("user_id", "item_id", "timestamp", "impression_id", "position", "event")
_EVENT = pl.col("event").replace("metadata", "item")
"""Early versions called an item's event `metadata`."""
_IS_RANKING = _EVENT.eq_missing("ranking")
_DESCRIBES = _EVENT.is_in(["item", "user"]).fill_null(False)
_RANKED = pl.col("items").struct
_NAMED_RELEVANCY = pl.element().filter(pl.element().struct["name"] == "relevancy").struct["value"]
_RELEVANCY = pl.coalesce(_RANKED["relevancy"], _RANKED["fields"].list.eval(_NAMED_RELEVANCY).list.first())
_RANKING_USER = pl.coalesce("user", "session", "id")
"""A ranking that names no user or session is a visitor of its own."""


def _events(users: pl.DataFrame, batch: pl.DataFrame) -> pl.DataFrame:
    """A row for each item of a ranking, and for each interaction, which belongs to its ranking's user."""
    user = pl.when(_IS_RANKING).then(_RANKING_USER).otherwise(pl.coalesce("ranking_user", "user", "session"))
    is_lost = user.is_null() & (_EVENT == "interaction")
    return (
        batch.filter(~_DESCRIBES)
        .join(users, on="ranking", how="left", maintain_order="left")
        .with_columns(items=pl.when(_IS_RANKING).then("items"))
        .with_columns(position=pl.int_ranges(1, pl.col("items").list.len() + 1))
        .explode("items", "position")
        .with_columns(
            pl.when(is_lost).then(pl.lit("interactions with no user and no ranking")).alias(ASIDE),
            user_id=user,
            item_id=pl.when(_IS_RANKING).then(_RANKED["id"]).otherwise("item"),
            impression_id=pl.when(_IS_RANKING).then("id").otherwise("ranking"),
            event=pl.when(_EVENT == "interaction").then("type").otherwise(_EVENT),
            base_score=_RELEVANCY,
            clicked=(_RANKED["label"].cast(pl.Float64, strict=False) > 0).fill_null(False),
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
    """Read the files once for what spans them: attributes, each ranking's user, and which columns exist."""
    described, users, scores, has_labels = [], [], set[str](), False
    for table in tables:
        expect(table, list(_SCHEMA), "metarank")
        for batch in chain([pl.DataFrame(schema=_SCHEMA)], table.batches(list(_SCHEMA))):
            if FAULT in batch.columns and not options.skip_bad_rows:
                place, fault = batch.select(PLACE, FAULT).drop_nulls().row(0)
                raise InputError(f"{table.where(place)}: {fault}.")
            described.append(batch.filter(_DESCRIBES).select("event", "timestamp", "item", "user", "fields"))
            rankings = batch.filter(_IS_RANKING)
            users.append(rankings.select(ranking="id", ranking_user=_RANKING_USER))
            items = rankings.select("items").explode("items")
            scores.update(items.select(_RELEVANCY).to_series().drop_nulls().unique().head(2))
            has_labels |= items.select(_RANKED["label"]).to_series().count() > 0
    # An id that rankings of several users share says nothing of an interaction's user.
    owners = pl.concat(users).unique().unique("ranking", keep="none")
    # RankLens gives every item the relevancy 0, which is no score.
    columns = [*_COLUMNS, *(["base_score"] if len(scores) > 1 else []), *(["clicked"] if has_labels else [])]
    needs = [name for name in _SCHEMA if name != "fields"]
    fields, name = pl.concat(described), f"{tables[0].name} (its fields)"
    return [
        *(table.derived(columns, needs, partial(_events, owners)) for table in tables),
        *_attributes(name, fields, "item", "items"),
        *_attributes(name, fields, "user", "users"),
    ]


FORMAT = Format(
    logs=("*.json*",),
    columns={"category": ["category", "genres"]},
    shown_events=("ranking",),
    open=lambda file, options: open_json_lines(file, _SCHEMA),
    reshape=_reshape,
)
