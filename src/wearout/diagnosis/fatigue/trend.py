"""Whether users tire faster from week to week."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from wearout.diagnosis.click_model.effects import variance
from wearout.diagnosis.click_model.factors import STATE_DOSES
from wearout.diagnosis.click_model.selection_bias import KeyEstimate
from wearout.diagnosis.segments import WEEK_AXIS, Segments
from wearout.metrics.intervals import Estimate, t_quantile

_FEWEST_CLICKS = 100
"""A week with fewer clicks on repeats does not count."""
_DRIFT = 0.005
"""A standard deviation for the slope that comes from exposures shifting within their bins."""
_UNUSUAL, _LEAST_INFORMATION = 3, 4
"""An item is unusual if its score is this many standard errors out, and rests on this many clicks."""
_REFITS = 3


@dataclass(frozen=True)
class Trend:
    """The trend at equal exposure.

    A week's own `pooled` rate also falls as earlier impressions pile up, above all at the start of a log.
    """

    verdict: Literal["worsening", "improving", "no clear trend"]
    """A direction is named if the slope differs from 0 at the 1% level."""
    per_week: Estimate
    """The weekly change in the click rate of repeats, against first impressions: -0.05 is a fall of 5%."""


def slope_from_unusual_items(scores: pl.DataFrame) -> float:
    """How much of the weekly slope comes from the few items whose repeats clearly differ from the rest.

    Users meet lasting favourites at the start of a log, which makes its first week look less tired. The slope
    is therefore fitted again without such items, from the `scores` that `members.item_scores` gives.
    """
    item = np.unique(scores["value"].to_numpy(), return_inverse=True)[1]
    score, information, week = (scores[name].to_numpy() for name in ("score", "information", "week"))
    item_information = np.bincount(item, information)

    def line(kept: np.ndarray) -> tuple[float, np.ndarray]:
        """The slope of the kept periods' scores, and the score that it predicts for every period."""
        weight = information * kept
        centred = week - weight @ week / max(weight.sum(), 1e-9)
        slope = (kept * centred) @ score / max(weight @ centred**2, _LEAST_INFORMATION)
        return slope, information * (kept @ score / max(weight.sum(), 1e-9) + slope * centred)

    slope_of_all, predicted = line(np.ones(len(item)))
    for _ in range(_REFITS):
        unusual = np.bincount(item, score - predicted) ** 2 > _UNUSUAL**2 * item_information
        unusual &= item_information >= _LEAST_INFORMATION
        slope_of_rest, predicted = line(1.0 - unusual[item])
    return float(slope_of_all - slope_of_rest)


def trend(estimate: KeyEstimate, segments: Segments, spurious_slope: float = 0.0) -> Trend | None:
    """None unless at least two weeks have enough clicks on repeats.

    `spurious_slope` is taken off the slope of the log rate, and half of it is added to its error.
    """
    table, grid = estimate.table, segments.grid()
    clicks = np.bincount(grid[WEEK_AXIS, table.combination], table.clicks, len(segments.weeks))
    clicks[clicks < _FEWEST_CLICKS] = 0
    if np.count_nonzero(clicks) < 2:
        return None
    # Each week's effects are averaged over the same mix: the whole log's doses, users and segments.
    effects = estimate.effect.by_segment
    mix = np.zeros(effects.shape[:2])
    np.add.at(mix, (table.combination, STATE_DOSES[table.state]), table.clicks / table.clicks.sum())
    mix = mix.reshape(*segments.shape, -1).sum(WEEK_AXIS).ravel()
    by_week = np.moveaxis(effects.reshape(*segments.shape, *effects.shape[1:]), WEEK_AXIS, 0)
    logs = mix @ by_week.reshape(len(clicks), len(mix), -1)

    week = np.arange(len(clicks)) - np.average(np.arange(len(clicks)), weights=clicks)
    slope = (clicks * week) @ logs / (clicks @ week**2)
    slope[0] -= spurious_slope
    error, freedom = math.hypot(math.sqrt(variance(slope)), _DRIFT, spurious_slope / 2), len(slope) - 1
    per_week = Estimate(*(math.expm1(slope[0] + side * t_quantile(freedom) * error) for side in (0, -1, 1)))
    if abs(slope[0]) < t_quantile(freedom, 0.99) * error:
        return Trend("no clear trend", per_week)
    return Trend("worsening" if slope[0] < 0 else "improving", per_week)
