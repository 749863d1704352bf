"""Finding the files that a path, folder or glob means, and opening each by what it holds."""

import glob
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from wearout.errors import InputError
from wearout.io.options import ReadOptions
from wearout.io.sources.delimited import SEPARATORS, header_cells, open_delimited
from wearout.io.sources.jsonlines import open_json_lines
from wearout.io.sources.parquet import open_parquet
from wearout.io.sources.table import Table
from wearout.io.sources.text import TextFile

DATA_FILES = tuple(
    f"*.{ending}{packed}"
    for ending in ("csv", "tsv", "jsonl", "ndjson", "json", "parquet", "pq")
    for packed in ("", ".gz", ".bz2", ".xz")
)
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
}


def files_in(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """The files below `folder` whose names match, in any letter case. `_SUCCESS` and the like are hidden."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "_")) or "=" in name]
        found += [
            Path(parent, name)
            for name in names
            if not name.startswith((".", "_", "~$")) and any(map(Path(name.lower()).match, patterns))
        ]
    return sorted(found)


def expand(source: str | os.PathLike[str]) -> list[Path]:
    """The files and folders that a path or glob names."""
    text = os.path.expanduser(source)  # noqa: PTH111 - Path would turn '' into the working directory.
    if os.path.exists(text):  # noqa: PTH110
        return [Path(text)]
    matches = sorted(glob.glob(text, recursive=True)) if "\0" not in text else []  # noqa: PTH207
    if not matches:
        raise InputError(f"No file or folder matches '{source}'. Check the path.")
    return [Path(match) for match in matches if len(matches) == 1 or not Path(match).name.startswith("_")]


def open_file(path: Path, options: ReadOptions, recognised: Callable[[list[str]], float]) -> Table:
    """Parquet, JSON Lines or delimited text, whose header has the most `recognised` names."""
    if is_parquet(path):
        return open_parquet(path)
    file = TextFile.open(path, options.encoding)
    if {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes[-2:])) or _starts_as_json(file):
        return open_json_lines(file)
    return open_delimited(file, options.separator, recognised)


def first_names(path: Path, options: ReadOptions) -> list[str]:
    """Cheaply, the names in a file's first line or schema."""
    if is_parquet(path):
        return list(open_parquet(path).columns)
    file = TextFile.open(path, options.encoding)
    line = "".join(file.head(1))
    return (
        line.split('"')
        if _starts_as_json(file)
        else header_cells(line, SEPARATORS + (options.separator or ""))
    )


def _starts_as_json(file: TextFile) -> bool:
    return "".join(file.head(5)).replace(" ", "").startswith('{"')


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Save the log to a file first.")
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if magic in _FOREIGN:
        raise InputError(f"{path} is {_FOREIGN[magic]}. Unpack it, or save it as CSV or Parquet.")
    return magic == b"PAR1"


def with_partitions(table: Table, path: Path) -> Table:
    """Add the columns that folders such as `day=2024-01-31` stand for."""
    parts = (part.partition("=") for part in path.parent.parts)
    values = {
        name: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, equals, value in parts
        if name and equals and name not in table.columns
    }
    if not values or not table.columns:
        return table
    literals = [pl.lit(value, pl.String).alias(name) for name, value in values.items()]
    return table.derived(
        [*table.columns, *values], table.columns[:1], lambda rows: rows.with_columns(literals)
    )
