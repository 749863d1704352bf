"""Writing output files and folders atomically, without touching files that wearout did not write.

An output is written to a draft, flushed to disk, and then renamed. A folder that already exists is never
renamed or removed, because it may be a mount point, hold a live store, or be some process's working
directory. Its files are replaced one by one instead. Meanwhile the complete new output waits in a hidden
subfolder, where `complete_version` finds it and from where the next writer finishes after a crash.
"""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wearout.errors import InputError

MARKER = ".wearout"
"""A JSON file in each output folder. It maps each file that wearout wrote to the kind of its output."""
_INTERNAL = ".wearout-"
"""Starts the names of drafts and other working files, which belong to no output."""
_PENDING = f"{_INTERNAL}pending"
"""The subfolder with a complete output whose files are being put in place."""
_OBSOLETE = f"{_INTERNAL}obsolete"
"""A JSON file in the pending folder. It lists the files of the earlier output that must be removed."""


def check_file(path: str | Path) -> Path:
    """Refuse, before any long work, a file that could not be written. Returns its absolute path."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise InputError(f"{path} is a folder. Name a file for the output.")
    _check_writable(target.parent, path)
    return target


def check_folder(path: str | Path) -> Path:
    """Refuse, before any long work, a folder that `new_folder` would refuse. Returns its absolute path."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"{path} is a file. Name a folder for the output.")
    has_files = target.is_dir() and any(not entry.name.startswith(_INTERNAL) for entry in target.iterdir())
    if has_files and not (complete_version(target) / MARKER).is_file() and not _output_kinds(target):
        raise InputError(f"{path} holds files that wearout did not write. Name a new or empty folder.")
    _check_writable(target, path)
    return target


