"""Fitting several rankers on one split, and testing them on the same rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from wearout.data.log import Log, run_offsets
from wearout.data.sampling import k_core
from wearout.data.splits import TEST, TRAIN, UNUSED, VALIDATION, Split, split_log
from wearout.errors import InputError
from wearout.evaluation.evaluators import Evaluator, Metrics, evaluator_for
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.results import ComparisonResults, ModelResult, Scorecard, SplitSummary
from wearout.evaluation.significance import Runs, scorecards
from wearout.evaluation.summary import conclusion, standard_tables
from wearout.evaluation.validation import ValidationRows
from wearout.features.batch import LogHistory, UserSample
from wearout.metrics.groups import GROUP_NAMES, user_groups
from wearout.metrics.users import UserSums
from wearout.rankers.base import Ranker
from wearout.runtime.progress import notes, task
from wearout.runtime.threads import in_threads
from wearout.training.checkpoints import ResumingSelector, fingerprint
from wearout.training.model_selector import FittedModel, describe_error, training_on_split
from wearout.training.specs import Auto, ModelSpec

_BASELINES = ("ctr", "popular")
_FEWEST_UNSEEN_CLICKS = 100
"""Only the rows that no saved model has seen are tested, if they have this many clicks."""

Entry = ModelSpec | Auto | Ranker
"""A model to compare: one to fit, or a saved one."""


@dataclass(frozen=True, eq=False)
class SeedRun:
    """One model, fitted with one seed, and its scores for the test rows."""

    fitted: FittedModel
    scores: np.ndarray


class Comparison:
    """One split of one log. `add` models to it, then read its `results`.

    Given a `checkpoints` folder, it reuses the fits that an earlier comparison of the same rows finished.
    """

    def __init__(
        self,
        log: Log,
        protocol: Protocol,
        seed: int,
        checkpoints: Path | None = None,
        test_after: int | None = None,
    ):
        """`test_after` is the time of the newest event that a saved model was trained on."""
        if log.has_non_clicks:
            protocol.check_for_impressions()
        if protocol.core:
            log = k_core(log, protocol.core)
        self.log, self.protocol = log, protocol
        name = "time" if protocol.split is None else protocol.split
        self.split = split_log(log, name, protocol.fractions or None)
        if test_after is not None:
            self.split = _tested_after(log, self.split, test_after)
        training = training_on_split(_hiding_test_rows(log, self.split), self.split, seed, checkpoints)
        self.validation = ValidationRows(training, protocol)
        self.selectors = [
            ResumingSelector(training.sharing(seed=(seed + i) % 2**31), self.validation)
            for i in range(protocol.seeds)
        ]
        """One for each seed."""
        self.runs: dict[str, list[SeedRun]] = {}
        """By the model's label, then by seed."""
        self.failures: dict[str, str] = {}
        """Why each model that is missing from `runs` failed."""
        self._saved: dict[str, Ranker] = {}

    @cached_property
    def evaluator(self) -> Evaluator:
        """The evaluator of the test rows."""
        training = self.selectors[0].training
        return evaluator_for(LogHistory(self.log), self.split.parts == TEST, self.protocol, training)

    @property
    def trained_on_test_rows(self) -> list[str]:
        """The saved models whose training data reach into the time of the test rows."""
        start = self.log.time[self.evaluator.rows].min()
        return [
            label
            for label, ranker in self._saved.items()
            if ranker.trained_until is not None and ranker.trained_until >= start
        ]

    def add(self, specs: Mapping[str, Entry]) -> None:
        """Fit and test each model, under its label. A failure is recorded, and raised only if all fail."""
        if not len(self.evaluator.rows):
            raise InputError(
                f"The '{self.split.name}' split leaves no click to test that follows an earlier one by the "
                "same user. Use more of the log, or another --split."
            )
        errors, order = [], [*self.runs, *specs]
        with task("Comparing", len(specs)) as advance:
            # `auto` goes last, so that a time budget cannot cut short a fit that another model shares.
            for label, spec in sorted(specs.items(), key=lambda pair: isinstance(pair[1], Auto)):
                try:
                    # All seeds or none: the mean of those that survive would flatter an unstable model.
                    self.runs[label] = [self._run(label, spec, selector) for selector in self.selectors]
                except Exception as error:
                    if len(specs) == 1 and not self.runs:
                        raise
                    errors.append(error)
                    self.failures[label] = describe_error(error)
                    notes.warning("%s failed: %s", label, self.failures[label])
                advance(1)
        if errors and not self.runs:
            raise errors[0]
        self.runs = {label: self.runs[label] for label in order if label in self.runs}

    def results(
        self, chosen: str | None = None, rivals: Sequence[str] = ("ctr-context",), baseline: str | None = None
    ) -> ComparisonResults:
        """Every model's metrics, and its tests against the baseline, the best baselines and the `rivals`.

        Args:
            chosen: The label of the model that validation data picked, if one was picked.
            rivals: More labels to test against. Those that were not added are ignored.
            baseline: By default `ctr`, else `popular`, else the best model other than the challenger.
        """
        headline = self.evaluator.headline
        with task("Measuring", 1 + len(GROUP_NAMES)) as advance:
            metrics = self.metrics()
            challenger = self._first_added(chosen, "frec", *reversed(metrics))
            best = _best_baselines(metrics, challenger)
            baseline = self._first_added(baseline, *_BASELINES, best.get(headline), *metrics)
            simple = [label for label in _BASELINES if label in metrics][:1]
            rivals = [label for label in dict.fromkeys((baseline, *simple, *rivals)) if label in metrics]
            overall = scorecards(metrics, list(dict.fromkeys((*rivals, *best.values()))))
            group, by_group = user_groups(self.log)[self.evaluator.users], {}
            for index, name in enumerate(GROUP_NAMES):
                advance(1)
                by_group[name] = scorecards(self.metrics(group == index), rivals)
        models = {}
        for label, runs in self.runs.items():
            groups = {name: cards[label] for name, cards in by_group.items()}
            models[label] = _model_result(runs, metrics[label], overall[label], groups)
        results = ComparisonResults(
            models=models,
            headline=headline,
            baseline=baseline,
            conclusion="",
            split=self._split_summary(),
            chosen=chosen,
            challenger=challenger,
            best_baselines=best,
            failures=dict(self.failures),
            notes=self._notes(),
        )
        return replace(results, conclusion=conclusion(results), tables=standard_tables(results))

    def metrics(self, among: np.ndarray | None = None) -> dict[str, Runs]:
        """Each run's metrics, on all test rows or on a mask of whole slates."""
        evaluator = self.evaluator if among is None else self.evaluator.part(among)

        def evaluate(run: SeedRun) -> Metrics:
            return evaluator.evaluate(run.fitted.ranker, run.scores if among is None else run.scores[among])

        evaluated = iter(in_threads(evaluate, [run for runs in self.runs.values() for run in runs]))
        return {label: [next(evaluated) for _ in runs] for label, runs in self.runs.items()}

    def scores(self) -> pl.DataFrame:
        """The test rows, with a column for each model. A second seed's column ends in `_2`, and so on."""
        return self.evaluator.frame(
            {
                label if number == 1 else f"{label}_{number}": run.scores
                for label, runs in self.runs.items()
                for number, run in enumerate(runs, 1)
            }
        )

    def _first_added(self, *labels: str | None) -> str:
        return next(label for label in labels if label is not None and label in self.runs)

    def _run(self, label: str, spec: Entry, selector: ResumingSelector) -> SeedRun:
        if isinstance(spec, Ranker):
            self._saved[label] = spec
        fitted = FittedModel(spec, 0.0) if isinstance(spec, Ranker) else selector.fit(spec)

        def predict() -> np.ndarray:
            with task(f"Testing {label}"):
                scores = self.evaluator.predict(fitted.ranker)
            if not np.isfinite(scores).all():
                raise FloatingPointError("some of its scores are not finite numbers")
            return scores

        parameters = fitted.ranker.score_cache_key()
        if parameters is None or isinstance(spec, Ranker) or selector.training.checkpoints is None:
            return SeedRun(fitted, predict())
        return SeedRun(fitted, selector.cached_array(predict, self._test_fingerprint, parameters, spec))

    @cached_property
    def _test_fingerprint(self) -> str:
        return fingerprint(self.log, self.evaluator.rows, type(self.evaluator).__name__)

    def _notes(self) -> tuple[str, ...]:
        failed = [f"{label} failed, and is left out: {why}" for label, why in self.failures.items()]
        rankers = [run.fitted.ranker for runs in self.runs.values() for run in runs]
        flattered = [
            f"{label} was trained on the test rows, which flatters it." for label in self.trained_on_test_rows
        ]
        undated = [
            f"{label} does not record when it was trained. If that was on these test rows, they flatter it."
            for label, ranker in self._saved.items()
            if ranker.trained_until is None
        ]
        return (
            *failed,
            *flattered,
            *undated,
            *dict.fromkeys(note for ranker in rankers for note in ranker.training_notes),
        )

    def _split_summary(self) -> SplitSummary:
        rows = np.bincount(self.split.parts[self.log.shown], minlength=TEST)
        slates, skipped = self.evaluator.slate_counts()
        return SplitSummary(
            name=self.split.name,
            train_rows=int(rows[TRAIN]),
            validation_rows=int(rows[VALIDATION]),
            test_rows=len(self.evaluator.rows),
            test_clicks=int(self.evaluator.clicked.sum()),
            test_users=len(run_offsets(self.evaluator.users)) - 1,
            test_lists=slates,
            lists_skipped=skipped,
            negatives=self.evaluator.negatives,
            caveat=self.split.caveat,
            core=self.protocol.core or None,
            seeds=tuple(selector.training.seed for selector in self.selectors),
        )


