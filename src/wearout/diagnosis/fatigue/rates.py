"""Turns a key's replicated effect into rates with 95% intervals, for any grouping of its repeats."""

import math
from dataclasses import dataclass

import numpy as np

from wearout.diagnosis.click_model.effects import variance
from wearout.diagnosis.click_model.selection_bias import KeyEstimate
from wearout.metrics.intervals import FEWEST_USERS, TOTAL, USERS, Estimate, effective_users, t_quantile

_MODEL_ERROR = 0.01
"""A standard deviation that is added to every log rate: no model of a log is exact, however large the log."""


@dataclass(frozen=True, eq=False)
class GroupRates:
    """For each group of a key's repeats: their clicks, over those expected without the key's effect."""

    logs: np.ndarray
    """Replicated: [group, lanes]."""
    clicks: np.ndarray
    """Expected."""
    taste: np.ndarray
    """[2, group]: `KeyEstimate.taste_if_withdrawn`, or zeros."""

    @classmethod
    def of(cls, estimate: KeyEstimate, group: np.ndarray, groups: int) -> "GroupRates":
        """`group` gives the group of each row of the estimate's table."""
        table, taste = estimate.table, np.zeros((2, groups))
        clicks = np.bincount(group, table.clicks, groups)
        if estimate.taste_if_withdrawn is not None:
            for index, by_row in enumerate(estimate.taste_if_withdrawn[:, table.surface, table.views]):
                taste[index] = np.bincount(group, table.clicks * by_row, groups) / np.maximum(clicks, 1e-300)
        return cls(table.log_rates(estimate.effect, group, groups), clicks, taste)

    def observed(self, group: int, moments: np.ndarray) -> Estimate | None:
        """The rate, with no allowance for withdrawn items. `moments` are those of the group's clicks."""
        return rate_with_interval(self.logs[group], moments) if self.clicks[group] else None

    def rate(self, group: int, moments: np.ndarray) -> Estimate | None:
        """The rate. Where clicked items are withdrawn, its interval reaches as high as taste could put it."""
        rate = self.observed(group, moments)
        if rate is None or rate.high is None:
            return rate
        return Estimate(
            rate.value, rate.low, max(rate.high, min(rate.high * math.exp(self.taste[1, group]), 1))
        )

    def without_taste(self, group: int) -> float:
        """The best guess at the rate, had disliked items repeated no more than others."""
        log = self.logs[group, 0]
        return math.exp(max(log, min(log + self.taste[0, group], 0)))


def rate_with_interval(log_rate: np.ndarray, moments: np.ndarray) -> Estimate:
    """A replicated log rate as an estimate. `moments` are those of the clicks that it rests on."""
    rate = math.exp(log_rate[0])
    if moments[USERS] < FEWEST_USERS:
        return Estimate(rate)
    squared_error = float(variance(log_rate)) * moments[USERS] / (moments[USERS] - 1) + _MODEL_ERROR**2
    if moments[TOTAL] < 20:  # So few clicks can agree by luck.
        squared_error = max(squared_error, 1 / max(moments[TOTAL], 1))
    freedom = 1 / (1 / (len(log_rate) - 1) + 1 / max(effective_users(moments) - 1, 1))
    spread = math.exp(min(t_quantile(freedom) * math.sqrt(squared_error), 10))
    return Estimate(rate, rate / spread, rate * spread)
