"""Nested fields by dotted name, in structs and in JSON text, and a row for each item of a list."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

import msgspec
import polars as pl

from wearout.data.scalars import NULL_IDS, TRUE
from wearout.io.sources.table import ASIDE, FAULT, Table
from wearout.io.values import as_text, null_unless

_ALTERNATIVES = "|"
_NOT_ONE_ID = r"""(?s)^(\{(\s*["']|[^{}]*,).*\}|\[\s*(["'{\[]|[0-9]+[\s,]).*\])$"""
"""An object or list, as JSON, Python or PostgreSQL writes it. `[2024] Hits` and a GUID in braces are ids."""


def roots_of(name: str, columns: Sequence[str]) -> dict[str, str]:
    """For each alternative in a name such as `a.b|c.d`, the column that it starts with."""
    roots = {}
    for path in name.split(_ALTERNATIVES) if name not in columns else ():
        if starts := [column for column in columns if f"{path}.".startswith(f"{column}.")]:
            roots[path] = max(starts, key=len)
    return roots


def with_nested_fields(tables: list[Table], names: Iterable[str]) -> list[Table]:
    """The tables, with a column for each of the dotted `names` that some row of some table has."""
    found = [name for name in dict.fromkeys(names) if any(_has_field(table, name) for table in tables)]
    return [
        _with_fields(table, [name for name in found if roots_of(name, table.columns)]) for table in tables
    ]


def _has_field(table: Table, name: str) -> bool:
    roots = roots_of(name, table.columns)
    batches = table.sample(list(dict.fromkeys(roots.values()))) if roots else ()
    parts = (part for batch in batches for part in batch.iter_slices(1000))
    fields = (_field(part, name, roots).drop_nulls() for part in parts)
    return any((field != "[]").any() if field.dtype == pl.String else len(field) for field in fields)


def _with_fields(table: Table, names: list[str]) -> Table:
    if not names:
        return table
    roots = {name: roots_of(name, table.columns) for name in names}

    def batches(wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        needs = [column for name in wanted for column in (roots[name].values() if name in roots else [name])]
        for batch in table.batches(list(dict.fromkeys(needs))):
            fields = [_field(batch, name, roots[name]) for name in wanted if name in roots]
            yield batch.hstack(fields)

    return replace(table, columns=[*table.columns, *names], batches=batches)


def _field(batch: pl.DataFrame, name: str, roots: dict[str, str]) -> pl.Series:
    """The values of a dotted name: of its alternatives, the first that a row has."""
    columns = [_descend(batch[root], path[len(root) :].split(".")[1:]) for path, root in roots.items()]
    if len(columns) == 1:
        return columns[0].alias(name)
    texts = [as_texts(column.to_list()) for column in columns]
    present = [null_unless(text, ~text.is_in(NULL_IDS)) for text in texts]
    return pl.select(pl.coalesce(*present, *texts).alias(name)).to_series()


def _descend(column: pl.Series, keys: list[str]) -> pl.Series:
    """Follow `keys` through structs, which keeps types. Below anything else, values come as text."""
    if not keys:
        return column
    kind = column.dtype
    if isinstance(kind, pl.Struct) and keys[0] in kind.to_schema():
        return _descend(pl.Series(column.struct[keys[0]]), keys[1:])
    if isinstance(kind, pl.List) and isinstance(kind.inner, pl.Struct) and keys[0] in kind.inner.to_schema():
        fields = column.list.eval(pl.element().struct.field(keys[0]))
        return _descend(fields, keys[1:])
    return as_texts(look_up(value, keys) for value in column.to_list())


def look_up(value: Any, keys: list[str]) -> Any:
    """The value at `keys`, or None. Below a list it is a list, with an entry for each element."""
    if not keys:
        return value
    if isinstance(value, str):
        value = _parsed(value)
    if isinstance(value, list):
        if not value or not all(isinstance(pair, dict) and pair.keys() == {"key", "value"} for pair in value):
            found = [look_up(element, keys) for element in value]
            return found if not value or any(each is not None for each in found) else None
        value = {pair["key"]: _typed_value(pair["value"], keys) for pair in value}
    if not isinstance(value, dict):
        return None
    whole = ".".join(keys)  # A key may hold dots itself.
    return value[whole] if whole in value else look_up(value.get(keys[0]), keys[1:])


def as_list(value: Any) -> list[Any] | None:
    """A list, given as such or as JSON text. None for any other value."""
    value = _parsed(value) if isinstance(value, str) and value.startswith("[") else value
    return value if isinstance(value, list) else None


def _typed_value(value: Any, keys: list[str]) -> Any:
    """GA4 keeps a parameter in one of `string_value`, `int_value` and so on, and leaves the others null."""
    if len(keys) == 1 and isinstance(value, dict) and all(key.endswith("_value") for key in value):
        return next((each for each in value.values() if each is not None), None)
    return value


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    with suppress(ValueError, RecursionError):  # Python writes NaN, which JSON forbids.
        return json.loads(text, parse_constant=lambda name: None)
    return None


def _as_text(value: Any) -> str | None:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=_as_text)
    if isinstance(value, bytes | Decimal):
        return as_text(pl.Series([value])).item()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return None if value is None else str(value)


def as_texts(values: Iterable[Any]) -> pl.Series:
    """Python values of any types as one column of text, with lists and dicts as JSON."""
    return pl.Series([_as_text(value) for value in values], dtype=pl.String)


def may_hold_lists(column: pl.Series) -> bool:
    """Quickly: whether a column of ids may have lists or objects in it."""
    if column.dtype != pl.String:
        return column.dtype.is_nested()
    return bool(column.str.starts_with("[").any() or column.str.starts_with("{").any())


def with_item_rows(table: Table, item: str, user: str, clicked: str | None) -> Table:
    """The table with a row for each element of a list in the column `item`."""

    def change(batch: pl.DataFrame) -> pl.DataFrame:
        if item in batch.columns and may_hold_lists(batch[item]):
            lengths = _as_lists(batch[item]).list.len()
            if clicked and clicked in batch.columns and not batch[clicked].dtype.is_nested():
                fault = f"{clicked!r} does not say which of the items was clicked. Give a flag for each"
                batch = _marked(
                    batch, FAULT, (lengths > 1) & as_text(batch[clicked]).str.contains(TRUE), fault
                )
            batch = _split_lists(batch, lengths)
        for name in (user, item):
            if name in batch.columns and batch[name].dtype == pl.String and may_hold_lists(batch[name]):
                fault = f"{name!r} holds a list or an object, not one id. Name a field in it, as in {name}.id"
                batch = _marked(batch, FAULT, batch[name].str.contains(_NOT_ONE_ID), fault)
        return batch

    # A `ColumnScan` of one column of text needs the items too, to know which of its lists are split.
    return table.derived(table.columns, [item] if table.textual or "." in item else [], change)


def _split_lists(batch: pl.DataFrame, lengths: pl.Series) -> pl.DataFrame:
    """Split each list that is as long as its row's list of items. Other values are repeated."""
    if not lengths.count():
        return batch
    index = pl.DataFrame({"element": pl.int_ranges(lengths.fill_null(1).clip(1), eager=True)})
    rows, elements = index.with_row_index().explode("element")
    columns = []
    for column in batch:
        whole = column.gather(rows)
        if may_hold_lists(column) and not isinstance(column.dtype, pl.Struct):
            lists = _as_lists(column)
            is_split = (lists.list.len() == lengths).fill_null(False)
            split = lists.gather(rows).list.get(elements, null_on_oob=True)
            if column.dtype == pl.String:
                whole = split.zip_with(is_split.gather(rows), whole)
            elif (is_split | lists.is_null() | (lengths.fill_null(0) == 0)).all():
                whole = split
            else:
                whole = pl.select(
                    pl.when(is_split.gather(rows))
                    .then(pl.concat_list(split))
                    .otherwise(whole)
                    .alias(column.name)
                ).to_series()
        columns.append(whole)
    return _marked(
        pl.DataFrame(columns), ASIDE, (lengths == 0).gather(rows), "rows with an empty list of items"
    )


def _as_lists(column: pl.Series) -> pl.Series:
    """A column's lists, whether typed or JSON text. Null where a value is no list."""
    if column.dtype == pl.Array:
        return column.arr.to_list()
    if column.dtype == pl.List:
        return column
    values = map(as_list, column.to_list())
    lists = [None if value is None else list(map(_as_text, value)) for value in values]
    return pl.Series(column.name, lists, pl.List(pl.String))


def _marked(batch: pl.DataFrame, marker: str, rows: pl.Series, reason: str) -> pl.DataFrame:
    """`batch` with `reason` in the `FAULT` or `ASIDE` column of some rows, unless they have one already."""
    earlier = [marker] if marker in batch.columns else []
    return batch.with_columns(pl.coalesce(*earlier, pl.when(rows).then(pl.lit(reason))).alias(marker))
