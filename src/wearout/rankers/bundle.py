"""Saving a ranker as a folder of data files with a manifest, and loading it again."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import ValidationError

from wearout.data.attributes import with_columns
from wearout.data.labels import Labels
from wearout.data.log import HOUR, NEVER, Column, Log
from wearout.errors import InputError
from wearout.features.batch import Batch, Candidates, Past
from wearout.features.items import TALLIES, ItemRates
from wearout.rankers.base import Ranker, Settings
from wearout.rankers.manifest import MANIFEST, model_folder, model_id, read_manifest, write_manifest
from wearout.rankers.model_history import ModelHistory
from wearout.rankers.registry import ranker_type
from wearout.rankers.rules.simple import BaseScore
from wearout.runtime.outputs import complete_version, new_folder


def save_ranker(ranker: Ranker, path: str | Path) -> None:
    """Write a model folder, which appears whole or not at all. The model that was there is kept."""
    with new_folder(path, "model") as draft:
        write_ranker(ranker, draft)
        ModelHistory(Path(path).expanduser()).prepare_replacement()


def write_ranker(ranker: Ranker, folder: Path) -> None:
    """Write a model into a new folder that is part of a larger output."""
    folder.mkdir(exist_ok=True)
    state = json.loads(json.dumps(ranker.save(folder), allow_nan=False))
    write_manifest(
        folder,
        wearout_version=version("wearout"),
        model=ranker.name,
        settings=ranker.settings.model_dump(mode="json"),
        inputs=sorted(ranker.inputs),
        trained_until=ranker.trained_until,
        similar_threshold=ranker.similar_threshold,
        notes=list(ranker.training_notes),
        state=state,
    )


def load_ranker(path: str | Path) -> Ranker:
    """Open a model folder. One that is damaged, or of a newer format, raises `InputError`.

    The word `upstream` stands for the candidates' own `base_score`, which needs no training.
    """
    if is_upstream(path):
        return BaseScore(Settings())
    return load_with_id(model_folder(path))[0]


def is_upstream(path: str | Path) -> bool:
    """Whether a model argument is the word `upstream`, and not a folder of that name."""
    return str(path) == BaseScore.name and not Path(path).is_dir()


def load_with_id(folder: Path) -> tuple[Ranker, str]:
    """Load a model and its id. If the model is replaced meanwhile, start again, so as never to mix two."""
    while True:
        source, loaded_id = before = complete_version(folder), model_id(folder)
        try:
            ranker = _load(source)
        except InputError:
            if (complete_version(folder), model_id(folder)) == before:
                raise
        else:
            if loaded_id and (complete_version(folder), model_id(folder)) == before:
                ranker.model_id = loaded_id
                return ranker, loaded_id


def _load(folder: Path) -> Ranker:
    try:
        manifest = read_manifest(folder)
        kind = ranker_type(manifest.model)
        settings = kind.settings_type.model_validate(manifest.settings)
        ranker = kind.load(folder, settings, frozenset(manifest.inputs), manifest.state)
        ranker.trained_until, ranker.training_notes = manifest.trained_until, tuple(manifest.notes)
        ranker.similar_threshold = manifest.similar_threshold
        _try_out(ranker)
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime, safetensors and Polars each raise their own exception types.
        invalid = isinstance(error, ValidationError | json.JSONDecodeError)
        reason = f"{MANIFEST} is not valid" if invalid else str(error).partition("\n")[0][:200]
        raise InputError(
            f"The model in {folder} is damaged: {reason}. Restore it, or train it again."
        ) from None
    return ranker


class _NoImpressions:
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
        scores = ranker.score(Batch.for_user(Past.of(log), Candidates.of(log), _NoImpressions()))
    if scores.shape != (2,) or not np.isfinite(scores).all():
        raise ValueError("it gives no finite scores")
