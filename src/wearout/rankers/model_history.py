"""Copies of the models that a folder held before, for rollbacks and for a server that refused a new one."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from wearout.errors import InputError
from wearout.rankers.manifest import model_folder, model_id, read_manifest
from wearout.runtime.outputs import complete_version, new_file, new_folder
from wearout.runtime.progress import notes

HISTORY = ".wearout-history"
MODELS_KEPT = 5

Mark = Literal["served", "promoted", "restored"]
"""`served`: a server took the model. `promoted` and `restored`: `promote` or `rollback` chose it."""
_MARKS: tuple[Mark, ...] = ("served", "promoted", "restored")
_ORDER = "order"


class ModelHistory:
    """The hidden subfolder in which a model folder keeps its earlier models.

    It has a subfolder for each model, named by the model's id. The text file `order` lists the ids, newest
    first, and a text file for each `Mark` names one id. A marked model is kept however old it is.
    """

    def __init__(self, folder: Path):
        self.folder = folder
        self._root = folder / HISTORY

    @classmethod
    def of(cls, path: str | Path) -> "ModelHistory":
        """The history of a model folder, or of the model in the output of `wearout run`."""
        given = Path(path).expanduser()
        for folder in (given, given / "model"):
            if (folder / HISTORY).is_dir():  # The current model may have lost its manifest.
                return cls(folder)
        return cls(model_folder(path))

    def ids(self) -> list[str]:
        """The ids of the kept models, newest first."""
        listed = dict.fromkeys([*self._read(_ORDER), *self._read("served")])
        return [kept for kept in listed if self.path_of(kept).is_dir()]

    def path_of(self, kept: str) -> Path:
        return self._root / kept

    def marked(self, mark: Mark) -> str | None:
        """The id of the model that has a mark."""
        return next(iter(self._read(mark)), None)

    def set_mark(self, mark: Mark, marked: str) -> None:
        self._write(mark, [marked])

    def prepare_replacement(self) -> None:
        """Keep the folder's model, which is about to be replaced. A damaged one is not kept.

        A failure is only logged: losing the new model would be worse than losing the old one.
        """
        current = model_id(self.folder)
        if current is None:
            return
        try:
            for mark in ("promoted", "restored"):
                (self._root / mark).unlink(missing_ok=True)
            self.add(current, lambda draft: copy_model(self.folder, draft))
            self._put_first(current)
        except (OSError, ValueError) as error:
            notes.warning("The model that was in %s is not kept for a rollback: %s", self.folder, error)

    def add(self, added: str, write: Callable[[Path], None]) -> None:
        """Keep a model, unless it is kept already. `write` puts its files into an empty folder."""
        if not self.path_of(added).is_dir():
            with new_folder(self.path_of(added), "model") as draft:
                write(draft)
        if added not in self._read(_ORDER):
            self._put_first(added)

    def _put_first(self, first: str) -> None:
        """Make a model the newest, and remove those that are too old to keep."""
        order = list(dict.fromkeys([first, *self._read(_ORDER)]))
        marked = {self.marked(mark) for mark in _MARKS}
        dropped = [old for old in order[MODELS_KEPT:] if old not in marked]
        self._write(_ORDER, [kept for kept in order if kept not in dropped])
        for old in dropped:
            shutil.rmtree(self.path_of(old), ignore_errors=True)

    def _read(self, name: str) -> list[str]:
        try:
            words = (self._root / name).read_text(encoding="ascii", errors="replace").split()
        except OSError:
            return []
        return [word for word in words if word.isalnum()]  # An id is used as a file name.

    def _write(self, name: str, ids: list[str]) -> None:
        with new_file(self._root / name) as draft:
            draft.write_text("".join(f"{listed}\n" for listed in ids), encoding="ascii")


def copy_model(source: Path, destination: Path) -> None:
    """Copy a model's own files, and raise `ValueError` unless they pass their checksums."""
    source = complete_version(source)
    for name in read_manifest(source).checksums:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / name, destination / name)
    read_manifest(destination)  # The source may have been replaced during the copy.


def rollback(model: str | Path, *, to: str | None = None) -> str:
    """Bring back the model that was in a folder before. The model that it replaces is kept in turn.

    A server that watches the folder switches to the restored model without testing it on recent events,
    unless it has refused that model before.

    Args:
        model: A model folder, or the output folder of `run`.
        to: The id of an earlier model, as `/healthz` shows it. By default, the previous model.

    Returns:
        The id of the model that is now in the folder.

    Raises:
        InputError: The folder has kept no such model, or the kept copy is damaged.
    """
    history = ModelHistory.of(model)
    current = model_id(history.folder)
    earlier = [kept for kept in history.ids() if kept != current]
    if to is not None and to == current:
        return to
    if not earlier:
        raise InputError(f"{model} has no earlier model to bring back.")
    if to is not None and to not in earlier:
        raise InputError(f"{model} has no earlier model '{to}'. It has, newest first: {', '.join(earlier)}.")
    chosen = to or earlier[0]
    with new_folder(history.folder, "model") as draft:
        try:
            copy_model(history.path_of(chosen), draft)
        except ValueError as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"The kept copy of the model {chosen} is damaged: {reason}.") from None
        restored = model_id(draft) or chosen
        history.prepare_replacement()
        history.set_mark("restored", restored)
    return restored


def promote(model: str | Path) -> str:
    """Make servers take a folder's current model, even if it ranks recent events worse than the served one.

    This holds for running servers and for those that start later, until the model is replaced.

    Args:
        model: A model folder, or the output folder of `run`.

    Returns:
        The model's id, which `/healthz` shows once it is served.

    Raises:
        InputError: The folder holds no model.
    """
    folder = model_folder(model)
    promoted = model_id(folder)
    if promoted is None:
        raise InputError(f"The manifest in {folder} cannot be read.")
    ModelHistory(folder).set_mark("promoted", promoted)
    return promoted
