"""The verdict on item fatigue, from the adjusted rate of all repeats together."""

import math
from typing import Literal

import numpy as np

from wearout.metrics.intervals import COUNT, USERS, Estimate

Verdict = Literal["fatigue", "none", "confounded", "too little data"]

FATIGUE_BELOW = 0.95
NONE_ABOVE = 0.90
WITHDRAWN_BELOW = 0.8
FAVOURED_ABOVE = 1.05

_POWER = 2.8 / 1.96
"""A distance of this many margins is resolved four times in five."""


def verdict_on(rate: Estimate | None, reshow_ratio: Estimate | None = None) -> Verdict:
    if rate is None:
        return "too little data"
    if reshow_ratio and reshow_ratio.below(WITHDRAWN_BELOW) and rate.below(1):
        return "confounded"
    if rate.below(FATIGUE_BELOW):
        return "fatigue"
    return "none" if rate.above(NONE_ABOVE) else "too little data"


def data_needed(rate: Estimate | None, repeats: np.ndarray, click_rate: float) -> float | None:
    """About how many times as many users would probably give a verdict. None without clicks or repeats."""
    if rate and rate.low and rate.high:
        # Distances under 5% are within the estimate's own error, so none smaller is aimed at. Nor is a large
        # one trusted: with so wide an interval, there may well be no fatigue at all.
        distance = max(math.log(FATIGUE_BELOW / rate.value), math.log(rate.value / NONE_ABOVE), 0.05)
        distance = min(distance, -math.log(NONE_ABOVE))
        return max((_POWER * math.log(rate.high / rate.value) / distance) ** 2, 1.5)
    if not repeats[COUNT] or not click_rate:
        return None
    # 400 clicks on repeats, from 30 users, pin the rate down to about 10%.
    return float(max(400 / (repeats[COUNT] * click_rate), 30 / repeats[USERS], 1.5))
