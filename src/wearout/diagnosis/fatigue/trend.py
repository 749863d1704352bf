"""Whether users tire faster from week to week."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from wearout.diagnosis.click_model.effects import variance
from wearout.diagnosis.click_model.factors import STATE_DOSES
from wearout.diagnosis.click_model.selection_bias import KeyEstimate
from wearout.diagnosis.segments import WEEK_AXIS, Segments
from wearout.metrics.intervals import Estimate, t_quantile

_FEWEST_CLICKS = 100
"""A week with fewer clicks on repeats does not count."""
_DRIFT = 0.005
"""A standard deviation for the slope that comes from exposures shifting within their bins."""


@dataclass(frozen=True)
class Trend:
    """The trend at equal exposure.

    A week's own `pooled` rate also falls as earlier impressions pile up, above all at the start of a log.
    """

    verdict: Literal["worsening", "improving", "no clear trend"]
    """A direction is named if the slope differs from 0 at the 1% level."""
    per_week: Estimate
    """The weekly change in the click rate of repeats, against first impressions: -0.05 is a fall of 5%."""


def trend(estimate: KeyEstimate, segments: Segments) -> Trend | None:
    """None unless at least two weeks have enough clicks on repeats."""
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
    error, freedom = math.hypot(math.sqrt(variance(slope)), _DRIFT), len(slope) - 1
    per_week = Estimate(*(math.expm1(slope[0] + side * t_quantile(freedom) * error) for side in (0, -1, 1)))
    if abs(slope[0]) < t_quantile(freedom, 0.99) * error:
        return Trend("no clear trend", per_week)
    return Trend("worsening" if slope[0] < 0 else "improving", per_week)
