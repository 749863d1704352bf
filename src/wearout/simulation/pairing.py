"""A paired comparison of a trial's arms. Each user goes through every arm, so habits and luck cancel."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.metrics.intervals import Estimate, paired_change

METRICS = {
    "clicks": "Clicks per user",
    "expected_clicks": "Expected clicks per user",
    "lists": "Lists seen per user",
    "click_rate": "Click rate",
    "repeat_rate": "Repeat rate",
}
"""Each metric's title. Expected clicks add up the true probabilities, so they are less noisy than clicks."""


@dataclass(frozen=True, eq=False)
class UserTotals:
    """For each metric, an array of shape [2, users]: each user's numerator and denominator."""

    sums: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, frame: pl.DataFrame, user_ids: pl.Series | None = None) -> "UserTotals":
        """From one arm's viewed rows. `user_ids` are all arms', since a rule may send a user nothing."""
        frame = frame.filter("viewed") if "viewed" in frame.columns else frame
        users = frame.group_by("user_id").agg(
            clicks=pl.col("clicked").sum(),
            expected=pl.col("true_probability").cast(pl.Float64).sum(),
            lists=pl.col("impression_id").n_unique(),
            rows=pl.len(),
            repeats=pl.len() - pl.col("item_id").n_unique(),
        )
        if user_ids is not None:
            users = user_ids.to_frame().join(users, on="user_id", how="left").fill_null(0)
        _, clicks, expected, lists, rows, repeats = users.sort("user_id").cast(pl.Float64).to_numpy().T
        ones = np.ones(len(users))
        pairs = (clicks, ones), (expected, ones), (lists, ones), (clicks, rows), (repeats, rows)
        return cls(dict(zip(METRICS, map(np.array, pairs), strict=True)))

    def value(self, metric: str) -> float:
        amount, count = self.sums[metric].sum(axis=1)
        return float(amount / max(count, 1))

    def change_from(self, control: "UserTotals", metric: str, comparisons: int = 1) -> Estimate | None:
        """The relative change from the control, with an interval that allows for several comparisons."""
        return paired_change(self.sums[metric], control.sums[metric], 1 - 0.05 / comparisons)


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float]
    changes: dict[str, Estimate | None]
    """Relative to the control, and empty for it. The 95% intervals allow for the number of arms."""


def outcomes(frames: Mapping[str, pl.DataFrame]) -> dict[str, Outcome]:
    """From each arm's rows. The first arm is the control."""
    user_ids = pl.concat(frame["user_id"] for frame in frames.values()).unique()
    totals = {name: UserTotals.of(frame, user_ids) for name, frame in frames.items()}
    control = next(iter(totals.values()))
    return {
        name: Outcome(
            {metric: arm.value(metric) for metric in METRICS},
            {} if arm is control else {m: arm.change_from(control, m, len(totals) - 1) for m in METRICS},
        )
        for name, arm in totals.items()
    }
