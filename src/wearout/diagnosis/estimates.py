"""Intervals for the click model's estimates, from bootstrap replicates."""

import math

import numpy as np

from wearout.metrics.intervals import FEWEST_USERS, USERS, Estimate, effective_users, t_quantile

# A replicated number is an array: its value, then how far each bootstrap replicate moves it, to first order.
# Sums and multiples of replicated numbers are replicated numbers.


def product(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of replicated numbers, along the last axis."""
    moved = one[..., :1] * other + other[..., :1] * one
    moved[..., 0] /= 2
    return moved


def quotient(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Of replicated numbers, along the last axis; 0 where `bottom` is 0."""
    inverse = np.divide(1, bottom[..., :1], out=np.zeros_like(bottom[..., :1]), where=bottom[..., :1] > 1e-12)
    return product(top, np.concatenate([inverse, -bottom[..., 1:] * inverse**2], axis=-1))


def relative_rate(observed: np.ndarray, expected: np.ndarray, rows: np.ndarray) -> Estimate | None:
    """Observed over expected events, both replicated, in the rows that have the moments `rows`."""
    if not expected[0] > 1e-6:
        return None
    ratio = float(observed[0] / expected[0])
    if rows[USERS] < FEWEST_USERS:
        return Estimate(ratio)
    moves = (observed[1:] / observed[0] if ratio else 0) - expected[1:] / expected[0]
    variance = float(np.mean(moves**2)) * rows[USERS] / (rows[USERS] - 1)
    freedom = 1 / (1 / len(moves) + 1 / max(effective_users(rows) - 1, 1))
    if not ratio:  # With no events, a Poisson mean is under 3.69.
        return Estimate(0.0, 0.0, float(3.69 / expected[0] * _spread(variance, freedom)))
    if observed[0] < 20:  # So few events can agree by luck.
        variance = max(variance, 1 / observed[0])
    spread = _spread(variance, freedom)
    return Estimate(ratio, ratio / spread, ratio * spread)


def _spread(log_variance: float, freedom: float) -> float:
    return math.exp(min(t_quantile(freedom) * math.sqrt(log_variance), 10))
