"""Outputs that appear whole or not at all, and never take the place of someone else's files."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wearout.errors import InputError

MARKER = ".wearout"
"""Names the files that wearout wrote into a folder, and what kind of output they are."""
_DRAFT = ".wearout-draft-"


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
    # A draft that a killed run left behind must not bar the next run.
    held = target.is_dir() and any(not entry.name.startswith(_DRAFT) for entry in target.iterdir())
    if held and not (target / MARKER).is_file() and not _kinds(target):
        raise InputError(f"{path} holds files that wearout did not write. Name a new or empty folder.")
    _check_writable(target, path)
    return target


@contextmanager
def new_file(path: str | Path) -> Iterator[Path]:
    """Yield a path to write to; it becomes `path` if the block succeeds."""
    target = check_file(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(target.parent)
    try:
        with _naming(path):
            yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: str | Path, kind: str) -> Iterator[Path]:
    """Yield an empty folder to fill; it becomes `path` if the block succeeds.

    What an earlier output of the same `kind` wrote there is replaced. Any other file is kept.
    """
    target = check_folder(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A mount point cannot be renamed, and a shell must not lose its working directory.
    fixed = target.is_dir() and (
        os.path.ismount(target) or Path.cwd().is_relative_to(target) or not os.access(target.parent, os.W_OK)
    )
    draft = _draft(target if fixed else target.parent)
    draft.mkdir()
    try:
        with _naming(path):
            yield draft
        written = _files(draft)
        present = {name for name in _files(target) if not name.startswith(_DRAFT)}
        kinds = _kinds(target)
        needed = {place.as_posix() for name in written for place in (Path(name), *Path(name).parents)}
        taken = needed & present - kinds.keys() | {name for name in written if (target / name).is_dir()}
        if clashes := sorted(name for name in taken if Path(name).name != MARKER):
            raise InputError(
                f"{target / clashes[0]} was not written by wearout. Move it, or name another folder."
            )
        # An output inside another, such as the model of a run, replaces what the outer one put there.
        replaced = {kind} if (target / MARKER).is_file() else set(kinds.values())
        kept = {name for name in present - written - {MARKER} if kinds.get(name) not in replaced}
        # An inner output that this one writes over goes whole, its marker too.
        for inner in {name.removesuffix(MARKER) for name in kept if name.endswith(MARKER)}:
            if any(name.startswith(inner) for name in written):
                kept -= {inner + MARKER, *(name for name in kinds if name.startswith(inner))}
        owned = {name: kinds[name] for name in kept & kinds.keys()} | dict.fromkeys(written, kind)
        (draft / MARKER).write_text(json.dumps(owned, indent=1, sort_keys=True), encoding="utf-8")
        if fixed:
            for name in written | {MARKER}:
                _move(draft / name, target / name)
            for name in present - written - kept - {MARKER}:
                (target / name).unlink()
        else:
            _swap(draft, target, kept)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    """A full disk's error names no file, or only the draft."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} was not written. {error}") from error


@contextmanager
def resumable(path: str | Path) -> Iterator[Path]:
    """Yield where work towards the folder `path` may keep checkpoints. They go once the block succeeds."""
    target = check_folder(path)
    checkpoints = target.with_name(f".{target.name}.wearout-checkpoints")
    yield checkpoints
    shutil.rmtree(checkpoints, ignore_errors=True)


def _swap(draft: Path, target: Path, kept: set[str]) -> None:
    for name in kept:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        try:  # The very same file: it may be large, or still open in a program that writes to it.
            os.link(target / name, draft / name, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(target / name, draft / name, follow_symlinks=False)
    for folder in target.rglob("*"):
        if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
            (draft / folder.relative_to(target)).mkdir(parents=True, exist_ok=True)
    if not target.exists():
        draft.rename(target)
        return
    shutil.copymode(target, draft)
    previous = target.rename(_draft(target.parent))
    try:
        draft.rename(target)
    except BaseException:
        previous.rename(target)
        raise
    shutil.rmtree(previous, ignore_errors=True)


def _kinds(folder: Path) -> dict[str, str]:
    """The kind of output that each of wearout's files under `folder` belongs to. Inner markers win."""
    kinds: dict[str, str] = {}
    inner = (
        sorted(folder.rglob(MARKER), key=lambda path: -len(path.parts)) if (folder / MARKER).is_file() else []
    )
    for marker in filter(Path.is_file, (*inner, folder.parent / MARKER)):
        try:
            listed = json.loads(marker.read_bytes()).items()
        except (ValueError, AttributeError):
            raise InputError(f"{marker} is damaged. Remove the folder, or name another.") from None
        files = ((marker.parent / name, kind) for name, kind in listed)
        kinds = {
            f.relative_to(folder).as_posix(): kind for f, kind in files if f.is_relative_to(folder)
        } | kinds
    return kinds


def _files(folder: Path) -> set[str]:
    return {p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_symlink() or not p.is_dir()}


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def _draft(folder: Path) -> Path:
    return folder / f"{_DRAFT}{secrets.token_hex(6)}"


def _check_writable(folder: Path, path: str | Path) -> None:
    nearest = next(ancestor for ancestor in (folder, *folder.parents) if ancestor.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {path}: {nearest} is not a writable folder.")
