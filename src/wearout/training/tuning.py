"""Searching a ranker's settings with Optuna. Nothing here is given a test row."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wearout.errors import InputError
from wearout.evaluation.compare import describe
from wearout.evaluation.evaluators import evaluator_for
from wearout.runtime.progress import notes, task
from wearout.runtime.settings import parse_settings
from wearout.training.checkpoints import ResumingSelector
from wearout.training.model_selector import ModelSelector, ModelSpec
from wearout.training.search_space import Range, Span

_DRAWS = 100
"""Settings that do not fit together cost no trial: they are drawn again, this often at most."""
_HOPELESS = 3
"""If this many trials fail from the start, the settings are not the cause."""


@dataclass(frozen=True)
class Attempt:
    """One trial. The first has the settings that the search began with."""

    settings: dict[str, Any]
    """Those that are searched."""
    value: float | None
    """The headline metric on the validation rows, averaged over the seeds; None if the trial failed."""
    seconds: float
    error: str | None = None


@dataclass(frozen=True)
class Search:
    metric: str
    ranges: dict[str, Range]
    fixed: dict[str, Any]
    """The settings that the user gave."""
    trials: tuple[Attempt, ...]

    @property
    def best(self) -> Attempt:
        """The earliest, among equals."""
        return max(self.trials, key=lambda trial: -np.inf if trial.value is None else trial.value)

    @property
    def settings(self) -> dict[str, Any]:
        """What it takes to fit the best trial again."""
        return {name: value for name, value in (self.fixed | self.best.settings).items() if value is not None}


def validation_metric(fitter: ResumingSelector) -> str:
    """The metric to tune for. Refuses validation rows that cannot give it."""
    exam = evaluator_for(fitter.training.history, fitter.training.validation, fitter.protocol)
    if not exam.clicked.any() or (exam.log.has_non_clicks and exam.clicked.all()):
        raise InputError(
            f"There is nothing to tune on: {exam.clicked.sum():,} of the {len(exam.rows):,} validation "
            "rows were clicked. Use more of the log, or give validation a larger share with --fractions."
        )
    return exam.headline


def search(
    start: ModelSpec,
    ranges: Mapping[str, Range],
    fitters: Sequence[ResumingSelector],
    trials: int,
    metric: str,
) -> Search:
    """Try `start`, then what Optuna's TPE suggests, with each fitter's seed.

    A rerun asks the seeded sampler the same questions and is told the kept answers, so it needs none of
    Optuna's own state, and ends exactly as an unbroken search does.
    """
    import optuna

    kind, given = type(start.settings), start.settings.model_dump(mode="json")
    fixed = {name: given[name] for name in given if name in start.settings.model_fields_set - ranges.keys()}
    attempts: list[Attempt] = []
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        sampler = optuna.samplers.TPESampler(seed=fitters[0].training.seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)

    def draw() -> tuple[Any, ModelSpec]:
        for _ in range(_DRAWS):
            trial = study.ask()
            values = {name: _suggest(trial, name, within) for name, within in ranges.items()}
            try:
                return trial, ModelSpec(start.name, parse_settings(kind, fixed | values, start.name))
            except InputError as error:
                study.tell(trial, -np.inf)
                refusal = error
        raise refusal

    with task(f"Tuning {start.name}", trials) as advance:
        for number in range(1, trials + 1):
            trial, recipe = draw() if number > 1 else (None, start)
            tried = recipe.settings.model_dump(mode="json", include=set(ranges))
            started = time.perf_counter()
            try:
                values, seconds = np.transpose([_validated(recipe, fitter) for fitter in fitters])
                attempts.append(Attempt(tried, float(values.mean()), float(seconds.sum())))
            except Exception as error:
                if number >= min(_HOPELESS, trials) and all(attempt.error for attempt in attempts):
                    raise
                attempts.append(Attempt(tried, None, time.perf_counter() - started, describe(error)))
            value = attempts[-1].value
            if trial is not None:
                study.tell(trial, -np.inf if value is None else value)
            outcome = f"failed: {attempts[-1].error}" if value is None else f"{metric.upper()} {value:.4f}"
            notes.info("%s, trial %d of %d: %s", start.name, number, trials, outcome)
            advance(1)
    return Search(metric, dict(ranges), fixed, tuple(attempts))


def _suggest(trial: Any, name: str, within: Range) -> Any:
    if not isinstance(within, Span):  # By place, since Optuna takes only scalars as choices.
        return within[trial.suggest_categorical(name, range(len(within)))]
    if isinstance(within.low, int) and isinstance(within.high, int):
        return trial.suggest_int(name, within.low, within.high, log=within.low > 0)
    value = trial.suggest_float(name, within.low, within.high, log=within.low > 0)
    return min(max(float(f"{value:.3g}"), within.low), within.high)


def _validated(recipe: ModelSpec, fitter: ResumingSelector) -> np.ndarray:
    """The metric, and the seconds that it took."""

    def validate() -> np.ndarray:
        started = time.perf_counter()
        # A fitter of its own, so that no trial's model stays in memory or on disk.
        value = ModelSelector(fitter.training, fitter.protocol).validate(recipe).value
        if value is None or not np.isfinite(value):
            raise FloatingPointError("its validation score is not a number")
        return np.array([value, time.perf_counter() - started])

    return fitter.remembered(validate, "validation", recipe)
