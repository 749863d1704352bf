"""The statistics of an A/B test: Welch's t-test with CUPED, the sample ratio check, and power.

Everything is computed from sums over users, so partitions of users can be summed one at a time. The tests
compare the results with those of tea-tasting, which is too heavy a dependency for these few formulas.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc, ndtri

from wearout.metrics.intervals import FEWEST_USERS, Estimate, effective_users, t_quantile, t_test

SIGNIFICANCE, POWER = 0.05, 0.8
ALARM = 0.001
"""The p-value under which a check of the test's own soundness fails."""

_TOTAL, _COUNT, _EARLIER_TOTAL, _EARLIER_COUNT = range(4)
_FEWEST_FOR_CUPED = 30
"""With fewer users who have earlier activity, its slope is too uncertain to help."""
_FEWEST_FOR_OWN_VARIANCE, _FEWEST_IN_A_SMALL_ARM = 10, 100
"""An arm with fewer informative users often lacks the extreme ones, and so understates its own variance. In
arms of about equal size these errors cancel, so an arm that is under half the other's size needs more."""


@dataclass(frozen=True)
class Change:
    """An arm's metric against the control's. Intervals and the p-value allow for the number of arms."""

    difference: Estimate
    relative: Estimate | None
    """0.1 means 10% more than the control. None unless the control's value is positive."""
    p_value: float | None
    significant: bool
    unadjusted: Estimate | None = None
    """`relative` without the adjustment for earlier activity. None if none was made."""
    variance_removed: float = 0.0
    """The share of the variance that the adjustment for earlier activity (CUPED) took away."""
    detectable: float | None = None
    """The smallest true relative change that the test finds four times in five."""


@dataclass(frozen=True, eq=False)
class MetricSums:
    """Sums over users of one metric's four values: a total and a count, in the test and before it.

    A metric is its total over its count. For a mean per user, every user's count is 1. The arrays may have
    further leading axes, such as one for the arm.
    """

    sums: np.ndarray
    """[4]"""
    products: np.ndarray
    """[4, 4]: the sums of the values' products."""
    users: np.ndarray
    """[4]: for each value, the number of users for whom it is not 0."""
    negative_users: np.ndarray
    """The number of users whose total is negative."""

    @classmethod
    def of(cls, values: np.ndarray, cell: np.ndarray, cells: int) -> "MetricSums":
        """Sum the users' `values` [4, users] within each of some cells, such as arms."""

        def by_cell(column: np.ndarray) -> np.ndarray:
            return np.bincount(cell, column, cells)

        return cls(
            np.stack([by_cell(column) for column in values], axis=1),
            np.stack(
                [np.stack([by_cell(one * other) for other in values], axis=1) for one in values], axis=1
            ),
            np.stack([by_cell(column != 0) for column in values], axis=1),
            by_cell(values[_TOTAL] < 0),
        )

    def with_idle_users(self, idle: np.ndarray) -> "MetricSums":
        """For a mean per user: add to each cell so many users who did nothing, before the test or in it."""
        values = np.array([0.0, 1.0, 0.0, 1.0])
        added = np.multiply.outer(idle, values)
        products = self.products + np.multiply.outer(added, values)
        return MetricSums(self.sums + added, products, self.users + added, self.negative_users)

    def pooled(self, weights: np.ndarray, drawn: np.ndarray | float = 1.0) -> "MetricSums":
        """The sums over all cells, with each user's values multiplied by the weight of their cell.

        With `drawn`, they are the sums to expect if that share of each cell's users is drawn at random. The
        numbers of users are still those that they are estimated from.
        """
        included = (weights > 0).astype(float)
        return MetricSums(
            (drawn * weights) @ self.sums,
            np.tensordot(drawn * weights**2, self.products, 1),
            included @ self.users,
            included @ self.negative_users,
        )

    def __add__(self, other: "MetricSums") -> "MetricSums":
        return MetricSums(*(own + getattr(other, name) for name, own in vars(self).items()))

    @property
    def moments(self) -> np.ndarray:
        """The metric in the test, as the moments that `metrics.intervals` takes."""
        (yy, yn), (_, nn) = self.products[:2, :2]
        return np.array([*self.sums[:2], yy, yn, nn, self.users[_COUNT]])

    @property
    def informative_users(self) -> float:
        """The users whose total is not 0. For a flag that most users have, it is those who lack it."""
        with_total, is_flag = self.users[_TOTAL], math.isclose(*self.products[_TOTAL, [_TOTAL, _COUNT]])
        return min(with_total, self.users[_COUNT] - with_total) if is_flag else with_total

    @property
    def ratios(self) -> np.ndarray:
        """The metric in the test, and before it. It is 0 where nothing was counted."""
        totals, counts = self.sums.reshape(2, 2).T
        return np.divide(totals, counts, out=np.zeros(2), where=counts > 0)

    @property
    def covariance(self) -> np.ndarray:
        """[2, 2]: of `ratios`, by the delta method."""
        gradients = np.zeros((2, 4))
        for row, (total, count) in enumerate(((_TOTAL, _COUNT), (_EARLIER_TOTAL, _EARLIER_COUNT))):
            if (users := self.users[count]) > 1:
                scale = math.sqrt(users / (users - 1)) / self.sums[count]
                gradients[row, [total, count]] = scale, -scale * self.ratios[row]
        return gradients @ self.products @ gradients.T


