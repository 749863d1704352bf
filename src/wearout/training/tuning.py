"""Searching a ranker's settings with Optuna. It sees training and validation rows, never test rows."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wearout.errors import InputError
from wearout.runtime.progress import notes, task
from wearout.runtime.settings import parse_settings
from wearout.training.checkpoints import ResumingSelector
from wearout.training.model_selector import ModelSelector, describe_error
from wearout.training.search_space import Range, Span
from wearout.training.specs import ModelSpec

_MOST_DRAWS = 100
"""An invalid combination of settings does not use up a trial. It is drawn again, up to this many times."""
_MOST_EARLY_FAILURES = 3
"""If this many trials fail before any succeeds, the settings are not the cause, and the search stops."""


@dataclass(frozen=True)
class TuningTrial:
    """One trial. The first has the settings that the search began with."""

    settings: dict[str, Any]
    """Only the settings that are searched."""
    value: float | None
    """The headline metric on the validation rows, averaged over the seeds; None if the trial failed."""
    seconds: float
    error: str | None = None


@dataclass(frozen=True)
class Search:
    """One model's search, with all its trials."""

    metric: str
    ranges: dict[str, Range]
    fixed: dict[str, Any]
    """The settings that the user gave."""
    trials: tuple[TuningTrial, ...]

    @property
    def best(self) -> TuningTrial:
        """The trial with the highest value; of several, the earliest."""
        return max(self.trials, key=lambda trial: -np.inf if trial.value is None else trial.value)

    @property
    def settings(self) -> dict[str, Any]:
        """All the settings needed to fit the best trial again."""
        return {name: value for name, value in (self.fixed | self.best.settings).items() if value is not None}


def search(
    start: ModelSpec,
    ranges: Mapping[str, Range],
    selectors: Sequence[ResumingSelector],
    trials: int,
    metric: str,
) -> Search:
    """Try `start`, then what Optuna's TPE suggests, with each selector's seed.

    The sampler is seeded, and each trial's result has a checkpoint. So a rerun after a kill replays the same
    trials without fitting them, needs none of Optuna's own storage, and ends as an unbroken search does.
    """
    import optuna

    kind, given = type(start.settings), start.settings.model_dump(mode="json")
    fixed = {name: given[name] for name in given if name in start.settings.model_fields_set - ranges.keys()}
    finished: list[TuningTrial] = []
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        sampler = optuna.samplers.TPESampler(seed=selectors[0].training.seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)

    def draw() -> tuple[Any, ModelSpec]:
        for _ in range(_MOST_DRAWS):
            trial = study.ask()
            values = {name: _suggest(trial, name, values_range) for name, values_range in ranges.items()}
            try:
                return trial, ModelSpec(start.name, parse_settings(kind, fixed | values, start.name))
            except InputError as error:
                study.tell(trial, -np.inf)
                refusal = error
        raise refusal

    with task(f"Tuning {start.name}", trials) as advance:
        for number in range(1, trials + 1):
            trial, spec = draw() if number > 1 else (None, start)
            tried = spec.settings.model_dump(mode="json", include=set(ranges))
            started = time.perf_counter()
            try:
                values, seconds = np.transpose([_validated(spec, selector) for selector in selectors])
                finished.append(TuningTrial(tried, float(values.mean()), float(seconds.sum())))
            except Exception as error:
                if number >= min(_MOST_EARLY_FAILURES, trials) and all(each.error for each in finished):
                    raise
                finished.append(
                    TuningTrial(tried, None, time.perf_counter() - started, describe_error(error))
                )
            value = finished[-1].value
            if trial is not None:
                study.tell(trial, -np.inf if value is None else value)
            outcome = f"failed: {finished[-1].error}" if value is None else f"{metric.upper()} {value:.4f}"
            notes.info("%s, trial %d of %d: %s", start.name, number, trials, outcome)
            advance(1)
    return Search(metric, dict(ranges), fixed, tuple(finished))


def _suggest(trial: Any, name: str, values_range: Range) -> Any:
    if not isinstance(values_range, Span):  # By index, because Optuna takes only scalars as choices.
        return values_range[trial.suggest_categorical(name, range(len(values_range)))]
    if isinstance(values_range.low, int) and isinstance(values_range.high, int):
        return trial.suggest_int(name, values_range.low, values_range.high, log=values_range.low > 0)
    value = trial.suggest_float(name, values_range.low, values_range.high, log=values_range.low > 0)
    return min(max(float(f"{value:.3g}"), values_range.low), values_range.high)


def _validated(spec: ModelSpec, selector: ResumingSelector) -> np.ndarray:
    """The validation metric of one fit, and the seconds that it took."""

    def validate() -> np.ndarray:
        started = time.perf_counter()
        # A new selector, so that the trial's model does not stay in memory or on disk.
        ranker = ModelSelector(selector.training, selector.validator).fit(spec).ranker
        with task(f"Validating {spec.name}"):
            value = selector.validator.headline_metric(ranker).value
        if value is None or not np.isfinite(value):
            raise FloatingPointError("its validation score is not a number")
        return np.array([value, time.perf_counter() - started])

    return selector.cached_array(validate, "validation", spec)
