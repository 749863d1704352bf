"""Fitting rankers by name, `auto` among them, with one set of settings for all."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from wearout.data.log import Log
from wearout.data.splits import TRAIN, VALIDATION, Split, newest_rows
from wearout.errors import NEURAL_MODULES, InputError
from wearout.evaluation.evaluators import Evaluator, ShownEvaluator, evaluator_for
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.selection_metric import Standing
from wearout.metrics.users import FEWEST_TEST_USERS, UserSums
from wearout.rankers.base import Ranker, Settings, Training
from wearout.rankers.effects import PositionBias
from wearout.rankers.leaks import refuse_leaks
from wearout.rankers.registry import AUTO, TIME_BUDGET, ranker_type
from wearout.runtime.progress import notes, task
from wearout.runtime.settings import parse_settings
from wearout.runtime.threads import cores

VALIDATION_SHARE = 0.1

_BUDGET_KEYS = ("time_budget", "auto.time_budget")
_MOST_PROMISING_FIRST = ("ctr", "popular", "far-plus", "frec", "far", "discount", "cap", "fusion")
_HALF_A_STANDARD_ERROR = 0.62
"""The p-value of such a difference. A wider margin often keeps a rule that earns far fewer clicks."""
_FUSION_LEAST_ROWS = 200_000
"""On fewer, a network learns nothing that the rates do not tell."""
_FUSION_ROWS_A_SECOND = 2500
"""Of the log, for each core: FRec's epochs, scoring the rest with it, and the trees."""


@dataclass(frozen=True)
class ModelSpec:
    """A ranker's name and settings."""

    name: str
    settings: Settings


class AutoSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    time_budget: float = Field(TIME_BUDGET, gt=0, description="The seconds that choosing may take.")


@dataclass(frozen=True)
class Auto:
    """Whichever of some recipes, listed simplest first, does best on validation data."""

    candidates: tuple[ModelSpec, ...]
    time_budget: float = TIME_BUDGET


@dataclass(frozen=True, eq=False)
class FittedModel:
    ranker: Ranker
    seconds: float


def auto_candidates(log: Log) -> tuple[str, ...]:
    """What `auto` always considers, simplest first. `fusion` joins them where it can run in time."""
    return ("ctr", "cap", "discount", "far", "far-plus") if log.has_non_clicks else ("popular", "frec")


def recipes(names: Sequence[str], log: Log, values: Mapping[str, Any]) -> dict[str, ModelSpec | Auto]:
    """Check names and settings before any long work.

    A key applies to every model that has such a setting, and `model.key` to that model alone.
    """
    if not names:
        raise InputError("Name at least one model, as in --models ctr,far.")
    values, candidates, budget = dict(values), [], TIME_BUDGET
    if AUTO in names:
        own = {key.removeprefix("auto."): values.pop(key) for key in _BUDGET_KEYS if key in values}
        budget = parse_settings(AutoSettings, own, AUTO).time_budget
        candidates = [*auto_candidates(log), *["fusion"] * _fusion_fits(log, budget)]
    kinds = {name: ranker_type(name) for name in (*names, *candidates) if name != AUTO}
    given: dict[str, dict[str, Any]] = {name: {} for name in kinds}
    for key, value in sorted(values.items(), key=lambda pair: "." in pair[0]):
        owner, _, setting = key.rpartition(".")
        if owner and owner not in kinds:
            raise InputError(
                f"The setting '{key}' is for '{owner}', but the models here are: {', '.join(kinds)}."
            )
        takers = (
            [owner] if owner else [n for n, kind in kinds.items() if key in kind.settings_type.model_fields]
        )
        # With no taker, the model that has the most settings words the refusal.
        for name in takers or [max(kinds, key=lambda name: len(kinds[name].settings_type.model_fields))]:
            given[name][setting] = value
    found = {n: ModelSpec(n, parse_settings(kind.settings_type, given[n], n)) for n, kind in kinds.items()}
    for kind in kinds.values():
        kind.check(log)
    read = {column for kind in kinds.values() for column in kind.reads(log)}
    refuse_leaks(log, read)
    for flag, columns in (("--feature", log.features), ("--group", log.groups)):
        for unread in sorted(columns.keys() - read):
            notes.warning("%s %s is no input of %s.", flag, unread, " or ".join(map(repr, kinds)))
    return {n: Auto(tuple(found[c] for c in candidates), budget) if n == AUTO else found[n] for n in names}


def _fusion_fits(log: Log, budget: float) -> bool:
    """Judged by the log's size and not by the clock, so that the same command tries the same models."""
    most_rows = budget / 2 * _FUSION_ROWS_A_SECOND * min(cores(), 4)
    installed = all(find_spec(module) for module in NEURAL_MODULES)
    return log.has_non_clicks and _FUSION_LEAST_ROWS <= len(log) <= most_rows and installed


