"""What a caller passes as a log or side table -> the tables to read."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import polars as pl

from wearout.data.schema import REQUIRED
from wearout.errors import InputError
from wearout.io.columns import candidates_for
from wearout.io.formats import find_format
from wearout.io.formats.format import Format
from wearout.io.options import ReadOptions
from wearout.io.sources.files import DATA_FILES, expand, files_in, first_names, open_file, with_partitions
from wearout.io.sources.memory import kind_of, open_memory
from wearout.io.sources.table import Table, quoted
from wearout.io.values import as_text
from wearout.runtime.outputs import MARKER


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
    form = find_format(options.format)
    recognised = _recogniser(REQUIRED, options, form)
    sides = {
        path.resolve()
        for side in (options.items, options.users)
        if side is not None
        for path, _ in _files(parts_of(side), DATA_FILES)
    }
    parts = parts_of(source)
    plain: list[Table] = []
    special: list[Table] = []
    for table in (open_memory(part, "the table") for part in parts if kind_of(part)):
        (plain if _is_ours(table.columns) else special).append(table)
    for path, named in _files(parts, form.logs):
        if named or path.resolve() not in sides:
            if options.format is None or _is_ours(first_names(path, options)):
                table = open_file(path, options, recognised)
                plain.append(table if named else with_partitions(table, path))
            else:
                special.append(
                    form.open(path, options) if form.open else open_file(path, options, recognised)
                )
    tables = plain + (form.reshape([table for table in special if table.columns], options) if special else [])
    tables = [_with_whole_times(_without_leaks(table, form), options) for table in tables]

    folders = [path for part in parts if not kind_of(part) for path in expand(part) if path.is_dir()]
    for side, patterns in (("items", form.items), ("users", form.users)):
        if getattr(options, side) is None and (found := [p for f in folders for p in files_in(f, patterns)]):
            tables += open_side(found, side, options)
    return tables


def open_side(source: Any, side: Any, options: ReadOptions) -> list[Table]:
    """The tables of `items` or `users`."""
    form = find_format(options.format)
    recognised = _recogniser(["item_id" if side == "items" else "user_id"], options, form, also="id")
    parts = parts_of(source)
    tables = [open_memory(part, f"the table of {side}") for part in parts if kind_of(part)]
    for path, named in _files(parts, getattr(form, side) or DATA_FILES):
        if form.leaking_file and re.search(form.leaking_file, path.name):
            raise InputError(
                f"{path} sums up the whole period, so it leaks the future. Give {form.items[0]}."
            )
        special = form.open_side and not recognised(first_names(path, options))
        table = (
            form.open_side(path, options)
            if form.open_side and special
            else open_file(path, options, recognised)
        )
        tables.append(table if named else with_partitions(table, path))
    return [replace(form.reshape_side(_without_leaks(table, form)), role=side) for table in tables]


def check_not_read(out: str | Path, options: ReadOptions, *sources: Any) -> None:
    """Refuse an output file that would replace one of the `sources` or side tables."""
    parts = [
        part
        for source in (*sources, options.items, options.users)
        for part in (source if isinstance(source, list | tuple) else [source])
        if isinstance(part, str | os.PathLike)
    ]
    target = Path(out).expanduser()
    if target.exists() and any(
        target.samefile(path) for path, _ in _files(parts, find_format(options.format).logs)
    ):
        raise InputError(f"{out} is among the files to be read, and would be lost. Name another --out.")


def _files(parts: Sequence[Any], patterns: Sequence[str]) -> list[tuple[Path, bool]]:
    """Each file once, and whether it was named rather than found."""
    files: dict[Path, tuple[Path, bool]] = {}
    for part in (part for part in parts if not kind_of(part)):
        for path in expand(part):
            found = files_in(path, patterns) if path.is_dir() else [path]
            found = [file for file in found if not _in_an_output(file, Path(part))]
            if not found and path == Path(part):
                kinds = "CSV, TSV, JSON Lines or Parquet" if patterns is DATA_FILES else " or ".join(patterns)
                raise InputError(f"{path} holds no {kinds} file. Name the files, or check --format.")
            for file in found:
                files.setdefault(file.resolve(), (file, file == Path(part)))
    return list(files.values())


def _in_an_output(file: Path, given: Path) -> bool:
    """Whether a folder or glob led into a folder of ours, where `scores.parquet` would pass for more log."""
    entered = takewhile(lambda folder: not given.expanduser().is_relative_to(folder), file.parents)
    return any((folder / MARKER).is_file() for folder in entered)


def _recogniser(
    required: Sequence[str], options: ReadOptions, form: Format, also: str | None = None
) -> Callable[[list[str]], float]:
    def recognised(cells: list[str]) -> float:
        found = sum(bool(candidates_for(ours, cells, options.columns, form.columns)) for ours in required)
        return found / len(required) or float(also in [cell.lower() for cell in cells])

    return recognised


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
        whole = as_text(batch[date]).str.strip_chars() + " " + text
        return batch.with_columns(whole.zip_with(of_day.fill_null(False), text).alias(time))

    return table.derived(table.columns, [date, time], join)