def compare(
    arm: MetricSums, control: MetricSums, comparisons: int = 1, redrawn: Sequence[MetricSums] = ()
) -> Change | None:
    """Test an arm against the control. Returns None if the metric counted nothing in one of them.

    If enough users were active before the test, the arms are adjusted for that activity (CUPED).

    Args:
        arm, control: The sums of each one's users.
        comparisons: How many arms are tested, for Bonferroni's correction.
        redrawn: If the arms' shares changed during the test: the sums to expect of each, were its users
            drawn again from both.
    """
    pair, both = (arm, control), arm + control
    if not all(each.sums[_COUNT] for each in pair):
        return None
    if min(each.users[_COUNT] for each in pair) < FEWEST_USERS:
        value, base = (float(each.ratios[0]) for each in pair)
        return Change(Estimate(value - base), Estimate(value / base - 1) if base > 0 else None, None, False)

    lowest = -math.inf if both.negative_users else -1.0
    sides = list(map(_Side.of, pair, pair[::-1], redrawn or (None, None)))
    plain, variance = _test(sides, 0.0, comparisons, lowest)
    if not variance or not _has_earlier_activity(arm, control):
        return plain
    slope = both.covariance[0, 1] / both.covariance[1, 1]
    adjusted, remaining = _test(sides, slope, comparisons, lowest)
    return replace(adjusted, unadjusted=plain.relative, variance_removed=max(1 - remaining / variance, 0.0))


def sample_ratio_p_value(users: np.ndarray, shares: np.ndarray) -> float:
    """The chi-square test of the arms' sizes against their planned shares. Both are [periods, arms]."""
    expected = shares * users.sum(axis=1, keepdims=True)
    planned = expected > 0
    if users[~planned].any():
        return 0.0
    freedom = planned.sum() - planned.any(axis=1).sum()
    statistic = ((users - expected)[planned] ** 2 / expected[planned]).sum()
    return float(chdtrc(freedom, statistic)) if freedom else 1.0


def _has_earlier_activity(arm: MetricSums, control: MetricSums) -> bool:
    both = arm + control
    varies = both.covariance[1, 1] > 1e-12 * both.ratios[1] ** 2  # Anything less is rounding error.
    in_each_arm = min(arm.users[_EARLIER_COUNT], control.users[_EARLIER_COUNT]) >= FEWEST_USERS
    return bool(varies and in_each_arm and both.users[_EARLIER_TOTAL] >= _FEWEST_FOR_CUPED)


