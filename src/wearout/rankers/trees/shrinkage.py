"""Empirical Bayes: shrinking a regression's weights by a normal prior whose variances are learned too."""

import numpy as np

_STEPS = 10
_FIRST_VARIANCE, _MOST_VARIANCE = 0.1, 0.25
_HYPERPRIOR_VARIANCE, _HYPERPRIOR_WEIGHT = 1e-3, 0.3
"""Each variance is pulled towards the first number, as if by that share of one more observed weight."""


class LearnedPrior:
    """A prior with one variance for each term, shared by any number of weight vectors.

    A term for which the data show no effect gets a tiny variance, and so a weight near 0.
    """

    def __init__(self, terms: int):
        self._variances = np.full(terms, _FIRST_VARIANCE)

    def weights(self, gradients: np.ndarray, curvatures: np.ndarray, *, learn: bool = True) -> np.ndarray:
        """The most probable weights [vectors, terms] under a quadratic log likelihood.

        Args:
            gradients: The log likelihood's gradient at weights of 0, as [vectors, terms].
            curvatures: Its negated second derivatives, as [vectors, terms, terms].
            learn: Whether to update the variances first, by MacKay's fixed-point rule.
        """
        for remaining in reversed(range(_STEPS if learn else 1)):
            covariances = np.linalg.inv(curvatures + np.diag(1 / self._variances))
            weights = np.einsum("vij,vj->vi", covariances, gradients)
            if remaining:
                determined = (1 - np.einsum("vii->vi", covariances) / self._variances).sum(axis=0)
                squares = np.square(weights).sum(axis=0) + _HYPERPRIOR_WEIGHT * _HYPERPRIOR_VARIANCE
                self._variances = np.minimum(squares / (determined + _HYPERPRIOR_WEIGHT), _MOST_VARIANCE)
        return weights
