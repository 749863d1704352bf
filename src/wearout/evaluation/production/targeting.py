"""Whom to send to: how well a ranker tells which of a surface's single messages will be clicked."""

import numpy as np

from wearout.data.log import run_offsets
from wearout.evaluation.evaluators import ShownEvaluator
from wearout.evaluation.results import CalibrationBin, Targeting
from wearout.features import sweep
from wearout.metrics.intervals import Estimate
from wearout.metrics.users import UserSums, auc_terms
from wearout.rankers.base import Ranker

_BINS = 5
_PRIOR_IMPRESSIONS = 10


def targeting(evaluator: ShownEvaluator, ranker: Ranker, scores: np.ndarray) -> Targeting | None:
    """The pooled AUC and the calibration of `scores` on one surface. None unless both outcomes occur."""
    clicked, users = evaluator.clicked, run_offsets(evaluator.users)
    if clicked.all() or not clicked.any():
        return None

    def auc(values: np.ndarray) -> Estimate:
        return UserSums.of(auc_terms(values, clicked), users).estimate(lowest=0)

    aucs = auc(scores), auc(_own_click_rates(evaluator))
    probability = ranker.click_probability(scores)
    if probability is None or not probability.any():
        return Targeting(*aucs, None, ())
    over_predicted = UserSums(
        np.add.reduceat(clicked.astype(np.float64), users[:-1]), np.add.reduceat(probability, users[:-1])
    )
    edges = np.quantile(probability, np.arange(1, _BINS) / _BINS, method="lower")
    bins = edges.searchsorted(probability)
    calibration = tuple(
        CalibrationBin(int(own.sum()), float(probability[own].mean()), float(clicked[own].mean()))
        for own in (bins == index for index in np.unique(bins))
    )
    return Targeting(*aucs, over_predicted.estimate(lowest=0), calibration)


def _own_click_rates(evaluator: ShownEvaluator) -> np.ndarray:
    """Each row's user's earlier click rate, shrunk towards the mean of the rows that are not being tested."""
    log, counts = evaluator.log, sweep.user_exposure(evaluator.history.own(evaluator.rows))
    views, clicks = (counts[:, sweep.BASIC.index(name)] for name in ("views_before", "clicks_before"))
    others = log.shown.copy()
    others[evaluator.rows] = False
    return (clicks + _PRIOR_IMPRESSIONS * log.clicked[others].mean()) / (views + _PRIOR_IMPRESSIONS)
