"""Reading side tables, which hold the attributes of items or of users."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from wearout.data.build import stack
from wearout.data.schema import ITEM_ATTRIBUTES, USER_ATTRIBUTES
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


@dataclass(frozen=True)
class SideTable:
    frame: pl.DataFrame | None
    """As `Log.item_table` describes it."""
    mapping: dict[str, str]
    """Our name -> the table's, for the attributes."""
    notes: tuple[str, ...] = ()
    name: str = ""


def read_side_table(source: Any, side: Side, options: ReadOptions | None = None) -> pl.DataFrame | None:
    """Files or a table of attributes: a unique text `item_id` or `user_id`, and attributes under our names.

    Labels are text or integers, `published` is Int64 microseconds and numbers are Float32. None for no rows.
    """
    options = (options or ReadOptions()).checked()
    return side_table(open_side(source, side, options), side, options).frame


def side_table(tables: Sequence[Table], side: Side, options: ReadOptions) -> SideTable:
    """Read the opened tables of one side as one."""
    key, attributes = KEYS[side], ATTRIBUTES[side]
    preferred = find_format(options.format).columns
    mappings = {}
    for table in tables:
        if not table.columns:
            raise InputError(f"{table.name} is empty. Give a table of {side}, or leave --{side} out.")
        wanted = (key, *attributes, *options.groups, *options.features)
        has_key = candidates_for(key, table.columns, options.columns, preferred)
        chosen = (
            {**options.columns, key: "id"} if named(table.columns, "id") and not has_key else options.columns
        )
        mappings[table] = map_columns(table, wanted, [key], chosen, preferred)

    parser, frames = ColumnParser(mappings, options), []
    for table, mapping in mappings.items():
        for raw in table.batches(list(dict.fromkeys(mapping.values()))):
            typed, readable = parser.typed(table, parser.data_rows(table, raw), list(mapping), {key: True})
            frames.append(
                typed.filter(readable)
                .cast({key: pl.String})
                .cast({pl.selectors.categorical() | pl.selectors.enum(): pl.String})
            )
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
    frame = _one_row_each(stack(frames), key, tables[0].name) if frames else None
    return SideTable(frame, used, tuple(notes), tables[0].name if tables else "")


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
