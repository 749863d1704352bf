"""Checkpoints of finished fits, so that a killed job resumes. Each is named by a hash of its inputs."""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import polars as pl
from xxhash import xxh3_128

from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.data.similar.embeddings import Embeddings
from wearout.errors import InputError
from wearout.rankers.bundle import load_ranker, write_ranker
from wearout.rankers.registry import code_digest, ranker_type
from wearout.runtime.outputs import new_file, new_folder
from wearout.runtime.progress import notes
from wearout.training.model_selector import FittedModel, ModelSelector
from wearout.training.specs import Auto, ModelSpec

LARGEST_ARRAY = 32_000_000
"""In bytes. A larger array is computed again rather than saved."""

_COSTS = "costs.json"
_LOG_CONTENTS = [each.name for each in fields(Log) if each.name not in ("source_row", "reading", "index")]
"""The fields of a log that a fit can depend on. The others describe the files that it came from."""
_UNREADABLE = (OSError, ValueError, LookupError, EOFError, BadZipFile)


def fingerprint(*parts: Any) -> str:
    """A hash of logs, arrays, model specifications and plain values."""
    digest = xxh3_128(version("wearout").encode())

    def add(part: Any) -> None:
        if isinstance(part, Log):
            add({name: getattr(part, name) for name in _LOG_CONTENTS})
        elif isinstance(part, Labels):
            add((part.codes, part.vocabulary.keys, part.vocabulary.values.dtype))
        elif isinstance(part, Embeddings):
            add(part.fingerprint)
        elif isinstance(part, ModelSpec):
            add((part.name, code_digest(ranker_type(part.name)), part.settings.model_dump_json()))
        elif isinstance(part, Auto):
            add((part.candidates, part.time_budget))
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
    """A selector that saves its fits in the training's `checkpoints` folder, if any, and reuses them."""

    def cached_array(self, compute: Callable[[], np.ndarray], *depends_on: Any) -> np.ndarray:
        """An array that follows from the training and `depends_on`, computed only if it has no checkpoint."""
        path = self._path("array", self.validator.cache_key, *depends_on)
        if path is None:
            return compute()
        with suppress(*_UNREADABLE), path.open("rb") as file:
            return np.load(file, allow_pickle=False)["array"]
        array = compute()
        if array.nbytes <= LARGEST_ARRAY:
            with _optional_checkpoint(), new_file(path) as draft, draft.open("wb") as file:
                np.savez(file, array=array)
        return array

    def _fit(self, spec: ModelSpec | Auto, deadline: float) -> FittedModel:
        # Of the fits, only `auto` depends on how the validation rows are measured.
        folder = self._path("fitted", spec, self.validator.cache_key if isinstance(spec, Auto) else None)
        if folder is None:
            return super()._fit(spec, deadline)
        if fitted := _load(folder):
            notes.info("Resuming: %s with seed %d is fitted already.", fitted.ranker.name, self.training.seed)
            return fitted
        fitted = super()._fit(spec, deadline)
        if deadline == math.inf or not fitted.ranker.training_notes:  # Never reuse a fit that was cut short.
            with _optional_checkpoint():
                _save(fitted, folder)
        return fitted

    def _path(self, kind: str, *depends_on: Any) -> Path | None:
        folder = self.training.checkpoints
        return None if folder is None else folder / f"{kind}-{fingerprint(self._fingerprint, *depends_on)}"

    @cached_property
    def _fingerprint(self) -> str:
        training = self.training
        return fingerprint(training.log, training.train, training.validation, training.seed)


@contextmanager
def _optional_checkpoint() -> Iterator[None]:
    """Failing to write a checkpoint must not fail the job."""
    try:
        yield
    except (OSError, InputError) as error:
        notes.warning("Could not write a checkpoint, so a rerun would repeat this work: %s", error)


def _save(fitted: FittedModel, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with new_folder(folder, "checkpoint") as draft:
        fitted.ranker.save_training_state(draft)
        (draft / _COSTS).write_text(json.dumps({"seconds": fitted.seconds}), encoding="utf-8")
        write_ranker(fitted.ranker, draft)  # Last, so that its checksums cover the files above.


def _load(folder: Path) -> FittedModel | None:
    """The saved fit, or None if it is missing or damaged."""
    try:
        ranker, costs = load_ranker(folder), json.loads((folder / _COSTS).read_bytes())
        ranker.load_training_state(folder)
    except _UNREADABLE:
        return None
    return FittedModel(ranker, costs["seconds"])
