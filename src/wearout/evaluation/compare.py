"""Fitting several rankers on one split, and testing them on the same rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from wearout.data.log import Log, run_offsets
from wearout.data.sampling import k_core
from wearout.data.splits import TEST, TRAIN, VALIDATION, Split, split_log
from wearout.errors import InputError
from wearout.evaluation.evaluators import Evaluator, ShownEvaluator, evaluator_for
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.results import ComparisonResults, ModelResult, Scorecard, SplitSummary
from wearout.evaluation.significance import Runs, scorecards
from wearout.evaluation.summary import conclusion, standard_tables
from wearout.features.batch import LogHistory, UserSample
from wearout.metrics.groups import GROUP_NAMES, user_groups
from wearout.metrics.users import UserSums
from wearout.rankers.effects import PositionBias
from wearout.rankers.neural.ranker import NeuralRanker
from wearout.runtime.progress import notes, task
from wearout.runtime.threads import in_threads
from wearout.training.checkpoints import ResumingSelector, fingerprint
from wearout.training.model_selector import Auto, FittedModel, ModelSpec, training_on_split

_BASELINES = ("ctr", "popular")


@dataclass(frozen=True, eq=False)
class SeedRun:
    """One model with one seed."""

    fitted: FittedModel
    answers: np.ndarray


class Comparison:
    """One split of one log. Enter models, then read the comparison.

    Given a `checkpoints` folder, a contest on the same rows takes up the trials that an earlier one finished.
    """

    def __init__(self, log: Log, protocol: Protocol, seed: int, checkpoints: Path | None = None):
        if log.has_non_clicks:
            protocol.check_for_impressions()
        if protocol.core:
            log = k_core(log, protocol.core)
        self.log, self.protocol = log, protocol
        name = "time" if protocol.split is None else protocol.split
        self.split = split_log(log, name, protocol.fractions or None)
        training = training_on_split(_without_others_tests(log, self.split), self.split, seed, checkpoints)
        self.fitters = [
            ResumingSelector(training.sharing(seed=(seed + i) % 2**31), protocol)
            for i in range(protocol.seeds)
        ]
        self.trials: dict[str, list[SeedRun]] = {}
        self.failures: dict[str, str] = {}
        """Why each model that is missing from `trials` failed."""

    @cached_property
    def exam(self) -> Evaluator:
        return evaluator_for(LogHistory(self.log), self.split.parts == TEST, self.protocol)

    def enter(self, entries: Mapping[str, ModelSpec | Auto]) -> None:
        """Fit and test each entry, under its label. A failure is recorded, and raised only if all fail."""
        if not len(self.exam.rows):
            raise InputError(
                f"The '{self.split.name}' split leaves no click to test that follows an earlier one by the "
                "same user. Use more of the log, or another --split."
            )
        errors, order = [], [*self.trials, *entries]
        with task("Comparing", len(entries)) as advance:
            # `auto` goes last, so that its time budget cuts short no fit that another entry shares.
            for label, recipe in sorted(entries.items(), key=lambda entry: isinstance(entry[1], Auto)):
                try:
                    # All seeds or none: the mean of those that survive would flatter an unstable model.
                    self.trials[label] = [self._trial(label, recipe, fitter) for fitter in self.fitters]
                except Exception as error:
                    if len(entries) == 1 and not self.trials:
                        raise
                    errors.append(error)
                    self.failures[label] = describe(error)
                    notes.warning("%s failed: %s", label, self.failures[label])
                advance(1)
        if errors and not self.trials:
            raise errors[0]
        self.trials = {label: self.trials[label] for label in order if label in self.trials}

    def comparison(
        self, chosen: str | None = None, rivals: Sequence[str] = ("ctr-context",), baseline: str | None = None
    ) -> ComparisonResults:
        """Every model is tested against the baseline, the best baselines, and any `rivals` entered.

        The baseline is by default `ctr`, else `popular`, else the best model other than the challenger.
        """
        if isinstance(self.exam, ShownEvaluator):
            self.exam.attention = PositionBias.if_fitted(self.fitters[0].training)
        with task("Measuring", 1 + len(GROUP_NAMES)) as advance:
            marks = self.marks()
            challenger = next(label for label in (chosen, "frec", *reversed(marks)) if label in marks)
            best = _best_baselines(marks, challenger)
            wanted = (baseline, *_BASELINES, best.get(self.exam.headline), *marks)
            baseline = next(label for label in wanted if label in marks)
            assert baseline is not None
            rivals = [label for label in dict.fromkeys((baseline, *rivals)) if label in marks]
            overall = scorecards(marks, list(dict.fromkeys((*rivals, *best.values()))))
            group, groups = user_groups(self.log)[self.exam.users], {}
            for place, name in enumerate(GROUP_NAMES):
                advance(1)
                groups[name] = scorecards(self.marks(group == place), rivals)
        models = {
            label: _result(trials, marks[label], overall[label], {n: groups[n][label] for n in GROUP_NAMES})
            for label, trials in self.trials.items()
        }
        found = ComparisonResults(
            models,
            self.exam.headline,
            baseline,
            "",
            self._summary(),
            chosen,
            challenger=challenger,
            best_baselines=best,
            failures=dict(self.failures),
            notes=tuple(f"{label} failed, and is left out: {why}" for label, why in self.failures.items()),
        )
        return replace(found, conclusion=conclusion(found), tables=standard_tables(found))

    def marks(self, among: np.ndarray | None = None) -> dict[str, Runs]:
        """Each trial's metrics, on all test rows or on a mask of whole lists."""
        trials = [trial for trials in self.trials.values() for trial in trials]
        exam, rows = (self.exam, slice(None)) if among is None else (self.exam.part(among), among)
        marked = iter(in_threads(lambda trial: exam.mark(trial.fitted.ranker, trial.answers[rows]), trials))
        return {label: [next(marked) for _ in trials] for label, trials in self.trials.items()}

    def scores(self) -> pl.DataFrame:
        """The test rows, with a column for each model. A second seed's column ends in `_2`, and so on."""
        return self.exam.frame(
            {
                f"{label}_{place + 1}" if place else label: trial.answers
                for label, trials in self.trials.items()
                for place, trial in enumerate(trials)
            }
        )

    def _trial(self, label: str, recipe: ModelSpec | Auto, fitter: ResumingSelector) -> SeedRun:
        fitted = fitter.fit(recipe)

        def answer() -> np.ndarray:
            with task(f"Testing {label}"):
                answers = self.exam.answers(fitted.ranker)
            if not np.isfinite(answers).all():
                raise FloatingPointError("some of its scores are not finite numbers")
            return answers

        # Only a network's answers take long enough to be worth the disk.
        if isinstance(fitted.ranker, NeuralRanker) and fitter.training.checkpoints:
            return SeedRun(
                fitted,
                fitter.remembered(answer, self._exam_fingerprint, *fitted.ranker.weights.values(), recipe),
            )
        return SeedRun(fitted, answer())

    @cached_property
    def _exam_fingerprint(self) -> str:
        return fingerprint(self.log, self.exam.rows, type(self.exam).__name__)

    def _summary(self) -> SplitSummary:
        rows = np.bincount(self.split.parts[self.log.shown], minlength=TEST)
        lists, skipped = self.exam.lists()
        return SplitSummary(
            name=self.split.name,
            train_rows=int(rows[TRAIN]),
            validation_rows=int(rows[VALIDATION]),
            test_rows=len(self.exam.rows),
            test_clicks=int(self.exam.clicked.sum()),
            test_users=len(run_offsets(self.exam.users)) - 1,
            test_lists=lists,
            lists_skipped=skipped,
            negatives=self.exam.negatives,
            caveat=self.split.caveat,
            core=self.protocol.core or None,
            seeds=tuple(fitter.training.seed for fitter in self.fitters),
        )


