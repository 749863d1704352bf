"""Fitting the logistic regression from which the trees of `far-plus` start."""

from collections.abc import Sequence

import numpy as np

from wearout.rankers.trees.base import sigmoid
from wearout.rankers.trees.label_effects import LabelEffectFit
from wearout.rankers.trees.shrinkage import LearnedPrior
from wearout.runtime.threads import in_threads, row_spans

_INTERCEPT_RIDGE = 0.1
_MOST_STEPS, _TOLERANCE = 30, 1e-2
_BLOCK_ROWS = 8192
_ROUNDS = 3
"""How many times the labels' effects and the weights are fitted in turn."""


def fit_regression(
    inputs: np.ndarray,
    clicked: np.ndarray,
    offsets: np.ndarray,
    guess: np.ndarray,
    label_fits: Sequence[LabelEffectFit],
) -> np.ndarray:
    """Fit the weights, and with them the `label_fits`.

    Args:
        inputs: The terms' values, as float32 [terms, rows].
        clicked: Each row's outcome.
        offsets: Log odds that are added to each row's score.
        guess: The weights to shrink towards: one for each term, and then the intercept.
        label_fits: Effects that are fitted in turns with the weights.

    Returns:
        The weights, in the order of `guess`.
    """
    design = np.vstack([inputs, np.ones(len(clicked), np.float32)])
    prior = LearnedPrior(len(inputs))
    weights = _newton(design, clicked, offsets, guess, guess, prior, learn=False)
    for _ in range(_ROUNDS):
        shared = weights.astype(np.float32) @ design + offsets
        for fit in label_fits:
            fit.update(clicked, sigmoid(shared + sum(each.log_odds for each in label_fits)))
        with_labels = offsets + sum(each.log_odds for each in label_fits)
        weights = _newton(design, clicked, with_labels, weights, guess, prior, learn=True)
    return weights


def _newton(
    design: np.ndarray,
    clicked: np.ndarray,
    offsets: np.ndarray,
    start: np.ndarray,
    guess: np.ndarray,
    prior: LearnedPrior,
    *,
    learn: bool,
) -> np.ndarray:
    """Newton's method from `start`. With `learn`, the first step also updates the prior's variances."""
    weights, length = start.copy(), np.inf
    for step in range(_MOST_STEPS):
        is_far = length > 0.1  # The curvature is costly, and hardly changes over a short step.
        gradient, new_curvature = _derivatives(design, clicked, offsets, weights, with_curvature=is_far)
        if is_far:
            curvature = new_curvature
        gradient += curvature @ (weights - guess)
        # The intercept is hardly shrunk, so it is eliminated first and found again from the other weights.
        with_intercept, of_intercept = curvature[-1, :-1], curvature[-1, -1] + _INTERCEPT_RIDGE
        (slopes,) = prior.weights(
            (gradient[:-1] - with_intercept * gradient[-1] / of_intercept)[None],
            (curvature[:-1, :-1] - np.outer(with_intercept, with_intercept) / of_intercept)[None],
            learn=learn and step == 0,
        )
        change = guess + np.append(slopes, (gradient[-1] - with_intercept @ slopes) / of_intercept) - weights
        length = np.abs(change).max()
        weights += change / max(length, 1)
        if length < _TOLERANCE:
            break
    return weights


def _derivatives(
    design: np.ndarray, clicked: np.ndarray, offsets: np.ndarray, weights: np.ndarray, *, with_curvature: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The log likelihood's gradient, and its negated second derivatives or else zeros.

    Blocks of rows that stay in cache are multiplied in float32, which is fast, and added up in float64.
    """

    def of_block(rows: slice) -> np.ndarray:
        block, sums = design[:, rows], np.zeros((1 + len(design), len(design)))
        probability = sigmoid(weights.astype(np.float32) @ block + offsets[rows].astype(np.float32))
        sums[0] = block @ (clicked[rows] - probability)
        if with_curvature:
            weighted = block * np.sqrt(probability * (1 - probability))
            sums[1:] = weighted @ weighted.T
        return sums

    sums = np.sum(in_threads(of_block, row_spans(len(clicked), _BLOCK_ROWS)), axis=0)
    return sums[0], sums[1:]
