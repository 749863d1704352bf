"""Finished work that outlives a kill. Each piece is filed under a hash of all that it depends on."""

import json
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import polars as pl
from pydantic import TypeAdapter
from xxhash import xxh3_128

from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.errors import InputError
from wearout.evaluation.protocol import Protocol
from wearout.rankers.base import Training
from wearout.rankers.bundle import load_ranker, write_ranker
from wearout.rankers.effects import PositionBias
from wearout.rankers.neural.ranker import NeuralRanker
from wearout.rankers.neural.training.process import Epoch
from wearout.rankers.registry import code_digest, ranker_type
from wearout.runtime.outputs import new_file, new_folder
from wearout.runtime.progress import notes
from wearout.training.model_selector import Auto, FittedModel, ModelSelector, ModelSpec

LARGEST_ARRAY = 32_000_000
"""Bytes. A larger result is computed again rather than kept."""

_COSTS, _WEIGHTS = "costs.json", "warm-start.npz"
_UNREADABLE = (OSError, ValueError, LookupError, EOFError, BadZipFile)


def fingerprint(*parts: Any) -> str:
    """A hash of logs, arrays, recipes, protocols and plain values."""
    digest = xxh3_128(version("wearout").encode())

    def add(part: Any) -> None:
        if isinstance(part, Log):
            add(
                {
                    f.name: getattr(part, f.name)
                    for f in fields(Log)
                    if f.name not in ("source_row", "reading", "index")
                }
            )
        elif isinstance(part, Labels):
            add((part.codes, part.vocabulary.keys, part.vocabulary.values.dtype))
        elif isinstance(part, ModelSpec):
            add((part.name, code_digest(ranker_type(part.name)), part.settings.model_dump_json()))
        elif isinstance(part, Auto):
            add((part.candidates, part.time_budget))
        elif isinstance(part, Protocol):  # The rest shows in the rows themselves, or only in the marking.
            add((part.negatives, part.sampler, part.catalogue))
        elif isinstance(part, pl.DataFrame):
            add(part.write_ndjson())
        elif isinstance(part, np.ndarray):
            add((part.dtype.str, part.shape))
            digest.update(np.ascontiguousarray(part).ravel().data)
        elif isinstance(part, Mapping | tuple):
            add(len(part))
            for inner in part.items() if isinstance(part, Mapping) else part:
                add(inner)
        else:
            digest.update(repr(part).encode() + b"\0")

    add(parts)
    return digest.hexdigest()


class ResumingSelector(ModelSelector):
    """Keeps what it fits in the training's `checkpoints` folder, if any, and takes it up from there."""

    def __init__(self, training: Training, protocol: Protocol):
        super().__init__(training, protocol)
        self.protocol = protocol
        self._finished: dict[ModelSpec | Auto, FittedModel] = {}
        self._time_budget: float | None = None

    def fit(self, recipe: ModelSpec | Auto) -> FittedModel:
        if recipe not in self._finished:
            protocol = self.protocol if isinstance(recipe, Auto) else None
            folder = self._path("fitted", recipe, protocol, self._time_budget)
            fitted = _restore(folder, self.training) if folder else None
            if fitted:
                notes.info(
                    "Resuming: %s with seed %d is fitted already.", fitted.ranker.name, self.training.seed
                )
            else:
                fitted = _with_true_costs(super().fit(recipe))
                if folder:
                    _try_to_keep(lambda: _keep(fitted, self.training, folder))
            self._finished[recipe] = fitted
            if isinstance(recipe, ModelSpec):
                self._fitted[recipe] = fitted
        return self._finished[recipe]

    def choose(self, auto: Auto) -> ModelSpec:
        self._time_budget = auto.time_budget  # A fit that it may have cut short must not pass for a full one.
        try:
            return super().choose(auto)
        finally:
            self._time_budget = None

    def remembered(self, compute: Callable[[], np.ndarray], *depends_on: Any) -> np.ndarray:
        """An array that follows from the training and `depends_on`, computed only if it was not kept."""
        path = self._path("array", self.protocol, *depends_on)
        if path is None:
            return compute()
        try:
            with path.open("rb") as file:
                return np.load(file, allow_pickle=False)["array"]
        except _UNREADABLE:
            pass
        array = compute()

        def keep() -> None:
            with new_file(path) as draft, draft.open("wb") as file:
                np.savez(file, array=array)

        if array.nbytes <= LARGEST_ARRAY:
            _try_to_keep(keep)
        return array

    def _path(self, kind: str, *depends_on: Any) -> Path | None:
        folder = self.training.checkpoints
        return None if folder is None else folder / f"{kind}-{fingerprint(self._fingerprint, *depends_on)}"

    @cached_property
    def _fingerprint(self) -> str:
        training = self.training
        return fingerprint(training.log, training.train, training.validation, training.seed)


def _with_true_costs(fitted: FittedModel) -> FittedModel:
    ranker = fitted.ranker
    if not isinstance(ranker, NeuralRanker):
        return fitted
    if "torch" in sys.modules:  # It then trained here, so the peak is that of all this process ever did.
        ranker.peak_memory = None
    # A fit that resumed halfway has spent more time than this process saw.
    return FittedModel(ranker, max(fitted.seconds, sum(epoch.seconds for epoch in ranker.epochs)))


def _try_to_keep(write: Callable[[], None]) -> None:
    try:
        write()
    except (OSError, InputError) as error:
        notes.warning("Could not write a checkpoint, so a rerun would repeat this work: %s", error)


def _keep(fitted: FittedModel, training: Training, folder: Path) -> None:
    ranker = fitted.ranker
    costs: dict[str, Any] = {"seconds": fitted.seconds}
    if attention := PositionBias.if_fitted(training):  # The marking uses it, if any fit has measured it.
        costs["attention"] = asdict(attention)
    shutil.rmtree(folder, ignore_errors=True)
    with new_folder(folder, "checkpoint") as draft:
        if isinstance(ranker, NeuralRanker):
            costs |= {"epochs": [asdict(epoch) for epoch in ranker.epochs], "peak_memory": ranker.peak_memory}
            np.savez(draft / _WEIGHTS, allow_pickle=False, **ranker.weights)
        (draft / _COSTS).write_text(json.dumps(costs), encoding="utf-8")
        write_ranker(ranker, draft)  # Last, so that its checksums cover the files above.


def _restore(folder: Path, training: Training) -> FittedModel | None:
    try:
        ranker, costs = load_ranker(folder), json.loads((folder / _COSTS).read_bytes())
        if isinstance(ranker, NeuralRanker):
            ranker.epochs = [Epoch(**epoch) for epoch in costs["epochs"]]
            ranker.peak_memory = costs["peak_memory"]
            with np.load(folder / _WEIGHTS, allow_pickle=False) as weights:
                ranker.weights = dict(weights)
        if "attention" in costs:
            training.memo.setdefault(
                PositionBias, TypeAdapter(PositionBias).validate_python(costs["attention"])
            )
    except _UNREADABLE:
        return None
    return FittedModel(ranker, costs["seconds"])