def _without_others_tests(log: Log, split: Split) -> Log:
    """Where each user is cut apart, the test rows of users outside a sample would show in its item rates."""
    if not isinstance(log, UserSample) or log.everyone is None or (recut := split.recut) is None:
        return log
    return replace(log, everyone=log.everyone.among(lambda users: recut(users) <= VALIDATION))


def describe(error: Exception) -> str:
    """An error as one message. Ours speak for themselves."""
    return (
        str(error)
        if isinstance(error, InputError | ChildProcessError)
        else f"{type(error).__name__}: {error}"
    )


def _best_baselines(marks: Mapping[str, Runs], challenger: str | None) -> dict[str, str]:
    """By metric. Position bias flatters `logged`, so it counts only if there is no other."""
    others = [label for label in marks if label != challenger]
    others = [label for label in others if label != "logged"] or others
    if challenger is None or not others:
        return {}
    return {
        metric: max(others, key=lambda label: UserSums.mean([run[metric] for run in marks[label]]).value or 0)
        for metric, sums in marks[challenger][0].items()
        if metric != "log_loss" and sums.value is not None
    }


def _result(
    trials: Sequence[SeedRun], runs: Runs, card: Scorecard, groups: dict[str, Scorecard]
) -> ModelResult:
    rankers = [trial.fitted.ranker for trial in trials]
    networks = [ranker for ranker in rankers if isinstance(ranker, NeuralRanker)]
    epochs = [epoch.seconds for network in networks for epoch in network.epochs]
    return ModelResult(
        **vars(card),
        groups=groups,
        fit_seconds=float(np.mean([trial.fitted.seconds for trial in trials])),
        epochs=len(epochs) / len(networks) if epochs else None,
        epoch_seconds=float(np.median(epochs)) if epochs else None,
        peak_memory=max((network.peak_memory or 0 for network in networks), default=0) or None,
        seeds=[{metric: sums.value for metric, sums in run.items()} for run in runs],
        model=rankers[0].name,
        settings=rankers[0].settings.model_dump(mode="json"),
    )
