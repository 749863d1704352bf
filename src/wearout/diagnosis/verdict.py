"""The verdict on a key's fatigue, from the 95% interval of the adjusted rate of all its repeats."""

import math
from typing import Literal

import numpy as np

from wearout.metrics.intervals import COUNT, TOTAL, USERS, Estimate

Verdict = Literal["fatigue", "none", "confounded", "too little data"]

FATIGUE_BELOW = 0.95
NONE_ABOVE = 0.90
FAVOURED_ABOVE = 1.05
"""A reshow ratio over this means that the feed repeats what users like."""

_AMPLE_CLICKS = 1000
"""With this many clicks on repeats, a rate that clicks drive lacks a verdict because of selection."""
_USUAL_DESIGN_EFFECT = 4
"""About how much the model's adjustments raise the variance of a rate over what its clicks alone give."""


def verdict_on(
    rate: Estimate | None,
    clicks: float,
    *,
    clicks_drive_exposure: bool = False,
    withdrawn: Estimate | None = None,
) -> Verdict:
    """The verdict on a pooled `rate` that rests on this many `clicks`.

    Where the feed withdraws clicked items, `withdrawn` is the rate before any allowance for that.
    """
    if rate is None:
        return "too little data"
    if withdrawn and withdrawn.below(1):
        return "confounded"
    if rate.below(FATIGUE_BELOW):
        return "fatigue"
    if rate.above(NONE_ABOVE):
        return "none"
    return "confounded" if clicks_drive_exposure and clicks >= _AMPLE_CLICKS else "too little data"


def data_needed(
    rate: Estimate | None, repeats: np.ndarray, firsts: np.ndarray, lasting_doubt: float
) -> float | None:
    """About how many times as many users would show a fall of 10%, or its absence, four times in five.

    `repeats` and `firsts` are the moments of clicks on repeats and on first impressions. The answer rests
    mostly on their sizes, because the rate and its interval vary widely between small samples. It is None
    without clicks or without repeats, and if no number of users would do because of `lasting_doubt`, the
    standard deviation that is allowed for bias in the log of the rate.
    """
    spread = math.exp(2.8 * lasting_doubt)
    if rate and rate.value * spread > FATIGUE_BELOW and rate.value / spread < NONE_ABOVE:
        return None
    clicks = repeats[TOTAL] + firsts[TOTAL]
    if not (clicks and repeats[COUNT] and firsts[COUNT]):
        return None
    click_rate = clicks / (repeats[COUNT] + firsts[COUNT])
    variance = _USUAL_DESIGN_EFFECT * (1 / repeats[COUNT] + 1 / firsts[COUNT]) / click_rate
    if rate and rate.high and repeats[TOTAL] >= 20:
        variance = (
            math.sqrt(variance) * math.log(rate.high / rate.value) / 2
        )  # The geometric mean of the two.
    return float(max(variance * (2.8 / math.log(NONE_ABOVE)) ** 2, 30 / repeats[USERS], 1.5))
