"""Fitting rankers, and choosing among them on validation data, as `auto` does."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from wearout.data.attributes import has_own_similar
from wearout.data.log import Log
from wearout.data.schema import SIMILAR
from wearout.data.splits import TRAIN, VALIDATION, Split, newest_rows
from wearout.errors import InputError
from wearout.metrics.users import FEWEST_TEST_USERS, UserSums
from wearout.rankers.base import Ranker, Training
from wearout.rankers.registry import ranker_type
from wearout.runtime.progress import notes, task
from wearout.training.specs import Auto, ModelSpec

VALIDATION_SHARE = 0.1

_FITTING_ORDER = ("upstream", "ctr", "popular", "far-plus", "frec-plus", "frec", "far", "discount", "cap")
"""A quick baseline, then the likeliest winners, so that a time budget leaves out the least useful fits."""
_HALF_A_STANDARD_ERROR = 0.62
"""The p-value of such a difference. A wider margin often keeps a simple rule that earns far fewer clicks."""


class ValidationScore(Protocol):
    """How well one ranker did on the validation rows. Subtracting another's gives a paired difference."""

    @property
    def value(self) -> float | None: ...

    def __sub__(self, other: Self) -> UserSums: ...


class Validator(Protocol):
    """Measures rankers on the validation rows. `evaluation.validation` implements it."""

    @property
    def cache_key(self) -> tuple[object, ...]:
        """What its measurements depend on, besides the rows and the ranker."""

    def headline_metric(self, ranker: Ranker) -> UserSums:
        """The metric that tuning maximises."""

    def selection_metric(self, ranker: Ranker) -> ValidationScore:
        """The metric by which `auto` chooses."""


@dataclass(frozen=True, eq=False)
class FittedModel:
    ranker: Ranker
    seconds: float


@dataclass(frozen=True)
class Choice:
    """The outcome of `auto`'s selection."""

    spec: ModelSpec
    tried: tuple[ModelSpec, ...]
    notes: tuple[str, ...]
    """What the time budget cut short, if anything."""


def training_on_all(log: Log, seed: int, checkpoints: Path | None = None) -> Training:
    """The whole log, with its newest part for validation."""
    if not log.shown.any():
        raise InputError("The log has no impressions to learn from.")
    newest = newest_rows(log, VALIDATION_SHARE)
    return Training(log, log.shown & ~newest, log.shown & newest, seed, checkpoints)


def training_on_split(log: Log, split: Split, seed: int, checkpoints: Path | None = None) -> Training:
    """The log without its test rows, so that no ranker can learn from them."""
    known = split.parts <= VALIDATION
    log, parts = log.take(known), split.parts[known]
    return Training(log, log.shown & (parts == TRAIN), log.shown & (parts == VALIDATION), seed, checkpoints)


class ModelSelector:
    """Fits models on one `Training`. Each is fitted once, so `auto` and a comparison share their fits."""

    def __init__(self, training: Training, validator: Validator):
        self.training, self.validator = training, validator
        self._fitted: dict[ModelSpec | Auto, FittedModel] = {}
        self._choices: dict[Auto, Choice] = {}

    def fit(self, spec: ModelSpec | Auto, deadline: float = math.inf) -> FittedModel:
        """The fitted model. For `Auto`, that is its choice, fitted again with the validation rows."""
        if spec not in self._fitted:
            self._fitted[spec] = self._fit(spec, deadline)
        return self._fitted[spec]

    def choose(self, auto: Auto) -> Choice:
        """The simplest candidate that is within half a standard error of the best, on validation data."""
        if auto not in self._choices:
            self._choices[auto] = self._choose(auto)
        return self._choices[auto]

    def refit(self, choice: Choice, training: Training) -> Ranker:
        """The chosen ranker, fitted again on all rows of `training`, with no time limit."""
        with task(f"Refitting {choice.spec.name}"):
            ranker = self.fit(choice.spec).ranker.refit(training)
        ranker.training_notes = choice.notes
        _note_training_log(ranker, training)
        return ranker

    def _fit(self, spec: ModelSpec | Auto, deadline: float) -> FittedModel:
        if isinstance(spec, Auto):
            choice = self.choose(spec)
            choosing = sum(self.fit(tried).seconds for tried in choice.tried)
            started = time.perf_counter()
            ranker = self.refit(choice, self.training)
            return FittedModel(ranker, choosing + time.perf_counter() - started)
        started = time.perf_counter()
        with task(f"Fitting {spec.name}"):
            ranker = ranker_type(spec.name).fit(self.training.sharing(deadline=deadline), spec.settings)
        _note_training_log(ranker, self.training)
        if time.monotonic() > deadline:
            ranker.training_notes = (f"The time budget ran out while {spec.name} was being fitted.",)
        # A fit that resumed from a checkpoint has taken more time than this process saw.
        return FittedModel(ranker, max(time.perf_counter() - started, sum(ranker.fit_costs.epoch_seconds)))

    def _choose(self, auto: Auto) -> Choice:
        deadline = math.inf if auto.time_budget is None else time.monotonic() + auto.time_budget
        scores: dict[ModelSpec, ValidationScore] = {}
        for spec in sorted(auto.candidates, key=lambda spec: _FITTING_ORDER.index(spec.name)):
            if not scores or spec in self._fitted or time.monotonic() <= deadline:
                ranker = self.fit(spec, deadline).ranker
                with task(f"Validating {spec.name}"):
                    scores[spec] = self.validator.selection_metric(ranker)
        scores = {spec: scores[spec] for spec in auto.candidates if spec in scores}
        chosen = _simplest_near_best(scores)

        cuts = [note for spec in scores for note in self.fit(spec).ranker.training_notes]
        if skipped := [spec.name for spec in auto.candidates if spec not in scores]:
            cuts.append(f"The time budget left no time to try {', '.join(skipped)}.")
        for note in cuts:
            notes.warning("%s", note)
        notes.info(
            "Chose %s on the validation rows, among %s.", chosen.name, ", ".join(s.name for s in scores)
        )
        return Choice(chosen, tuple(scores), tuple(cuts))


def describe_error(error: Exception) -> str:
    """Why a fit failed, in one message. The type is named unless the error was written for users."""
    if isinstance(error, InputError | ChildProcessError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _note_training_log(ranker: Ranker, training: Training) -> None:
    """Record what a saved model must know about the log that it was fitted on."""
    log, ranker.trained_until = training.log, _newest_time(training)
    if SIMILAR in ranker.inputs and log.embeddings is not None and not has_own_similar(log):
        ranker.similar_threshold = log.embeddings.threshold


def _newest_time(training: Training) -> int:
    return int(training.log.time.max())


def _simplest_near_best(scores: Mapping[ModelSpec, ValidationScore]) -> ModelSpec:
    """The first candidate that the best is not ahead of. They come simplest first."""
    best = max(scores.values(), key=lambda score: score.value or 0)
    return next(spec for spec, score in scores.items() if score is best or not _is_ahead(best - score))


def _is_ahead(lead: UserSums) -> bool:
    p_value = lead.p_value()
    return (
        lead.total.sum() > 0
        and int(np.count_nonzero(lead.weight)) >= FEWEST_TEST_USERS
        and p_value is not None
        and p_value < _HALF_A_STANDARD_ERROR
    )
