"""Opening what a caller passes as a log or side table, as tables of raw columns."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from wearout.data.schema import REQUIRED
from wearout.errors import InputError
from wearout.io.columns import candidates_for
from wearout.io.formats import find_format
from wearout.io.formats.format import Format, Opener
from wearout.io.options import ReadOptions
from wearout.io.sources.delimited import HeaderScore, open_delimited
from wearout.io.sources.delta import open_delta
from wearout.io.sources.files import DataFile
from wearout.io.sources.jsonlines import open_json_lines
from wearout.io.sources.listing import DATA_FILES, Found, find_files
from wearout.io.sources.memory import kind_of, open_memory
from wearout.io.sources.nested import may_hold_lists, roots_of, with_item_rows, with_nested_fields
from wearout.io.sources.parquet import ParquetBatches, open_parquet
from wearout.io.sources.table import Table, quoted
from wearout.io.sources.text import TextFile
from wearout.io.sources.workbook import open_workbook
from wearout.io.values import as_text
from wearout.runtime.forks import check_not_forked
from wearout.runtime.progress import notes

_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BACKUPS = ("*.bak", "*.old", "*.orig", "*.tmp", "*.part", "*~")


def parts_of(source: Any) -> list[Any]:
    """The paths and in-memory tables that `source` lists."""
    parts = list(source) if isinstance(source, list | tuple) else [source]
    if parts and all(isinstance(part, dict) for part in parts) and isinstance(source, list | tuple):
        raise InputError("Records are not a table yet. Pass polars.DataFrame(records).")
    for part in parts or [source]:
        if not isinstance(part, str | os.PathLike) and kind_of(part) is None:
            raise InputError(
                f"Cannot read {'an empty' if not parts else 'a'} {type(part).__name__}. "
                "Pass paths, or a pandas, Polars or Arrow table."
            )
    return parts


def open_log(source: Any, options: ReadOptions) -> list[Table]:
    """The tables of a log, and the side tables that its format finds beside it."""
    check_not_forked()
    form = find_format(options.format)
    sides = find_files(_paths(options.items, options.users, options.identities), DATA_FILES)
    files = find_files(_paths(source), form.logs, skip=sides)
    if form.logs is not DATA_FILES:
        for file, how in find_files(_paths(source), DATA_FILES, skip=sides, required=False).items():
            if how == "data" and file not in files and not file.matches((*form.items, *form.users)):
                notes.warning(
                    "%s is passed over: --format %s reads no file of that name.", file, options.format
                )
    tables = [open_memory(part, "the table") for part in parts_of(source) if kind_of(part)]
    tables += _open_files(files, options, _header_score(REQUIRED, options), form.open)
    if special := [table for table in tables if table.columns and not _is_ours(table.columns)]:
        tables = [table for table in tables if table not in special] + form.reshape(special, options)
    tables = with_nested_fields([_without_leaks(table, form) for table in tables], options.named_columns)
    tables = [_with_whole_times(_with_item_rows(table, options), options) for table in tables]
    for side in ("items", "users"):
        if getattr(options, side) is None and (patterns := getattr(form, side)):
            beside = find_files(_paths(source), patterns, required=False)
            found = {
                file: how for file, how in beside.items() if file.matches(patterns) and file not in files
            }
            tables += _side_tables([], found, side, options)
    return tables


def open_side(source: Any, side: Any, options: ReadOptions) -> list[Table]:
    """The tables of `items`, `users` or `identities`."""
    check_not_forked()
    frames = [open_memory(part, f"the table of {side}") for part in parts_of(source) if kind_of(part)]
    files = find_files(_paths(source), getattr(find_format(options.format), side, ()) or DATA_FILES)
    return _side_tables(frames, files, side, options)


def _side_tables(
    frames: list[Table], files: dict[DataFile, Found], side: Any, options: ReadOptions
) -> list[Table]:
    form = find_format(options.format)
    for file in files:
        if form.leaking_file and form.leaking_file in file.full_path.name:
            raise InputError(
                f"{file} sums up the whole period, so it leaks the future. Give {form.items[0]}."
            )
    score = _header_score(["item_id" if side == "items" else "user_id"], options, also="id")
    tables = frames + _open_files(files, options, score, form.open_side)
    tables = [form.reshape_side(_without_leaks(table, form)) for table in tables]
    return [replace(table, role=side) for table in with_nested_fields(tables, options.named_columns)]


def check_not_read(out: str | Path, options: ReadOptions, *sources: Any) -> None:
    """Refuse an output file that would replace one of the `sources` or side tables."""
    target, paths = Path(out).expanduser(), _paths(*sources, options.items, options.users, options.identities)
    if target.exists() and any(
        target.samefile(file.path) for file in find_files(paths, find_format(options.format).logs)
    ):
        raise InputError(f"{out} is among the files to be read, and would be lost. Name another --out.")


def _paths(*sources: Any) -> list[Any]:
    parts = (
        part for source in sources for part in (source if isinstance(source, list | tuple) else [source])
    )
    return [part for part in parts if isinstance(part, str | os.PathLike)]


def _open_files(
    files: dict[DataFile, Found], options: ReadOptions, score: HeaderScore, opener: Opener | None
) -> list[Table]:
    """A file with an unknown ending is read if it has the required columns, and else named in a warning."""
    tables = []
    for file, how in files.items():
        own = (
            _open_if_data(file, options, score)
            if how == "unknown"
            else _open_file(file, options, score, opener)
        )
        tables += [table if how == "named" else _with_partitions(table, file) for table in own]
    return tables


def _open_if_data(file: DataFile, options: ReadOptions, score: HeaderScore) -> list[Table]:
    if not file.matches(_BACKUPS):
        with suppress(InputError):
            if tables := [table for table in _open_file(file, options, score) if score(table.columns) == 1]:
                return tables
    notes.warning("%s is passed over: it is a backup, or no table with the required columns.", file)
    return []


def _open_file(
    file: DataFile, options: ReadOptions, score: HeaderScore, opener: Opener | None = None
) -> list[Table]:
    """A file's tables, by what it holds. Only a workbook has several. `opener` reads a format's own text."""
    if file.path.is_dir():
        return [open_delta(file.path)]
    if (magic := file.magic()) == _PARQUET_MAGIC:
        return [open_parquet(file)]
    if magic in _WORKBOOK_MAGIC:
        return open_workbook(file, score)
    text = TextFile.open(file, options.encoding)
    start = text.head(5)
    if opener and any(start) and not _is_ours(re.findall(r"\w+", start[0])):
        return [opener(text, options)]
    if file.matches(("*.json", "*.jsonl", "*.ndjson")) or re.match(r'\s*(\[\s*)?\{\s*"', "".join(start)):
        return [open_json_lines(text)]
    return [open_delimited(text, options.separator, score)]


def _header_score(required: Sequence[str], options: ReadOptions, also: str | None = None) -> HeaderScore:
    preferred = find_format(options.format).columns

    def score(cells: Sequence[str]) -> float:
        names = [*cells, *(name for name in options.columns.values() if roots_of(name, cells))]
        found = sum(bool(candidates_for(ours, names, options.columns, preferred)) for ours in required)
        return found / len(required) or float(also in [cell.lower() for cell in cells])

    return score


def _with_partitions(table: Table, file: DataFile) -> Table:
    """Add the columns that folders such as `day=2024-01-31` stand for."""
    parts = (part.partition("=") for part in file.full_path.parent.parts)
    literals = {
        name: pl.lit(None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value), pl.String)
        for name, equals, value in parts
        if name and equals and name not in table.columns
    }
    if not literals or not table.columns:
        return table
    return table.derived(
        [*table.columns, *literals], table.columns[:1], lambda rows: rows.with_columns(**literals)
    )


def _with_item_rows(table: Table, options: ReadOptions) -> Table:
    preferred = find_format(options.format).columns
    items, users, clicks = (
        candidates_for(name, table.columns, options.columns, preferred)
        for name in ("item_id", "user_id", "clicked")
    )
    if not items or not users:
        return table
    if isinstance(table.batches, ParquetBatches):  # Spark can split a Parquet file only if it is unchanged.
        head = next(replace(table.batches, stop=1000)(list(dict.fromkeys([*items, *users]))))
        if not any(map(may_hold_lists, head)):
            return table
    return with_item_rows(table, items[0], users[0], clicks[0] if clicks else None)


def _is_ours(names: Sequence[str]) -> bool:
    """A table under our own names needs no format, so plain candidates go with any history."""
    return set(REQUIRED) <= set(names)


def _without_leaks(table: Table, form: Format) -> Table:
    if form.leaking_columns is None:
        return table
    return replace(
        table, columns=[name for name in table.columns if not re.match(form.leaking_columns, name)]
    )


def _with_whole_times(table: Table, options: ReadOptions) -> Table:
    """Join a `date` column to a `time` column that holds only the time of day."""
    names = {name.lower(): name for name in table.columns}
    prefixes = [prefix for prefix in ("", "event_") if {f"{prefix}date", f"{prefix}time"} <= names.keys()]
    if not prefixes or "timestamp" in names:
        return table
    date, time = names[f"{prefixes[0]}date"], names[f"{prefixes[0]}time"]
    guessed = not (options.columns.get("timestamp") or options.time_format) and [time] == candidates_for(
        "timestamp", table.columns, options.columns, find_format(options.format).columns
    )

    def join(batch: pl.DataFrame) -> pl.DataFrame:
        text = as_text(batch[time]).str.strip_chars()
        of_day = text.str.contains(r"^[0-9]{1,2}:[0-9]{2}")
        if not of_day.any():
            if guessed and text.count() and text.str.contains(r"^[0-9]{1,6}([.,][0-9]+)?$").all():
                raise InputError(
                    f"{table.name}: {quoted(time)} holds small numbers, such as "
                    f"{quoted(text.drop_nulls()[0])}. Write a time of day as 13:05:01, or choose --column "
                    f"timestamp={date}, or timestamp={time} if it counts seconds."
                )
            return batch
        # pandas and spreadsheets hold a date as its midnight.
        whole = as_text(batch[date]).str.strip_chars().str.replace(r"[ T]00:00:00(\.0+)?$", "") + " " + text
        return batch.with_columns(whole.zip_with(of_day.fill_null(False), text).alias(time))

    return table.derived(table.columns, [date, time], join)
