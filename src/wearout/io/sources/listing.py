"""Finding the files that a path, folder, glob or zip archive stands for."""

import glob
import os
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal
from zipfile import ZipFile, is_zipfile

from wearout.errors import InputError
from wearout.io.sources.files import DataFile, file_errors
from wearout.runtime.outputs import MARKER

Found = Literal["named", "data", "unknown"]
"""`named`: by the user. `data`: found, with the name of a data file. `unknown`: found, with another name."""

DATA_FILES = tuple(
    f"*.{ending}"
    for endings in (
        "csv tsv jsonl ndjson json parquet pq xlsx xls ods gz bz2 xz zst",
        "avro orc arrow feather lz4 snappy deflate 7z tar tgz zip",  # Refused, rather than passed over.
    )
    for ending in endings.split()
)
_NOT_DATA = ("readme*", "licen[cs]e*", "*.md", "*.crc")
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}


def find_files(
    sources: Iterable[Any], patterns: Sequence[str], *, skip: Iterable[DataFile] = (), required: bool = True
) -> dict[DataFile, Found]:
    """Each file of the `sources` once, without those to `skip` unless they are named.

    Under a format's own `patterns`, no other file counts. If `required`, a folder must hold one.
    """
    files: dict[Path, tuple[DataFile, Found]] = {}
    skipped = {file.full_path.resolve() for file in skip}
    for source in sources:
        given = Path(source).expanduser()
        for path in _expand(source):
            table = next(filter(_is_delta_table, path.absolute().parents), None)
            if table and (path != given or path.is_dir()):
                raise InputError(f"{path} may hold deleted rows of a Delta table. Name its folder, {table}.")
            kinds = {file: _kind(file, path, given, patterns) for file in _files_in(path)}
            if required and path == given and not any(kinds.values()):
                wanted = "data" if patterns is DATA_FILES else " or ".join(patterns)
                raise InputError(f"{path} holds no {wanted} file. Name the files, or check --format.")
            for file, kind in kinds.items():
                if kind == "named" or (kind and file.full_path.resolve() not in skipped):
                    files.setdefault(file.full_path.resolve(), (file, kind))
    return dict(files.values())


def _kind(file: DataFile, path: Path, given: Path, patterns: Sequence[str]) -> Found | None:
    """None for a file that is not to be read. `path` is the path or glob match that led to it."""
    # A folder of ours holds files such as `scores.parquet`, which would pass for more log.
    entered = takewhile(lambda folder: not given.is_relative_to(folder), file.path.parents)
    if any((folder / MARKER).is_file() for folder in entered):
        return None
    if file.full_path == path:
        return "named" if path == given else "data"
    if patterns is not DATA_FILES:
        return "data" if file.matches(patterns) else None
    if file.matches(_NOT_DATA) and not file.matches(patterns):
        return None
    return "data" if file.matches(patterns) or not file.full_path.suffix else "unknown"


def _expand(source: str | os.PathLike[str]) -> list[Path]:
    """The files and folders that a path or glob names."""
    text = os.path.expanduser(source)  # noqa: PTH111 - Path would turn '' into the working directory.
    if os.path.exists(text):  # noqa: PTH110
        return [Path(text)]
    matches = sorted(glob.glob(text, recursive=True)) if "\0" not in text else []  # noqa: PTH207
    if not matches:
        raise InputError(f"No file or folder matches '{source}'. Check the path.")
    return [Path(match) for match in matches if len(matches) == 1 or not Path(match).name.startswith("_")]


def _files_in(path: Path) -> list[DataFile]:
    """Every file that `path` holds, or `path` itself. `_SUCCESS` and the like are hidden."""
    if _is_delta_table(path):
        return [DataFile(path)]
    if path.is_dir():
        if (path / ".hoodie").is_dir():
            raise InputError(f"{path} is a Hudi table, whose files hold old rows too. Export it as Parquet.")
        with file_errors(path):
            entries = sorted(entry for entry in path.iterdir() if not _is_hidden(entry.name))
        return [file for entry in entries if not _is_loop(entry) for file in _files_in(entry)]
    if path.suffix.lower() == ".zip" or (not path.suffix and path.is_file() and is_zipfile(path)):
        with file_errors(path), ZipFile(path) as archive:
            members = sorted(name for name in archive.namelist() if not name.endswith("/"))
        if any("_delta_log/" in name for name in members):
            raise InputError(f"{path} holds a Delta table. Unpack it, and name its folder.")
        if _WORKBOOK_PARTS.isdisjoint(members):
            return [DataFile(path, name) for name in members if not any(map(_is_hidden, Path(name).parts))]
    return [DataFile(path)]


def _is_delta_table(path: Path) -> bool:
    return os.path.isdir(path / "_delta_log")  # noqa: PTH112 - Path.is_dir raises if it may not look.


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def _is_loop(path: Path) -> bool:
    """A link to one of the folders that hold it, which would be walked for ever."""
    return path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
