"""Saved models as arguments: opening them, and reading a log with the columns that they need."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from wearout.api.model import Model
from wearout.api.required_inputs import check_inputs, reading_for
from wearout.data.log import Log
from wearout.errors import InputError
from wearout.evaluation.compare import Entry
from wearout.io.options import ReadOptions
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_ranker
from wearout.rankers.registry import is_registered
from wearout.runtime.settings import comma_separated
from wearout.training.specs import Auto, ModelSpec

ModelArgument = str | Path | Model
"""The name of a ranker to fit, a saved model's folder, or a `Model`."""


class NamedModels:
    """The models that a caller named for a comparison, by label.

    Attributes:
        baseline: The label of the baseline, if one was named.
    """

    def __init__(
        self,
        models: Sequence[ModelArgument] | Mapping[str, ModelArgument] | ModelArgument | None,
        baseline: ModelArgument | None,
    ):
        self._models: dict[str, str | Ranker] = {}
        if isinstance(models, Mapping):
            self._models = {label: _opened(model) for label, model in models.items()}
        elif isinstance(models, Path | Model):
            self._add(models)
        elif models is not None:
            self.add(comma_separated(models) if isinstance(models, str) else models)
        if models is not None and not self._models:
            raise InputError("Name at least one model, as in --models ctr,far.")
        self.baseline = None if baseline is None else self._add(baseline)

    def add(self, models: Iterable[ModelArgument]) -> None:
        for model in models:
            self._add(model)

    def add_first(self, name: str) -> None:
        """Put a ranker in front of the others, unless its name is a label already."""
        if name not in self._models:
            self._models = {name: name, **self._models}

    @property
    def to_fit(self) -> list[str]:
        """The names of the rankers that are not saved."""
        return [model for model in self._models.values() if isinstance(model, str)]

    @property
    def trained_until(self) -> int | None:
        """The time of the newest event that a saved model is known to have been trained on."""
        return max(filter(None, (ranker.trained_until for ranker in self._saved)), default=None)

    def reading(self, reading: ReadOptions) -> ReadOptions:
        """The reading options, with the extra columns that the saved models need."""
        for ranker in self._saved:
            reading = reading_for(ranker, reading)
        return reading

    def check_inputs(self, log: Log) -> None:
        """Refuse a log that lacks what a saved model was trained with."""
        for ranker in self._saved:
            check_inputs(ranker, log, log)

    def entries(self, specs: Mapping[str, ModelSpec | Auto]) -> dict[str, Entry]:
        """What to add to a `Comparison`, given the specification of each name in `to_fit`."""
        return {label: specs[own] if isinstance(own, str) else own for label, own in self._models.items()}

    @property
    def _saved(self) -> list[Ranker]:
        return [model for model in self._models.values() if isinstance(model, Ranker)]

    def _add(self, model: ModelArgument) -> str:
        """Add a model unless it is there already, and return its label."""
        if not isinstance(model, Model):
            if str(model) not in self._models:
                self._models[str(model)] = _opened(model)
            return str(model)
        for label, known in self._models.items():
            if known is model.ranker:
                return label
        label = f"saved {model.name}"
        if label in self._models:
            label += f" {len(self._saved) + 1}"
        self._models[label] = model.ranker
        return label


def _opened(model: ModelArgument) -> str | Ranker:
    """A saved model's ranker, or else the name. A name wins over a folder, which can be given as `./far`."""
    if isinstance(model, Model):
        return model.ranker
    if not isinstance(model, str | Path):
        raise InputError(f"A model is a ranker's name, a model's folder or a Model, not {model!r}.")
    if isinstance(model, str) and (is_registered(model) or not (os.sep in model or Path(model).is_dir())):
        return model
    return load_ranker(model)
