"""JSON Lines, and JSON objects joined end to end on a line, as Firehose writes them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import polars as pl

from wearout.errors import InputError
from wearout.io.sources.files import file_errors
from wearout.io.sources.table import PLACE, POLARS_ERRORS, Table, check_width, quoted, with_faults
from wearout.io.sources.text import TextFile, join_lines, split_lines

_OBJECTS = msgspec.json.Decoder(dict[str, msgspec.Raw])
"""Splits objects into keys and unparsed values."""
_LINES_AT_ONCE = 256
_FAULT = "is not one JSON object. Mend the line"


def open_json_lines(file: TextFile, schema: Mapping[str, Any] | None = None) -> Table:
    """Without a `schema`, every key that any line has is a column of text, and nested values stay JSON."""
    start = "".join(file.head(20)).lstrip()
    if start.startswith("["):
        raise InputError(f"{file.name} is one JSON array. Save it as JSON Lines: one object on each line.")
    if schema is None:
        schema = {}
        for rows in _lines(file):
            schema |= dict.fromkeys(_keys(rows["line"]), pl.String)
            check_width(file.name, len(schema))
        if start and not schema:
            raise InputError(f"{file.name} is not JSON Lines: no line holds one whole object.")

    def batches(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for rows in _lines(file):
            with file_errors(file.name):
                batch = _batch(rows, {name: schema[name] for name in names})
            yield batch

    return Table(file.name, list(schema), batches, textual=True, notes=file.notes)


def _lines(file: TextFile) -> Iterator[pl.DataFrame]:
    first = 1
    for text in file.chunks():
        rows = split_lines(text.encode()).to_frame("line").with_row_index(PLACE, first)
        first += len(rows)
        if len(rows := rows.filter(pl.col("line").str.contains(r"\S"))):
            yield rows


def _keys(lines: pl.Series) -> Iterator[str]:
    """Not by Polars, which would work out a type for everything that is nested below the keys."""
    for start in range(0, len(lines), _LINES_AT_ONCE):
        some = lines.slice(start, _LINES_AT_ONCE).to_list()
        objects = _objects("\n".join(some)) or chain.from_iterable(map(_objects, some))
        yield from dict.fromkeys(chain.from_iterable(objects))


def _batch(rows: pl.DataFrame, schema: Mapping[str, Any]) -> pl.DataFrame:
    with suppress(*POLARS_ERRORS):
        return _parse(rows, schema)
    # Some line is not exactly one object: put each object that can be found on a line of its own.
    found = [[msgspec.json.encode(each).decode() for each in _objects(line)] for line in rows["line"]]
    objects = rows.with_columns(line=pl.Series(found, dtype=pl.List(pl.String))).explode("line").drop_nulls()
    batch = _parse(objects, schema, ignore_errors=True)
    return with_faults(batch, rows.join(batch, PLACE, "anti"), lambda line: f"{quoted(line)} {_FAULT}")


def _parse(rows: pl.DataFrame, schema: Mapping[str, Any], *, ignore_errors: bool = False) -> pl.DataFrame:
    if rows.is_empty():
        return pl.DataFrame(schema={**schema, PLACE: rows[PLACE].dtype})
    text = join_lines(rows["line"])
    parsed = pl.read_ndjson(text, schema=schema, ignore_errors=ignore_errors)
    if b"\\" in text:
        parsed = pl.DataFrame([_with_exact_json(column, rows["line"]) for column in parsed])
    return parsed.hstack([rows[PLACE]])


def _with_exact_json(column: pl.Series, lines: pl.Series) -> pl.Series:
    """Polars turns a nested value into text without escaping its backslashes, so take those from the line."""
    if column.dtype != pl.String:
        return column
    rows = column.str.contains(r"(?s)^[\[{].*[\\\x00-\x1f]").arg_true()
    values = (json.loads(line)[column.name] for line in lines.gather(rows))
    return column.scatter(rows, [value if isinstance(value, str) else json.dumps(value) for value in values])


def _objects(line: str) -> list[dict[str, Any]]:
    """The objects on a line; none if it is damaged. NaN, which Python writes and JSON forbids, is null."""
    with suppress(ValueError, RecursionError):
        return _OBJECTS.decode_lines(line)
    with suppress(ValueError, RecursionError):
        return [
            _OBJECTS.decode(json.dumps(json.loads(line.lstrip("\ufeff"), parse_constant=lambda name: None)))
        ]
    return []
