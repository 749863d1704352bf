"""Ranking metrics as sums for each user, from which intervals and paired tests follow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wearout.data.log import run_offsets
from wearout.metrics.intervals import USERS, Estimate, moments_of, p_value_of, ratio_of
from wearout.metrics.ranking import log_losses, placements, slate_metrics

FEWEST_TEST_USERS = 10
"""With fewer users than this, a ranking metric gets no interval and no ranker is called better."""


@dataclass(frozen=True, eq=False)
class UserSums:
    """A metric whose value is `total.sum() / weight.sum()`. Both arrays have one entry for each user."""

    total: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, offsets: np.ndarray, weights: np.ndarray | float = 1.0) -> "UserSums":
        """The weighted mean of the `values` that are not NaN. `offsets` delimit each user's values."""
        known, starts = ~np.isnan(values), offsets[:-1]
        total = np.add.reduceat(np.where(known, values * weights, 0.0), starts)
        return cls(total, np.add.reduceat(np.where(known, weights, 0.0), starts))

    @classmethod
    def mean(cls, runs: Sequence["UserSums"]) -> "UserSums":
        """The average of several runs on the same rows."""
        if len(runs) == 1:
            return runs[0]
        return cls(np.mean([run.total for run in runs], axis=0), runs[0].weight)

    def __sub__(self, other: "UserSums") -> "UserSums":
        """The paired difference from another ranker's sums on the same rows."""
        return UserSums(self.total - other.total, self.weight)

    @cached_property
    def value(self) -> float | None:
        return float(self.total.sum() / self.weight.sum()) if self.weight.any() else None

    def estimate(self, lowest: float = -math.inf) -> Estimate:
        """The value (NaN if there is none), with its interval over users, cut off at `lowest`."""
        estimate = ratio_of(self._moments, lowest) or Estimate(math.nan)
        return estimate if self._moments[USERS] >= FEWEST_TEST_USERS else Estimate(estimate.value)

    def p_value(self) -> float | None:
        """For a difference: the p-value of the two-sided paired t-test, with each user as one cluster."""
        return p_value_of(self._moments)

    @cached_property
    def _moments(self) -> np.ndarray:
        return moments_of(self.total, self.weight)


def slate_sums(metrics: Mapping[str, np.ndarray], users: np.ndarray) -> dict[str, UserSums]:
    """The unweighted means of metrics that have a value for each slate. `users` holds each slate's user."""
    offsets = run_offsets(users)
    return {name: UserSums.of(values, offsets) for name, values in metrics.items()}


def row_sums(
    scores: np.ndarray, clicked: np.ndarray, users: np.ndarray, probability: np.ndarray | None = None
) -> dict[str, UserSums]:
    """`auc`, `gauc` and, given click probabilities, `log_loss`. `users` holds each row's user."""
    offsets = run_offsets(users)
    user_auc = slate_metrics(scores, clicked, offsets, ())["list_auc"]
    sums = {
        "auc": UserSums.of(auc_terms(scores, clicked), offsets),
        "gauc": UserSums.of(user_auc, np.arange(len(offsets)), np.diff(offsets)),
    }
    if probability is not None:
        sums["log_loss"] = UserSums.of(log_losses(probability, clicked), offsets)
    return sums


def auc_terms(scores: np.ndarray, clicked: np.ndarray) -> np.ndarray:
    """A term for each row, whose mean is the AUC and has the AUC's variance (DeLong's components)."""
    placed = placements(scores, clicked)
    if not len(placed) or np.isnan(placed[0]):
        return placed
    value, rate = placed[clicked].mean(), clicked.mean()
    return value + (placed - value) / np.where(clicked, rate, 1 - rate)