@contextmanager
def new_file(path: str | Path) -> Iterator[Path]:
    """Yield a path to write to; it becomes `path` if the block succeeds."""
    target = check_file(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_in(target.parent)
    try:
        with _naming_errors(path):
            yield draft
            _flush_file(draft)
        draft.replace(target)
        _flush_folder(target.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: str | Path, kind: str) -> Iterator[Path]:
    """Yield an empty folder to fill; its files appear in `path` if the block succeeds.

    What an earlier output of the same `kind` wrote there is replaced. Any other file is left alone.
    """
    target = check_folder(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_in(target if target.is_dir() else target.parent)
    draft.mkdir()
    try:
        with _naming_errors(path):
            yield draft
            _publish(draft, target, kind)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def complete_version(folder: Path) -> Path:
    """Where to read an output folder: itself, or the whole new version while its files are being replaced."""
    for pending in (folder / _PENDING, folder.parent / _PENDING / folder.name):
        if pending.is_dir():
            return pending
    return folder


@contextmanager
def resumable(path: str | Path) -> Iterator[Path]:
    """Yield a folder for the checkpoints of work towards the output `path`. Success removes it."""
    target = check_folder(path)
    checkpoints = target.with_name(f".{target.name}.wearout-checkpoints")
    yield checkpoints
    shutil.rmtree(checkpoints, ignore_errors=True)


def _publish(draft: Path, target: Path, kind: str) -> None:
    # Finish for any writer that was killed while it replaced files here, in an outer or an inner output.
    if (target.parent / _PENDING / target.name).is_dir():
        _install_pending(target.parent)
    for folder in (target, *(pending.parent for pending in target.glob(f"*/{_PENDING}"))):
        _install_pending(folder)
    written = _files(draft)
    kinds, obsolete = _plan_replacement(target, written, kind)
    (draft / MARKER).write_text(json.dumps(kinds, indent=1, sort_keys=True), encoding="utf-8")
    is_new = not target.exists()
    if not is_new:
        (draft / _OBSOLETE).write_text(json.dumps(sorted(obsolete)), encoding="utf-8")
    for entry in (*draft.rglob("*"), draft):
        (_flush_folder if entry.is_dir() else _flush_file)(entry)

    if is_new:
        draft.rename(target)
        _flush_folder(target.parent)
        return
    try:
        draft.rename(target / _PENDING)
        _flush_folder(target)
        _install_pending(target)
    except (KeyboardInterrupt, SystemExit):
        _install_pending(target)  # Stopping here would leave a mix of old and new files.
        raise


def _plan_replacement(target: Path, written: set[str], kind: str) -> tuple[dict[str, str], set[str]]:
    """Decide what writing some files into a folder does to the files that are there.

    Returns:
        The content of the new marker, and the files to remove.

    Raises:
        InputError: A file or folder of the user's is in the way.
    """
    present, kinds = _files(target) - {MARKER}, _output_kinds(target)
    needed = {place.as_posix() for name in written for place in (Path(name), *Path(name).parents)}
    in_the_way = ((needed & present) - kinds.keys()) | {name for name in written if (target / name).is_dir()}
    if clashes := sorted(name for name in in_the_way if Path(name).name != MARKER):
        raise InputError(
            f"{target / clashes[0]} was not written by wearout. Move it, or name another folder."
        )

    replaced_kinds = {kind}
    if not (target / MARKER).is_file():
        # The folder is part of a larger output, as the model of a run is. That part goes whole if any of its
        # files is overwritten, and otherwise stays.
        replaced_kinds = {kinds[name] for name in written & kinds.keys()}
    obsolete = {name for name in present if kinds.get(name) in replaced_kinds}
    # An output in a subfolder that this one writes into is removed whole, with its marker.
    for subfolder in (name.removesuffix(MARKER) for name in present if Path(name).name == MARKER):
        if any(name.startswith(subfolder) for name in written):
            obsolete |= {subfolder + MARKER, *(name for name in kinds if name.startswith(subfolder))}
    surviving = {name: kinds[name] for name in (present & kinds.keys()) - obsolete}
    return surviving | dict.fromkeys(written, kind), obsolete - written


def _install_pending(folder: Path) -> None:
    """Put the files of the folder's pending output in place, if it has one. Safe to repeat."""
    pending = folder / _PENDING
    if not pending.is_dir():
        return
    for name in json.loads((pending / _OBSOLETE).read_bytes()):
        if not (folder / name).is_dir():
            (folder / name).unlink(missing_ok=True)
    names = sorted(_files(pending))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        duplicate = _draft_in(pending)
        try:
            os.link(pending / name, duplicate)
        except OSError:  # The file system has no hard links.
            shutil.copy2(pending / name, duplicate)
            _flush_file(duplicate)
        duplicate.replace(folder / name)
    for changed in {(folder / name).parent for name in names}:
        _flush_folder(changed)
    shutil.rmtree(pending.rename(_draft_in(folder)), ignore_errors=True)


def _output_kinds(folder: Path) -> dict[str, str]:
    """The kind of output that each of wearout's files under `folder` belongs to. Inner markers win."""
    markers = [folder.parent / MARKER]
    if (folder / MARKER).is_file():
        inner = (folder / name for name in _files(folder) if Path(name).name == MARKER)
        markers += sorted(inner, key=lambda marker: len(marker.parts))
    kinds = {}
    for marker in filter(Path.is_file, markers):
        try:
            listed = json.loads(marker.read_bytes()).items()
        except (ValueError, AttributeError):
            raise InputError(f"{marker} is damaged. Remove the folder, or name another.") from None
        for name, kind in listed:
            if (file := marker.parent / name).is_relative_to(folder) and ".." not in file.parts:
                kinds[file.relative_to(folder).as_posix()] = kind
    return kinds


def _files(folder: Path) -> set[str]:
    """The relative paths of the files under `folder`, working files aside."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.as_posix() for path in paths if not any(part.startswith(_INTERNAL) for part in path.parts)}


def _draft_in(folder: Path) -> Path:
    return folder / f"{_INTERNAL}draft-{secrets.token_hex(6)}"


def _flush_file(path: Path) -> None:
    with path.open("rb" if os.name == "posix" else "r+b") as file:  # Windows flushes only writable files.
        os.fsync(file.fileno())


def _flush_folder(path: Path) -> None:
    """Make the renames in a folder durable. Windows and some network file systems do not allow this."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _naming_errors(path: str | Path) -> Iterator[None]:
    """Add the output's path to an `OSError`. That of a full disk names no file, or only the draft."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} was not written. {error}") from error


def _check_writable(folder: Path, path: str | Path) -> None:
    nearest = next(ancestor for ancestor in (folder, *folder.parents) if ancestor.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {path}: {nearest} is not a writable folder.")
