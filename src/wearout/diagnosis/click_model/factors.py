"""The click model's factors: their levels, and the priors that let thin levels borrow from similar ones.

Each key has two factors. One has a level for each surface and state of exposure. The other has a level for
each combination of segments and *dose*, a coarse bin of the number of earlier impressions. In both, fatigue
is a level's effect less that of a first impression in the same place.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from wearout.diagnosis.bins import GAPS, VIEWS, durations
from wearout.diagnosis.click_model.poisson import PINNED
from wearout.diagnosis.click_model.prior import LowRank
from wearout.diagnosis.exposure import FIRST, IS_REPEAT, MISSING, RECENCIES, STATE_GAPS, STATE_VIEWS, STATES
from wearout.diagnosis.plan import Plan

DOSES = 4
STATE_DOSES = np.digitize(STATE_VIEWS, (1, 2, 4)).astype(np.int16)
"""Each state's dose: 0 if it is not a repeat, then for one, two or three, and more earlier impressions."""

ITEM_AGES = durations(*(round(30 * 1.12**step) for step in range(79)))
"""From half an hour to five months. The bins are narrow, since ageing that they miss looks like fatigue."""
TENURES = durations(*(1440 * days for days in (1, 2, 3, 5, 7, 10, 14, 18, 23, 28, 35, 45, 60, 90, 180)))
"""Time since the user's first impression. Users who drift away over time are not tiring of any key."""


def adjustment_sizes(plan: Plan) -> dict[str, int]:
    """The factors that are only held equal, and how many levels each has on one surface.

    The last level is for missing values.
    """
    sizes = {
        "position": len(plan.positions),
        "slate size": len(plan.slate_sizes),
        "base_score": max(map(len, plan.base_scores)),
        "time since the user's first visit": len(TENURES),
        "item age": len(ITEM_AGES),
    }
    return {name: size + 1 for name, size in sizes.items() if size > 1}


def adjustment_priors(plan: Plan) -> list[LowRank]:
    surfaces = len(plan.segments.surfaces)
    return [
        _smooth_prior(surfaces, size) if name == "item age" else _free_prior(surfaces, size)
        for name, size in adjustment_sizes(plan).items()
    ]


def fatigue_priors(plan: Plan) -> list[LowRank]:
    """The priors of a key's two factors. They are weak: each counts for a few dozen clicks at most."""
    return [state_prior(len(plan.segments.surfaces)), _segment_prior(plan.segments.shape)]


def state_levels(plan: Plan, surface: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, int]:
    """The rows' levels of a key's first factor, and how many levels it has."""
    return surface * np.int16(STATES) + states, len(plan.segments.surfaces) * STATES


def segment_levels(plan: Plan, combination: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, int]:
    """The rows' levels of a key's second factor, and how many levels it has."""
    return combination * np.int16(DOSES) + STATE_DOSES[states], math.prod(plan.segments.shape) * DOSES


def pinned_prior(levels: int) -> LowRank:
    """For a factor that has no effect, and is in a fit only so that its levels' residuals are summed."""
    return LowRank.covariance(np.full(levels, PINNED))


def fatigue_contrast(expected: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Weights on the levels of some keys' pairs of factors that give their mean log fatigue.

    `expected` holds the expected clicks at each of those levels.
    """
    contrasts = []
    for index, clicks in enumerate(expected):
        is_repeat = np.arange(DOSES) > 0 if index % 2 else IS_REPEAT
        weights = clicks.reshape(-1, len(is_repeat)) * is_repeat
        weights /= max(weights.sum(), 1e-9)
        weights[:, FIRST] = -weights.sum(1)
        contrasts.append(weights.ravel())
    return contrasts


@lru_cache(maxsize=8)
def state_prior(surfaces: int) -> LowRank:
    surface, state = (axis.ravel() for axis in np.indices((surfaces, STATES)))
    views, gap, repeat = STATE_VIEWS[state], STATE_GAPS[state], IS_REPEAT[state]

    def repeats_by(groups: np.ndarray) -> np.ndarray:
        return np.where(repeat, groups, -1)

    return LowRank.covariance(
        np.where(state == MISSING, 1.0, 0.02),
        (np.sign(views) + 1, 2.0),  # Rows without a value, first impressions, and repeats.
        (repeats_by(views), 0.5),
        (repeats_by(gap), 0.3),
        (repeats_by((state - 1) % RECENCIES), 0.2),
        (repeats_by(surface), 0.3),
        (repeats_by(surface * len(VIEWS) + views), 0.15),
        (repeats_by(surface * len(GAPS) + gap), 0.1),
    )


@lru_cache(maxsize=8)
def _segment_prior(shape: tuple[int, ...]) -> LowRank:
    *axes, dose = (axis.ravel() for axis in np.indices((*shape, DOSES)))
    shared: list[tuple[np.ndarray, np.ndarray | float]] = []
    for segment in axes:
        of_repeats = np.where(dose > 0, segment, -1)
        # A segment has its own click rate, its own fatigue, and its own slope of fatigue over the dose.
        shared += [(segment, 0.5), (of_repeats, 0.15), (of_repeats, 0.1 * dose)]
    return LowRank.covariance(np.full(len(dose), 0.002), *shared)


@lru_cache(maxsize=32)
def _free_prior(surfaces: int, size: int) -> LowRank:
    surface, level = (axis.ravel() for axis in np.indices((surfaces, size)))
    return LowRank.covariance(np.full(len(level), 1.0), (surface, 1.0))


@lru_cache(maxsize=8)
def _smooth_prior(surfaces: int, size: int) -> LowRank:
    """For a smooth curve that is much the same on every surface. Neighbouring levels share terms."""
    surface, level = (axis.ravel() for axis in np.indices((surfaces, size)))
    shared = [(level // width, 0.1 * width**0.75) for width in (1, 2, 4, 8, 16)]
    return LowRank.covariance(np.full(len(level), 0.001), *shared, (surface * size + level // 8, 0.1))
