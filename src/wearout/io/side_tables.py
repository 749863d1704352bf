"""Reading side tables: the attributes of items or of users, and the links between a person's ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import polars as pl

from wearout.data.build import stack
from wearout.data.identities import as_people
from wearout.data.schema import ITEM_ATTRIBUTES, USER_ATTRIBUTES
from wearout.data.similar.embeddings import unit_vectors
from wearout.errors import InputError
from wearout.io.column_parser import ColumnParser
from wearout.io.columns import candidates_for, map_columns, named
from wearout.io.formats import find_format
from wearout.io.opening import open_side
from wearout.io.options import ReadOptions
from wearout.io.sources.table import Table, listed, quoted

Side = Literal["items", "users"]
KEYS: dict[Side, str] = {"items": "item_id", "users": "user_id"}
ATTRIBUTES = {"items": ITEM_ATTRIBUTES, "users": USER_ATTRIBUTES}
_ANONYMOUS_NAMES = ("anonymous_id", "anon_id", "previous_id", "user_pseudo_id", "device_id", "cookie_id")


@dataclass(frozen=True)
class SideTable:
    frame: pl.DataFrame | None
    """As `Log.item_table` describes it, with the types of `data.build`. None if there are no rows."""
    mapping: dict[str, str]
    """Our name -> the table's, for the attributes."""
    notes: tuple[str, ...] = ()
    name: str = ""
    vectors: pl.DataFrame | None = None
    """`item_id` and `embedding`, an array of Float32, for the items that have one."""

    def for_people(self, people: pl.DataFrame | None) -> "SideTable":
        """A table of users with one row a person. The rows of anonymous ids fill gaps in the person's own."""
        if self.frame is None or people is None:
            return self
        person = as_people(self.frame["user_id"], people)
        own_first = self.frame.with_columns(person).sort(person != self.frame["user_id"], maintain_order=True)
        return replace(
            self, frame=own_first.group_by("user_id").agg(pl.all().drop_nulls().first()).sort("user_id")
        )


def side_table(tables: Sequence[Table], side: Side, options: ReadOptions) -> SideTable:
    """Read the opened tables of one side as one."""
    key, attributes = KEYS[side], ATTRIBUTES[side]
    preferred = find_format(options.format).columns
    mappings = {}
    for table in tables:
        if not table.columns:
            raise InputError(f"{table.name} is empty. Give a table of {side}, or leave --{side} out.")
        wanted = (key, *attributes, *(["embedding"] if side == "items" else []), *options.extra_inputs)
        has_key = candidates_for(key, table.columns, options.columns, preferred)
        chosen = (
            {**options.columns, key: "id"} if named(table.columns, "id") and not has_key else options.columns
        )
        mappings[table] = map_columns(table, wanted, [key], chosen, preferred)

    parser = ColumnParser(mappings, options)
    frames = [frame.cast({key: pl.String}) for frame in _typed_frames(parser, mappings, required=[key])]
    notes = [note for table in tables for note in table.notes]
    if parser.tally.first_fault:
        count, example = parser.tally.set_aside.total(), parser.tally.first_fault
        notes.append(f"Set aside {count:,} rows of {side}, such as {example}.")
    used = {ours: theirs for mapping in mappings.values() for ours, theirs in mapping.items() if ours != key}
    if tables and not used:
        notes.append(
            f"Nothing is taken from {tables[0].name}, which has {listed(tables[0].columns)}. "
            f"Name a column, as in --column {attributes[0]}=NAME."
        )
    name = tables[0].name if tables else ""
    if not frames:
        return SideTable(None, used, tuple(notes), name)
    frame, vectors = stack(frames), None
    if frame.schema.get("embedding") == pl.List:
        frame, vectors = frame.drop("embedding"), _one_vector_each(frame, name)
    return SideTable(_one_row_each(frame, key, name), used, tuple(notes), name, vectors)


def vectors_in_rows(tables: Sequence[Table], options: ReadOptions) -> pl.DataFrame | None:
    """Like `SideTable.vectors`, from the rows of candidates or a log, which may repeat an item."""
    preferred, wanted = find_format(options.format).columns, ("item_id", "embedding")
    mappings = {table: map_columns(table, wanted, (), options.columns, preferred) for table in tables}
    mappings = {table: mapping for table, mapping in mappings.items() if len(mapping) == len(wanted)}
    typed = _typed_frames(ColumnParser(mappings, options), mappings, required=())
    frames = [frame.drop_nulls().unique().cast({"item_id": pl.String}) for frame in typed]
    return _one_vector_each(stack(frames), tables[0].name) if frames else None


