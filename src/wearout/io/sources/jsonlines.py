"""JSON Lines. Polars parses them; `json` finds the lines that it cannot."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
import polars as pl

from wearout.errors import InputError
from wearout.io.sources.table import PLACE, POLARS_ERRORS, Table, check_width, quoted, with_faults
from wearout.io.sources.text import TextFile, joined, split_lines

_SHALLOW = msgspec.json.Decoder(dict[str, msgspec.Raw])
_FAULT = "is not one JSON object of the expected shape. Mend the line"


def open_json_lines(file: TextFile, schema: Mapping[str, Any] | None = None, matching: str = r"\S") -> Table:
    """The lines `matching` a pattern. Without a `schema`, every key that any line has is a column of text."""
    start = "".join(file.head(20)).lstrip()
    if start.startswith("["):
        raise InputError(f"{file.path} is one JSON array. Save it as JSON Lines: one object on each line.")
    if schema is None:
        schema = {}
        for rows in _lines(file, matching):
            schema |= dict.fromkeys(_keys(rows), pl.String)
            check_width(file.path, len(schema))
        if start and not schema:
            raise InputError(f"{file.path} is not JSON Lines: no line holds one whole object.")

    def batches(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        return (_batch(rows, {name: schema[name] for name in names}) for rows in _lines(file, matching))

    return Table(str(file.path), list(schema), batches, textual=True, notes=file.notes)


def _lines(file: TextFile, matching: str) -> Iterator[pl.DataFrame]:
    with file.stream() as stream:
        first = 1
        while text := file.read_chunk(stream):
            rows = split_lines(text.encode()).to_frame("line").with_row_index(PLACE, first)
            first += len(rows)
            if len(rows := rows.filter(pl.col("line").str.contains(matching))):
                yield rows


def _parse(rows: pl.DataFrame, schema: Mapping[str, Any]) -> pl.DataFrame | None:
    """None unless each line is one object that fits."""
    if not rows["line"].str.contains(r"^\s*\{").all():
        return None
    try:
        parsed = pl.read_ndjson(joined(rows["line"]), schema=schema)
    except POLARS_ERRORS:
        return None
    return parsed.with_columns(rows[PLACE]) if len(parsed) == len(rows) else None


def _keys(rows: pl.DataFrame) -> list[str]:
    """The keys of the first lines, then of any line that is more than plain values under those keys."""
    first = _all_keys(rows.head(100))
    key = "|".join(pl.escape_regex(key) for key in first[:200] if len(key) < 100)
    pair = rf'\s*"(?:{key})"\s*:\s*(?:"(?:[^"\\]|\\.)*"|[-+.a-zA-Z0-9]+)\s*'
    others = rows.filter(~pl.col("line").str.contains(rf"^\{{{pair}(?:,{pair})*\}}$"))
    return first + _all_keys(others)


def _all_keys(rows: pl.DataFrame) -> list[str]:
    """Not by Polars, which would work out a type for everything that is nested below the keys."""
    objects: Iterable[Iterable[str]]
    try:
        objects = _SHALLOW.decode_lines(joined(rows["line"]))
    except (ValueError, RecursionError):
        objects = (_object(line) or () for line in rows["line"])
    return list(dict.fromkeys(chain.from_iterable(objects)))


def _batch(rows: pl.DataFrame, schema: Mapping[str, Any]) -> pl.DataFrame:
    if (parsed := _parse(rows, schema)) is not None:
        return parsed
    objects = [_object(line) for line in rows["line"]]
    mended = [
        None if value is None else json.dumps({name: value.get(name) for name in schema}) for value in objects
    ]
    empty = pl.DataFrame(schema={**schema, PLACE: rows[PLACE].dtype})
    batch = pl.concat(
        [empty, *_fitting(rows.with_columns(line=pl.Series(mended, dtype=pl.String)).drop_nulls(), schema)]
    )
    faulty = rows.join(batch, on=PLACE, how="anti")
    return with_faults(batch, faulty, lambda line: f"{quoted(line)} {_FAULT}")


def _fitting(rows: pl.DataFrame, schema: Mapping[str, Any]) -> Iterator[pl.DataFrame]:
    """The rows that Polars can parse, found by halving."""
    if len(rows) and (parsed := _parse(rows, schema)) is not None:
        yield parsed
    elif len(rows) > 1:
        yield from _fitting(rows[: len(rows) // 2], schema)
        yield from _fitting(rows[len(rows) // 2 :], schema)


def _object(line: str) -> dict[str, Any] | None:
    """Python writes NaN for a missing number, which JSON forbids; here it is null."""
    try:
        value = json.loads(line.lstrip("\ufeff"), parse_constant=lambda name: None)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
