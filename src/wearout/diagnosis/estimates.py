"""Numbers with 95% intervals. Users, not rows, are the independent units."""

import math
from dataclasses import dataclass

import numpy as np
from numba import types
from scipy.special import betaincinv, stdtrit

from wearout.runtime.compiled import kernel, reads

FEWEST_USERS = 5
"""With fewer users than this, their spread says nothing, and there is no interval."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    """The ends of the 95% interval; None where too few users stand behind the value."""
    high: float | None = None

    def complement(self) -> "Estimate":
        """One minus this."""
        if self.low is None or self.high is None:
            return Estimate(1 - self.value)
        return Estimate(1 - self.value, 1 - self.high, 1 - self.low)

    def times(self, factor: float) -> "Estimate":
        """This times a positive number."""
        if self.low is None or self.high is None:
            return Estimate(self.value * factor)
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def above(self, other: "Estimate | float") -> bool:
        """Whether this interval lies wholly above a number or another interval."""
        limit = other.high if isinstance(other, Estimate) else other
        return self.low is not None and limit is not None and self.low > limit

    def below(self, limit: float) -> bool:
        return self.high is not None and self.high < limit


def t_quantile(freedom: float, level: float = 0.95) -> float:
    return float(stdtrit(max(freedom, 1), (1 + level) / 2))


# Moments: sums over users of their total y, total n, y², yn and n², then the number of users with any n.
# They add up across buckets, and give the ratio of y to n with its variance.
TOTAL, COUNT, _YY, _YN, _NN, USERS = range(6)


def moments_of(y: np.ndarray, n: np.ndarray | float = 1.0) -> np.ndarray:
    """The moments of one total and one count for each user."""
    y = np.asarray(y, np.float64)
    n = np.broadcast_to(np.asarray(n, np.float64), y.shape)
    return np.array([y.sum(), n.sum(), (y * y).sum(), (y * n).sum(), (n * n).sum(), np.count_nonzero(n)])


def tally(
    offsets: np.ndarray, part: np.ndarray, parts: int, cell: np.ndarray, cells: int, values: np.ndarray
) -> np.ndarray:
    """Moments [parts, cells, 6] of the rows' values. Each user has a `part`, each row a `cell` (or -1)."""
    moments, own = np.zeros((parts, cells, 6)), np.zeros((cells, 2))
    cell, values = np.ascontiguousarray(cell, np.int16), np.ascontiguousarray(values, np.float32)
    _tally(offsets, part.astype(np.int32), cell, values, own, np.zeros(cells + 1, np.uint32), moments)
    return moments


def effective_users(moments: np.ndarray) -> float:
    """How many equally active users would carry as much information."""
    return float(moments[COUNT] ** 2 / moments[_NN]) if moments[COUNT] else 0.0


def variance_of(moments: np.ndarray) -> float:
    """The variance of the ratio of total to count. It needs two users."""
    y, n, yy, yn, nn, users = moments
    return float(max(yy - 2 * y / n * yn + (y / n) ** 2 * nn, 0) / n**2 * users / (users - 1))


def mean_of(moments: np.ndarray) -> Estimate | None:
    """Total over count, of something that is never negative."""
    if not moments[COUNT]:
        return None
    mean = float(moments[TOTAL] / moments[COUNT])
    if moments[USERS] < FEWEST_USERS:
        return Estimate(mean)
    margin = t_quantile(effective_users(moments) - 1) * math.sqrt(variance_of(moments))
    return Estimate(mean, max(mean - margin, 0), mean + margin)


def rate_of(moments: np.ndarray) -> Estimate | None:
    """Total over count, of zeros and ones: an exact binomial interval at the effective number of rows."""
    if not moments[COUNT]:
        return None
    rate, rows = float(moments[TOTAL] / moments[COUNT]), float(moments[COUNT])
    if moments[USERS] < FEWEST_USERS:
        return Estimate(rate)
    if variance := variance_of(moments):
        variance *= (t_quantile(effective_users(moments) - 1) / t_quantile(math.inf)) ** 2
        rows = min(rows, rate * (1 - rate) / variance) or rows
    low = betaincinv(rate * rows, (1 - rate) * rows + 1, 0.025) if rate > 0 else 0
    high = betaincinv(rate * rows + 1, (1 - rate) * rows, 0.975) if rate < 1 else 1
    return Estimate(rate, float(low), float(high))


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


_ROWS = [types.Array(kind, 1, "C", readonly=True) for kind in (types.int16, types.float32)]


@kernel(
    reads(np.int64),
    reads(np.int32),
    *_ROWS,
    types.float64[:, ::1],
    types.uint32[::1],
    types.float64[:, :, ::1],
)
def _tally(
    offsets: np.ndarray,
    part: np.ndarray,
    cell: np.ndarray,
    values: np.ndarray,
    own: np.ndarray,
    touched: np.ndarray,
    moments: np.ndarray,
) -> None:
    """`own` is room for one user's total and count in each cell, and `touched` for a list of their cells."""
    for user in range(len(offsets) - 1):
        count = 0
        for row in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            if cell[row] >= 0:
                place = touched[count] = np.uint32(cell[row])
                count += own[place, 1] == 0
                own[place, 0] += values[row]
                own[place, 1] += 1
        for i in range(count):
            group, which = part[user], touched[i]
            y, n = own[which, 0], own[which, 1]
            own[which, 0] = own[which, 1] = 0
            moments[group, which, TOTAL] += y
            moments[group, which, COUNT] += n
            moments[group, which, _YY] += y * y
            moments[group, which, _YN] += y * n
            moments[group, which, _NN] += n * n
            moments[group, which, USERS] += 1
