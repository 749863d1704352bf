"""A comparison's results against production: the expected change in clicks, overall and on each surface."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from wearout.evaluation.compare import Comparison
from wearout.evaluation.evaluators import Evaluator, ShownEvaluator
from wearout.evaluation.production import wording
from wearout.evaluation.production.baseline import Baseline
from wearout.evaluation.production.forecast import Reordering
from wearout.evaluation.production.targeting import targeting
from wearout.evaluation.results import ComparisonResults, SurfaceResult
from wearout.evaluation.significance import scorecards
from wearout.evaluation.summary import leading_model, standard_tables
from wearout.metrics.intervals import Estimate
from wearout.rankers.position_bias import PositionBias
from wearout.runtime.threads import in_threads

WHOLE_LOG, NO_SURFACE = "all", "(none)"
"""The names of the one surface of a log that has no such column, and of the rows that name none."""
_MOST_SURFACES = 20


def against_production(
    comparison: Comparison, baseline: Baseline, chosen: str | None = None, rivals: Sequence[str] = ()
) -> ComparisonResults:
    """The comparison's results, with a verdict on whether its leading model beats the `baseline`.

    Args:
        comparison: One to which the baseline has been added.
        baseline: What stands for production.
        chosen: The label of the model that validation data picked. It leads, whatever the test rows say.
        rivals: More labels to test every model against.
    """
    found = comparison.results(chosen, [*rivals, "ctr-context"], baseline.label)
    if found.baseline != baseline.label:  # The baseline failed, and is named among the failures.
        return found
    forecasts = _Forecasts(comparison, baseline.label)
    models = {
        label: replace(model, expected_change=forecasts.change(label))
        for label, model in found.models.items()
    }
    found = replace(found, models=models, baseline_role=baseline.role)
    leader = chosen or leading_model(found)
    change = models[leader].expected_change
    if found.has_forecast:
        is_ahead = change.above(0)
    else:
        gain = models[leader].gains.get(baseline.label, {}).get(found.headline)
        is_ahead = gain is not None and gain.is_clear and gain.difference.value > 0
    found = replace(
        found,
        leader=leader,
        expected_change=change,
        beats_baseline=is_ahead and leader not in comparison.trained_on_test_rows,
        surfaces=dict(_surfaces(comparison, forecasts, leader, baseline.label)),
        covers=wording.coverage(found, forecasts.assumes_attention, forecasts.spans_logged_order),
    )
    return replace(
        found,
        conclusion=wording.conclusion(found, comparison.trained_on_test_rows),
        tables=(*standard_tables(found), *wording.surface_tables(found)),
    )


class _Forecasts:
    """Each model's expected change in clicks over the baseline."""

    def __init__(self, comparison: Comparison, baseline: str):
        self._baseline, evaluator = baseline, comparison.evaluator
        self._reordering: Reordering | None = None
        self.assumes_attention = self.spans_logged_order = False
        if not isinstance(evaluator, ShownEvaluator):
            return
        if not (evaluator.clicked & ~evaluator.alone[evaluator.rows]).any():
            return
        self._is_mostly_slates = evaluator.listwise
        reordering = Reordering(evaluator, PositionBias.fit(evaluator.training))
        self._reordering, self.assumes_attention = reordering, reordering.assumes_attention
        # Where `base_score` is tied or missing, the order that was shown is production's own choice.
        is_upstream = baseline == "upstream" and comparison.log.position is not None

        def clicks(label: str) -> np.ndarray:
            scores = [run.scores for run in comparison.runs[label]]
            return reordering.clicks(scores, ties_as_logged=is_upstream and label == baseline)

        self._clicks = dict(zip(comparison.runs, in_threads(clicks, comparison.runs), strict=True))
        self.spans_logged_order = is_upstream and not np.allclose(self._clicks[baseline], 1)
        """Whether production showed another order than its scores', so that either may be the one to beat."""

    def change(self, label: str, among: np.ndarray | None = None) -> Estimate:
        """The change over all test rows, or over a mask of them. NaN where there is no slate to reorder."""
        if self._reordering is None or (among is None and not self._is_mostly_slates):
            return Estimate(math.nan)
        ours = self._clicks[label]
        change = self._reordering.change(ours, self._clicks[self._baseline], among)
        if label == self._baseline:
            return change if change.low is None else Estimate(0.0, 0.0, 0.0)
        if not self.spans_logged_order:
            return change
        over_logged = self._reordering.change(ours, np.ones_like(ours), among)
        if change.low is None or change.high is None or over_logged.low is None or over_logged.high is None:
            return change
        return Estimate(change.value, min(change.low, over_logged.low), max(change.high, over_logged.high))


def _surfaces(
    comparison: Comparison, forecasts: _Forecasts, leader: str, baseline: str
) -> Iterator[tuple[str, SurfaceResult]]:
    if not isinstance(comparison.evaluator, ShownEvaluator):
        return
    for name, among in _surface_masks(comparison.evaluator):
        evaluator = comparison.evaluator.surface(among)
        metric, first_run = evaluator.fairest_metric, comparison.runs[leader][0]
        metrics = {
            label: [
                {metric: evaluator.evaluate_fairest(run.fitted.ranker, run.scores[among])} for run in runs
            ]
            for label, runs in comparison.runs.items()
        }
        cards = scorecards(metrics, [baseline])
        whom = None
        if not evaluator.listwise:
            whom = targeting(evaluator, first_run.fitted.ranker, first_run.scores[among])
        yield (
            name,
            SurfaceResult(
                rows=len(evaluator.rows),
                clicks=int(evaluator.clicked.sum()),
                expected_change=forecasts.change(leader, among) if evaluator.listwise else Estimate(math.nan),
                metric=metric,
                values={label: card.metrics.get(metric) for label, card in cards.items()},
                gain=cards[leader].gains.get(baseline, {}).get(metric),
                targeting=whom,
            ),
        )


def _surface_masks(evaluator: Evaluator) -> Iterator[tuple[str, np.ndarray]]:
    """The name of each of the largest surfaces, with its mask of the evaluator's rows."""
    surface = evaluator.log.segments.get("surface")
    if surface is None:
        yield WHOLE_LOG, np.ones(len(evaluator.rows), bool)
        return
    codes = surface.codes[evaluator.rows]
    present, counts = np.unique(codes, return_counts=True)
    for code in present[np.argsort(-counts, kind="stable")[:_MOST_SURFACES]].tolist():
        yield NO_SURFACE if code < 0 else surface.vocabulary.names[code], codes == code
