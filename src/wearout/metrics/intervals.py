"""95% intervals and t-tests that take users, not rows, as the independent units.

Every metric here is a ratio: a total summed over users, divided by a count summed over users. Its variance
comes from the delta method, which needs only six sums, called the *moments*: the users' totals y, their
counts n, y², yn, n², and the number of users with a count. The moments of separate sets of users add up, so
they can be computed one partition at a time.
"""

import math
from dataclasses import dataclass

import numpy as np
from numba import types
from scipy.special import betaincinv, stdtr, stdtrit

from wearout.runtime.compiled import kernel, reads

FEWEST_USERS = 5
"""With fewer users than this, their variance is too uncertain to give an interval."""

TOTAL, COUNT, _YY, _YN, _NN, USERS = range(6)
"""Indices into an array of moments."""


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    """NaN if the data give no value; JSON outputs then hold null."""
    low: float | None = None
    """`low` and `high` are None if there are too few users for an interval."""
    high: float | None = None

    def __eq__(self, other: object) -> bool:
        """Two estimates without a value are equal, although NaN equals nothing."""
        return isinstance(other, Estimate) and self._compared == other._compared

    def __hash__(self) -> int:
        return hash(self._compared)

    @property
    def _compared(self) -> tuple[float | None, ...]:
        return None if math.isnan(self.value) else self.value, self.low, self.high

    def complement(self) -> "Estimate":
        """One minus this estimate."""
        if self.low is None or self.high is None:
            return Estimate(1 - self.value)
        return Estimate(1 - self.value, 1 - self.high, 1 - self.low)

    def times(self, factor: float) -> "Estimate":
        """This estimate times a positive number."""
        if self.low is None or self.high is None:
            return Estimate(self.value * factor)
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def above(self, other: "Estimate | float") -> bool:
        """Whether the whole interval lies above a number, or above another interval."""
        limit = other.high if isinstance(other, Estimate) else other
        return self.low is not None and limit is not None and self.low > limit

    def below(self, limit: float) -> bool:
        """Whether the whole interval lies below a number."""
        return self.high is not None and self.high < limit


def t_quantile(freedom: float, level: float = 0.95) -> float:
    """The half-width of a two-sided Student's t interval, in standard errors."""
    return float(stdtrit(max(freedom, 1), (1 + level) / 2))


def t_test(difference: float, variance: float, freedom: float) -> float:
    """The two-sided p-value of a difference that has this variance and these degrees of freedom."""
    if not variance:
        return float(difference == 0)
    return float(2 * stdtr(max(freedom, 1), -abs(difference) / math.sqrt(variance)))


def moments_of(y: np.ndarray, n: np.ndarray | float = 1.0) -> np.ndarray:
    """The moments of one total `y` and one count `n` for each user."""
    y = np.asarray(y, np.float64)
    n = np.broadcast_to(np.asarray(n, np.float64), y.shape)
    return np.array([y.sum(), n.sum(), (y * y).sum(), (y * n).sum(), (n * n).sum(), np.count_nonzero(n)])


def tally(
    offsets: np.ndarray, part: np.ndarray, parts: int, cell: np.ndarray, cells: int, values: np.ndarray
) -> np.ndarray:
    """The moments [parts, cells, 6] of the rows' `values`, broken down two ways.

    `offsets` delimit each user's rows. Each user belongs to a `part`, such as an arm, and each row to a
    `cell`, such as a bin of earlier impressions. Rows whose cell is -1 are left out.
    """
    moments, own = np.zeros((parts, cells, 6)), np.zeros((cells, 2))
    cell, values = np.ascontiguousarray(cell, np.int16), np.ascontiguousarray(values, np.float32)
    _tally(offsets, part.astype(np.int32), cell, values, own, np.zeros(cells + 1, np.uint32), moments)
    return moments


def effective_users(moments: np.ndarray) -> float:
    """How many equally active users would carry as much information (Kish's effective sample size)."""
    return float(moments[COUNT] ** 2 / moments[_NN]) if moments[COUNT] else 0.0


def variance_of(moments: np.ndarray) -> float:
    """The variance of the ratio of total to count. There must be at least two users."""
    y, n, yy, yn, nn, users = moments
    return float(max(yy - 2 * y / n * yn + (y / n) ** 2 * nn, 0) / n**2 * users / (users - 1))


def ratio_of(moments: np.ndarray, lowest: float = -math.inf) -> Estimate | None:
    """Total over count, with a t interval that is cut off at `lowest`. None if nothing was counted."""
    if not moments[COUNT]:
        return None
    ratio = float(moments[TOTAL] / moments[COUNT])
    if moments[USERS] < FEWEST_USERS:
        return Estimate(ratio)
    margin = t_quantile(effective_users(moments) - 1) * math.sqrt(variance_of(moments))
    return Estimate(ratio, max(ratio - margin, lowest), ratio + margin)


def mean_of(moments: np.ndarray) -> Estimate | None:
    """`ratio_of`, for a quantity that is never negative."""
    return ratio_of(moments, lowest=0)


def rate_of(moments: np.ndarray) -> Estimate | None:
    """Total over count, for zeros and ones: a Clopper-Pearson interval at the effective number of rows."""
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


def p_value_of(moments: np.ndarray) -> float | None:
    """The p-value of the t-test that matches `ratio_of`: is the ratio 0? None with fewer than two users."""
    if moments[USERS] < 2:
        return None
    return t_test(moments[TOTAL] / moments[COUNT], variance_of(moments), effective_users(moments) - 1)


def paired_change(ours: np.ndarray, theirs: np.ndarray, level: float = 0.95) -> Estimate | None:
    """The relative change from one ratio to another that was measured on the same users; 0.1 means +10%.

    Each array is [2, users]: the users' totals, then their counts. The interval is symmetric on a log scale.
    Returns None if `theirs` is 0.
    """
    terms = np.vstack([ours, theirs])
    our_total, our_count, their_total, their_count = sums = terms.sum(axis=1)
    if not their_total:
        return None
    ratio = float((our_total / our_count) / (their_total / their_count))
    if np.count_nonzero(terms, axis=1).min() < FEWEST_USERS:
        return Estimate(ratio - 1)
    # To first order, the error in the log of the ratio is the sum of these terms over the users.
    users, influence = terms.shape[1], np.array([1, -1, -1, 1]) @ (terms / sums[:, None])
    margin = t_quantile(users - 1, level) * math.sqrt(variance_of(moments_of(users * influence)))
    return Estimate(ratio - 1, ratio * math.exp(-margin) - 1, ratio * math.exp(margin) - 1)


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
    """`own` and `touched` are scratch space: one user's total and count by cell, and the cells in use."""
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