def _tested_after(log: Log, split: Split, time: int) -> Split:
    """The split without its test rows up to `time`, unless that would leave too few."""
    is_test = (split.parts == TEST) & log.shown
    seen = is_test & (log.time <= time)
    if not seen.any() or np.count_nonzero(is_test & ~seen & log.clicked) < _FEWEST_UNSEEN_CLICKS:
        return split
    caveat = "Only rows that are newer than the saved models' training data are tested."
    parts = np.where(seen, np.int8(UNUSED), split.parts)
    return replace(split, parts=parts, caveat=" ".join(filter(None, (split.caveat, caveat))))


def _hiding_test_rows(log: Log, split: Split) -> Log:
    """The log, with no test row in its item rates.

    A sample of users takes its item rates from all users. If the split cuts each user at another time, the
    test rows of the users outside the sample would otherwise leak into training through those rates.
    """
    if not isinstance(log, UserSample) or log.everyone is None or (recut := split.recut) is None:
        return log
    return replace(log, everyone=log.everyone.among(lambda users: recut(users) <= VALIDATION))


def _best_baselines(metrics: Mapping[str, Runs], challenger: str) -> dict[str, str]:
    """The best other model in each metric. Position bias flatters `logged`, so it is the last resort."""
    others = [label for label in metrics if label != challenger]
    others = [label for label in others if label != "logged"] or others
    if not others:
        return {}

    def best_in(metric: str) -> str:
        return max(
            others, key=lambda label: UserSums.mean([run[metric] for run in metrics[label]]).value or 0
        )

    return {
        metric: best_in(metric)
        for metric, sums in metrics[challenger][0].items()
        if metric != "log_loss" and sums.value is not None
    }


def _model_result(
    runs: Sequence[SeedRun], metrics: Runs, card: Scorecard, groups: dict[str, Scorecard]
) -> ModelResult:
    rankers = [run.fitted.ranker for run in runs]
    costs = [ranker.fit_costs for ranker in rankers if ranker.fit_costs.epoch_seconds]
    epochs = [seconds for cost in costs for seconds in cost.epoch_seconds]
    return ModelResult(
        **vars(card),
        groups=groups,
        fit_seconds=float(np.mean([run.fitted.seconds for run in runs])),
        epochs=len(epochs) / len(costs) if epochs else None,
        epoch_seconds=float(np.median(epochs)) if epochs else None,
        peak_memory=max((cost.peak_memory for cost in costs if cost.peak_memory), default=None),
        seeds=[{metric: sums.value for metric, sums in run.items()} for run in metrics],
        model=rankers[0].name,
        settings=rankers[0].settings.model_dump(mode="json"),
    )
