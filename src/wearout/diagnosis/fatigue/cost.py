"""What fatigue costs in clicks and other outcomes, and how hides and the like go with exposure."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from wearout.diagnosis.bins import Bins
from wearout.diagnosis.click_model.effects import KeyEffect, RepeatTable
from wearout.metrics.intervals import COUNT, USERS, Estimate, ratio_of


@dataclass(frozen=True)
class OutcomePoint:
    """An outcome's raw mean for each impression, at one level of exposure.

    It is only an association: users who are shown more also differ in other ways.
    """

    views: int
    """The fewest earlier impressions in the bin."""
    label: str
    mean: Estimate
    rows: int
    users: int


def outcome_curve(moments: np.ndarray, bins: Bins) -> tuple[OutcomePoint, ...]:
    """From an outcome's moments by bin of earlier impressions."""
    return tuple(
        OutcomePoint(int(views), label, mean, int(each[COUNT]), int(each[USERS]))
        for views, label, each in zip(bins.starts, bins.labels, moments, strict=True)
        if (mean := ratio_of(each, lowest=0 if (moments[:, 0] >= 0).all() else -math.inf))
    )


def amount_lost(earned: float, possible: float, rate: Estimate) -> Estimate:
    """What repeats could have earned, less what they did. The interval follows from that of their `rate`."""
    if rate.low is None or rate.high is None:
        return Estimate(possible - earned)
    ends = sorted(possible * rate.value / end - earned for end in (rate.low, rate.high))
    return Estimate(possible - earned, *ends)


def outcomes_lost(
    table: RepeatTable, effect: KeyEffect, rate: Estimate, names: Iterable[str]
) -> dict[str, Estimate]:
    """For outcomes that follow a click. Each lost click is taken to be worth as much as those that remain."""
    scale = 1 / table.multipliers(effect)
    return {
        name: amount_lost(float(table.outcomes[name].sum()), float(table.outcomes[name] @ scale), rate)
        for name in names
    }


def lost_together(clicks: float, losses: Iterable[Estimate]) -> Estimate | None:
    """The clicks lost to several keys. It is more than their sum, because the keys' multipliers multiply."""
    ends = [(each.value, each.low, each.high) for each in losses if each.low is not None]
    if not ends or not clicks:
        return None
    value, low, high = np.log1p(np.array(ends, float).T / clicks)
    logs = value.sum() + np.array([0, -np.linalg.norm(value - low), np.linalg.norm(high - value)])
    return Estimate(*(clicks * np.expm1(logs)).tolist())