def unit_embeddings(vectors: Sequence[pl.DataFrame | None]) -> tuple[pl.Series, np.ndarray] | None:
    """The ids and unit vectors in some `SideTable.vectors`. Where several have an item, the first counts."""
    given = [frame.cast({"embedding": pl.List(pl.Float32)}) for frame in vectors if frame is not None]
    frame = _one_vector_each(pl.concat(given).unique("item_id", keep="first"), "The input") if given else None
    return None if frame is None else (frame["item_id"], unit_vectors(frame["embedding"].to_numpy()))


def read_identities(source: Any, options: ReadOptions) -> pl.DataFrame | None:
    """The distinct links in `--identities`: `anonymous_id` and `user_id`, as text. Half a link is skipped."""
    if source is None:
        return None
    names, mappings = ("anonymous_id", "user_id"), {}
    for table in open_side(source, "identities", options):
        # `--column user_id=...` describes the log, where it may well name the anonymous id.
        chosen = {name: options.columns[name] for name in names if name in options.columns}
        if named(table.columns, "user_id"):
            chosen.pop("user_id", None)
        mappings[table] = map_columns(table, names, names, chosen, {"anonymous_id": _ANONYMOUS_NAMES})
        if len(set(mappings[table].values())) < len(names):
            raise InputError(f"{table.name} needs two columns: anonymous_id and user_id.")
    frames = _typed_frames(ColumnParser(mappings, options), mappings, required=())
    empty = pl.DataFrame(schema=dict.fromkeys(names, pl.String))
    return pl.concat([empty, *(frame.cast(pl.String) for frame in frames)]).drop_nulls().unique().sort(names)


def _typed_frames(
    parser: ColumnParser, mappings: Mapping[Table, Mapping[str, str]], required: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """The readable rows of each batch of the tables, with plain text in place of categories."""
    for table, mapping in mappings.items():
        for raw in table.batches(list(dict.fromkeys(mapping.values()))):
            needed = dict.fromkeys(required, True)
            typed, readable = parser.typed(table, parser.data_rows(table, raw), list(mapping), needed)
            yield typed.filter(readable).cast({pl.selectors.categorical() | pl.selectors.enum(): pl.String})


def _one_vector_each(frame: pl.DataFrame, name: str) -> pl.DataFrame | None:
    """Refuse embeddings of different widths, and an item that has several."""
    frame = frame.select("item_id", "embedding").drop_nulls()
    if frame.is_empty():
        return None
    widths = frame["embedding"].list.len()
    if len(odd := (widths != widths[0]).arg_true()):
        raise InputError(
            f"{name} gives item {quoted(frame['item_id'][0])} an embedding of {widths[0]} numbers, and item "
            f"{quoted(frame['item_id'][odd[0]])} one of {widths[odd[0]]}. Make them all with one model."
        )
    if frame["item_id"].is_duplicated().any():
        frame = frame.unique()
        if len(repeated := frame.filter(pl.col("item_id").is_duplicated())):
            item = quoted(repeated["item_id"].min())
            raise InputError(f"{name} gives item_id {item} more than one embedding. Keep one for each.")
    return frame.with_columns(pl.col("embedding").list.to_array(widths[0]))


def _one_row_each(frame: pl.DataFrame, key: str, name: str) -> pl.DataFrame:
    """Combine the rows of each id, and refuse any that contradict each other."""
    if frame[key].n_unique() < len(frame):
        known = frame.group_by(key).agg(pl.all().drop_nulls().unique().sort()).sort(key)
        for column in known.drop(key):
            if len(rows := (column.list.len() > 1).arg_true()):
                raise InputError(
                    f"{name} gives {key} {quoted(known[key][rows[0]])} more than one {column.name}: "
                    f"{listed(column[rows[0]].to_list())}. Keep one row for each."
                )
        frame = pl.DataFrame([known[key], *(column.list.first() for column in known.drop(key))])
    return frame.sort(key)
