"""Permutation importance: which features a model's ranking depends on most."""

import numpy as np

from wearout.evaluation.evaluators import Evaluator, ShownEvaluator
from wearout.rankers.base import Ranker

_ROWS = 10_000
"""Importance is measured on about this many of the test rows."""


def importance(ranker: Ranker, evaluator: Evaluator) -> dict[str, float]:
    """Each feature's share of the squared change in scores when it is shuffled, largest first.

    On slates, only changes within a slate count, because raising all its scores reorders nothing. The result
    is empty for a ranker that has no named features.
    """
    rows = evaluator.rows
    listwise = isinstance(evaluator, ShownEvaluator) and evaluator.listwise
    sizes = np.diff(evaluator.log.slate_offsets(rows)) if listwise else np.ones(len(rows), np.int64)
    sampled = np.arange(len(sizes)) % (len(rows) // _ROWS + 1) == 0
    rows, sizes = rows[np.repeat(sampled, sizes)], sizes[sampled]
    starts, slate = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)

    # A slate takes all its values from one other slate, so that a feature of the user stays constant in it.
    random = np.random.default_rng(0)
    donor, rotation = random.permutation(len(sizes)), random.integers(2**31, size=len(sizes))
    donor_rows = starts[donor][slate] + (np.arange(len(rows)) + rotation[slate]) % sizes[donor][slate]

    changes = {}
    for name, change in ranker.permutation_changes(evaluator.history.own(rows), donor_rows):
        slate_mean = (np.add.reduceat(change, starts) / sizes)[slate] if listwise else 0
        changes[name] = float(np.square(change - slate_mean).sum().round(12))
    total, largest_first = sum(changes.values()), sorted(changes, key=lambda name: -changes[name])
    return {name: changes[name] / total for name in largest_first if changes[name]}
