"""The saved-model format: a folder of data files, and a manifest that describes and checksums them."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, ValidationError

from wearout.data.attributes import with_columns
from wearout.data.labels import Labels
from wearout.data.log import HOUR, NEVER, Column, Log
from wearout.errors import InputError
from wearout.features.batch import Batch, Candidates, Past
from wearout.features.items import TALLIES, ItemRates
from wearout.rankers.base import Ranker, Settings
from wearout.rankers.registry import ranker_type
from wearout.rankers.rules.simple import BaseScore
from wearout.runtime.outputs import new_folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int
    wearout_version: str
    model: str
    settings: dict[str, Any]
    inputs: list[str]
    """The optional columns that it was trained with."""
    state: dict[str, Any]
    """What the ranker learned, other than its files: for trees, the feature order among it."""
    checksums: dict[str, str]
    """SHA-256 of each file. Under the manifest's own name stands that of the fields above."""

    def own_checksum(self) -> str:
        content = json.dumps(self.model_dump(exclude={"checksums"}), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()


def save_ranker(ranker: Ranker, path: str | Path) -> None:
    """Write a model folder, which appears whole or not at all."""
    with new_folder(path, "model") as folder:
        write_ranker(ranker, folder)


def write_ranker(ranker: Ranker, folder: Path) -> None:
    """Write a model into a new folder that is part of a larger output."""
    folder.mkdir(exist_ok=True)
    state = json.loads(json.dumps(ranker.save(folder), allow_nan=False))
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        wearout_version=version("wearout"),
        model=ranker.name,
        settings=ranker.settings.model_dump(mode="json"),
        inputs=sorted(ranker.inputs),
        state=state,
        checksums={file.relative_to(folder).as_posix(): _checksum(file) for file in files},
    )
    manifest.checksums[MANIFEST] = manifest.own_checksum()
    (folder / MANIFEST).write_text(json.dumps(manifest.model_dump(), indent=1) + "\n", encoding="utf-8")


def model_folder(path: str | Path) -> Path:
    """The folder that holds the manifest: `path`, or the model inside the output of `wearout run`."""
    given = Path(path).expanduser()
    for folder in (given, given / "model"):
        if (folder / MANIFEST).is_file():
            return folder
    raise InputError(f"{path} is not a saved model: it has no {MANIFEST}. 'wearout train' writes one.")


def load_ranker(path: str | Path) -> Ranker:
    """Open a model folder. One that is damaged, or of a newer format, raises `InputError`.

    The word `upstream` stands for the candidates' own `base_score`, which needs no training.
    """
    if str(path) == BaseScore.name and not Path(path).is_dir():
        return BaseScore(Settings())
    folder = model_folder(path)
    try:
        manifest = _read_manifest(folder)
        kind = ranker_type(manifest.model)
        settings = kind.settings_type.model_validate(manifest.settings)
        ranker = kind.load(folder, settings, frozenset(manifest.inputs), manifest.state)
        _try_out(ranker)
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime, safetensors and Polars each raise kinds of their own.
        invalid = isinstance(error, ValidationError | json.JSONDecodeError)
        reason = f"{MANIFEST} is not valid" if invalid else str(error).partition("\n")[0][:200]
        raise InputError(
            f"The model in {folder} is damaged: {reason}. Restore it, or train it again."
        ) from None
    return ranker


class _NothingShown:
    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        return ItemRates(
            np.zeros((len(item), 1 + len(spans), len(TALLIES)), np.float32), np.full(len(item), NEVER)
        )


def _try_out(ranker: Ranker) -> None:
    """Score a made-up user, so that files which do not fit each other fail now rather than in use."""
    user, times = Labels.encode(pl.Series([0, 0])), np.array([0, HOUR])
    columns: dict[str, Column] = dict.fromkeys(ranker.inputs - {"published"}, user)
    numbers = [name for name, kind in ranker.feature_kinds.items() if kind == "number"]
    columns |= dict.fromkeys(("position", "base_score", "dwell", "age", *numbers), np.ones(2, np.float32))
    log = Log("rows", user, user, times, times, np.ones(2, bool), np.arange(2))
    log = with_columns(log, columns, set(ranker.groups))
    with np.errstate(all="ignore"):
        scores = ranker.score(Batch.for_user(Past.of(log), Candidates.of(log), _NothingShown()))
    if scores.shape != (2,) or not np.isfinite(scores).all():
        raise ValueError("it gives no finite scores")


def _read_manifest(folder: Path) -> Manifest:
    document = json.loads((folder / MANIFEST).read_bytes(), parse_constant=int)  # Refuses NaN.
    if isinstance(found := document["format_version"], int) and found > FORMAT_VERSION:
        raise InputError(
            f"The model in {folder} has format version {found}, and this wearout reads up to "
            f"{FORMAT_VERSION}. Upgrade wearout."
        )
    manifest = Manifest.model_validate(document)
    if manifest.checksums.get(MANIFEST) != manifest.own_checksum():
        raise ValueError(f"{MANIFEST} was changed")
    for name, expected in manifest.checksums.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
            raise ValueError(f"{name} is missing")
        if name != MANIFEST and _checksum(folder / name) != expected:
            raise ValueError(f"{name} fails its checksum")
    return manifest


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
