"""Arms compared user by user. Each user lives through every arm, so their habits and luck cancel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.metrics.intervals import FEWEST_USERS, Estimate, t_quantile

METRICS = {
    "clicks": "Clicks per user",
    "expected_clicks": "Expected clicks per user",
    "lists": "Lists seen per user",
    "click_rate": "Click rate",
    "repeat_rate": "Repeat rate",
}
"""Their titles. Expected clicks add up the true chances, and so hold less luck than clicks."""


@dataclass(frozen=True, eq=False)
class UserTotals:
    """For each metric, [2, users]: the amounts and the counts whose sums have it as their ratio."""

    sums: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, frame: pl.DataFrame) -> "UserTotals":
        """From one arm's rows. Every user's first visit is the same in all arms, so their users match."""
        users = frame.group_by("user_id").agg(
            clicks=pl.col("clicked").sum(),
            expected=pl.col("true_probability").cast(pl.Float64).sum(),
            lists=pl.col("impression_id").n_unique(),
            rows=pl.len(),
            repeats=pl.len() - pl.col("item_id").n_unique(),
        )
        _, clicks, expected, lists, rows, repeats = users.sort("user_id").cast(pl.Float64).to_numpy().T
        ones = np.ones(len(users))
        pairs = (clicks, ones), (expected, ones), (lists, ones), (clicks, rows), (repeats, rows)
        return cls(dict(zip(METRICS, map(np.array, pairs), strict=True)))

    def value(self, metric: str) -> float:
        amount, count = self.sums[metric].sum(axis=1)
        return float(amount / count)

    def change_from(self, control: "UserTotals", metric: str, comparisons: int = 1) -> Estimate | None:
        """The relative change, or None from 0. Its interval is by the delta method, on a log scale."""
        value, base = self.value(metric), control.value(metric)
        if not base:
            return None
        terms = np.vstack([self.sums[metric], control.sums[metric]])
        users = terms.shape[1]
        if np.count_nonzero(terms, axis=1).min() < FEWEST_USERS:
            return Estimate(value / base - 1)
        pull = np.array([1, -1, -1, 1]) @ (terms / terms.sum(axis=1, keepdims=True))
        margin = t_quantile(users - 1, 1 - 0.05 / comparisons) * math.sqrt(users * pull.var(ddof=1))
        return Estimate(*(value / base * math.exp(side * margin) - 1 for side in (0, -1, 1)))


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float]
    changes: dict[str, Estimate | None]
    """Relative to the control, and empty for it. The 95% intervals allow for the number of arms."""


def outcomes(frames: Mapping[str, pl.DataFrame]) -> dict[str, Outcome]:
    """From each arm's rows. The first arm is the control."""
    totals = {name: UserTotals.of(frame) for name, frame in frames.items()}
    control = next(iter(totals.values()))
    return {
        name: Outcome(
            {metric: arm.value(metric) for metric in METRICS},
            {} if arm is control else {m: arm.change_from(control, m, len(totals) - 1) for m in METRICS},
        )
        for name, arm in totals.items()
    }