@dataclass(frozen=True, eq=False)
class _Side:
    """One of two arms that are compared."""

    sums: MetricSums
    estimates: list[tuple[np.ndarray, float]]
    """Estimates of the covariance of its `ratios`, with their degrees of freedom. The largest is used."""

    @classmethod
    def of(cls, own: MetricSums, other: MetricSums, redrawn: MetricSums | None) -> "_Side":
        """An arm with few informative users also gets the estimate for a like draw from both arms."""
        users, effective, both = own.informative_users, effective_users(own.moments), own + other
        estimates = [(own.covariance, effective - 1)]
        is_small = redrawn is not None or 2 * own.users[_COUNT] < other.users[_COUNT]
        if users < _FEWEST_FOR_OWN_VARIANCE or (is_small and min(users, effective) < _FEWEST_IN_A_SMALL_ARM):
            shared = redrawn.covariance if redrawn else both.covariance * both.sums[_COUNT] / own.sums[_COUNT]
            estimates.append((shared, effective_users(both.moments) - 1))
        return cls(own, estimates)


def _test(sides: Sequence[_Side], slope: float, comparisons: int, lowest: float) -> tuple[Change, float]:
    """Welch's test of each arm's metric as if both arms had had the same earlier activity.

    Args:
        sides: The arm, then the control.
        slope: That of the metric on its earlier value. With 0, nothing is adjusted.
        comparisons: As for `compare`.
        lowest: The lowest relative change that is possible.

    Returns:
        The change, and the variance of the difference.
    """
    (arm, control), residual = (side.sums for side in sides), np.array([1, -slope])
    largest = (max(side.estimates, key=lambda each: residual @ each[0] @ residual) for side in sides)
    covariances, freedoms = zip(*largest, strict=True)
    share = arm.sums[_EARLIER_COUNT] / ((arm + control).sums[_EARLIER_COUNT] or 1)
    # Each adjusted value is `own - slope * (own earlier - pooled earlier)`, which is linear in the ratios.
    from_arm = np.array([[1, -slope * (1 - share)], [0, slope * share]])
    from_control = np.array([[0, slope * (1 - share)], [1, -slope * share]])
    value, base = (from_arm @ arm.ratios + from_control @ control.ratios).tolist()
    covariance = from_arm @ covariances[0] @ from_arm.T + from_control @ covariances[1] @ from_control.T

    variances = np.array([residual @ each @ residual for each in covariances]).clip(0)
    error, alpha = math.sqrt(variances.sum()), SIGNIFICANCE / comparisons
    freedom = error**4 / (variances**2 / np.maximum(freedoms, 1)).sum() if error else math.inf
    p_value = min(t_test(value - base, error**2, freedom) * comparisons, 1)
    quantile = t_quantile(freedom, 1 - alpha)
    difference = Estimate(*(value - base + side * quantile * error for side in (0, -1, 1)))
    change = Change(difference, None, p_value, p_value < SIGNIFICANCE)
    if base > 0:
        relative = _fieller(value, base, covariance * quantile**2, lowest)
        detectable = float(ndtri(1 - alpha / 2) + ndtri(POWER)) * error / base
        change = replace(change, relative=relative, detectable=detectable)
    return change, error**2


def _fieller(value: float, base: float, margins: np.ndarray, lowest: float) -> Estimate:
    """The relative change, with Fieller's interval, which excludes 0 exactly when the difference's does.

    `margins` is the covariance matrix of `value` and `base`, times the square of the t quantile.
    """
    square, product = base**2 - margins[1, 1], value * base - margins[0, 1]
    if square <= 0:
        return Estimate(value / base - 1)
    root = math.sqrt(max(product**2 - square * (value**2 - margins[0, 0]), 0))
    ratios = (value / base, (product - root) / square, (product + root) / square)
    return Estimate(*(max(float(ratio) - 1, lowest) for ratio in ratios))