def training_on_all(log: Log, seed: int, checkpoints: Path | None = None) -> Training:
    """The whole log, with its newest part for validation."""
    if not log.shown.any():
        raise InputError("The log has no showings to learn from.")
    newest = newest_rows(log, VALIDATION_SHARE)
    return Training(log, log.shown & ~newest, log.shown & newest, seed, checkpoints)


def training_on_split(log: Log, split: Split, seed: int, checkpoints: Path | None = None) -> Training:
    """The log without its test rows, so that no ranker can learn from them."""
    known = split.parts <= VALIDATION
    log, parts = log.take(known), split.parts[known]
    return Training(log, log.shown & (parts == TRAIN), log.shown & (parts == VALIDATION), seed, checkpoints)


class ModelSelector:
    """Fits each recipe once, so that `auto` shares its candidates with a comparison."""

    def __init__(self, training: Training, protocol: Protocol):
        self.training, self._protocol = training, protocol
        self._fitted: dict[ModelSpec, FittedModel] = {}
        self._chosen: dict[Auto, ModelSpec] = {}

    def fit(self, recipe: ModelSpec | Auto) -> FittedModel:
        if isinstance(recipe, Auto):
            chosen = self.fit(self.choose(recipe)).ranker
            started = time.perf_counter()
            with task(f"Refitting {chosen.name}"):
                ranker = chosen.refit(self.training)
            choosing = sum(
                self._fitted[tried].seconds for tried in recipe.candidates if tried in self._fitted
            )
            return FittedModel(ranker, choosing + time.perf_counter() - started)
        if recipe not in self._fitted:
            started = time.perf_counter()
            with task(f"Fitting {recipe.name}"):
                ranker = ranker_type(recipe.name).fit(self.training, recipe.settings)
            self._fitted[recipe] = FittedModel(ranker, time.perf_counter() - started)
        return self._fitted[recipe]

    def has_fitted(self, recipe: ModelSpec) -> bool:
        return recipe in self._fitted

    def choose(self, auto: Auto) -> ModelSpec:
        """The simplest candidate within half a standard error of the best, on validation data."""
        if auto in self._chosen:
            return self._chosen[auto]
        unhurried = self.training
        marks: dict[ModelSpec, Any] = {}
        self.training = unhurried.sharing(deadline=time.monotonic() + auto.time_budget)
        try:
            for recipe in sorted(
                auto.candidates, key=lambda recipe: _MOST_PROMISING_FIRST.index(recipe.name)
            ):
                if marks and time.monotonic() > self.training.deadline and recipe not in self._fitted:
                    notes.info("No time is left to try %s (--time-budget).", recipe.name)
                elif recipe.name == "fusion" and _preferred(auto, marks).name != "far-plus":
                    notes.info("fusion is not tried: it builds on far-plus, which is not clearly ahead.")
                else:
                    marks[recipe] = self._merit(recipe)
        finally:
            self.training = unhurried
        tried = [recipe for recipe in auto.candidates if recipe in marks]
        chosen = _preferred(auto, marks)
        found = ", ".join(
            f"{recipe.name} {marks[recipe].value:.4f}" for recipe in tried if marks[recipe].value
        )
        notes.info("Chose %s. On validation data: %s.", chosen.name, found or "too few clicks to tell")
        self._chosen[auto] = chosen
        return chosen

    def validate(self, recipe: ModelSpec) -> UserSums:
        """The headline metric on the validation rows."""
        return self._exam.mark(*self._answers(recipe))[self._exam.headline]

    def _merit(self, recipe: ModelSpec) -> Standing | UserSums:
        """On shown lists, the clicks' `Standing`; elsewhere as `validate`."""
        exam = self._exam
        if not (isinstance(exam, ShownEvaluator) and exam.listwise and len(exam.rows)):
            return self.validate(recipe)
        exam.attention = PositionBias.fit(self.training, recipe.settings.retention)
        return exam.standing(self._answers(recipe)[1])

    def _answers(self, recipe: ModelSpec) -> tuple[Ranker, np.ndarray]:
        ranker = self.fit(recipe).ranker
        with task(f"Validating {recipe.name}"):
            return ranker, self._exam.answers(ranker)

    @cached_property
    def _exam(self) -> Evaluator:
        return evaluator_for(self.training.history, self.training.validation, self._protocol)


def _preferred(auto: Auto, marks: Mapping[ModelSpec, Any]) -> ModelSpec:
    """The simplest of the marked candidates that the best is not ahead of."""
    tried = [recipe for recipe in auto.candidates if recipe in marks]
    best = max(tried, key=lambda recipe: marks[recipe].value or 0)
    return next(recipe for recipe in tried if recipe is best or not _is_ahead(marks[best] - marks[recipe]))


def _is_ahead(lead: UserSums) -> bool:
    p_value = lead.p_value()
    return (
        lead.total.sum() > 0
        and int(np.count_nonzero(lead.weight)) >= FEWEST_TEST_USERS
        and p_value is not None
        and p_value < _HALF_A_STANDARD_ERROR
    )
