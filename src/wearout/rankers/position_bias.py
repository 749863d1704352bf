"""Estimating how much of a click is owed to an item's position, separately on each surface.

Production puts its best items first, so raw click rates by position overstate the bias. The estimate comes
from a Poisson model of the training rows, with a factor for the position, the user, the item, the item's day,
`base_score`, and the user's earlier impressions of the item.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import DAY, Log
from wearout.features import sweep
from wearout.rankers.base import Training
from wearout.runtime.draws import sampled
from wearout.runtime.progress import task

_MOST_ROWS = 500_000
"""A larger log is sampled by user."""
_LOWEST_BIAS = 0.05
"""A floor, relative to the best position, so that a rarely seen position's clicks get no huge weight."""
_FIRST_RANKS = np.unique(np.round(1.1 ** np.arange(200)))
"""Each bin of positions starts at one of these ranks: 1, 2, 3, ..., in wider steps from about 12."""
_SCORE_BINS = 50
_BIN_PRIOR, _SLOPE_PRECISION = 100.0, 4.0
"""The priors that pull a bin towards its surface's power law, in clicks, and that law towards a flat line."""
_MOST_SWEEPS, _TOLERANCE = 50, 3e-4


@dataclass(frozen=True)
class SurfaceAttention:
    """The click rate at each position of one surface, other things being equal. Its mean over rows is 1."""

    starts: np.ndarray
    """The first position of each bin."""
    multipliers: np.ndarray
    slope: float
    """The exponent of the power law in the rank that fits the multipliers best. It is usually negative."""
    slope_error: float
    """The standard error of `slope`."""

    def __call__(self, position: np.ndarray, tilt: float = 0.0) -> np.ndarray:
        """The multiplier at each position, with `tilt` added to the slope; 1 for a missing position."""
        bins = np.maximum(np.searchsorted(self.starts, position, "right") - 1, 0)
        tilted = self.multipliers * _FIRST_RANKS[: len(self.starts)] ** tilt
        return np.where(np.isnan(position), 1.0, tilted[bins])


@dataclass(frozen=True)
class PositionBias:
    """The position curve of each surface that has several positions."""

    curves: Mapping[int, SurfaceAttention] = field(default_factory=dict)
    """By the surface's key. A log without surfaces has one, under `NO_KEY`."""

    @classmethod
    def fit(cls, training: Training) -> Self:
        """The bias in the training rows. It is estimated once, and shared by all rankers."""
        if cls not in training.memo:
            with task("Estimating position bias"):
                training.memo[cls] = cls(_fit_curves(training))
        return training.memo[cls]

    def at(self, log: Log, rows: np.ndarray, tilts: Mapping[int, float] | None = None) -> np.ndarray:
        """The multiplier of each of the log's `rows` (indices). `tilts` are added to the surfaces' slopes."""
        multipliers = np.ones(len(rows))
        if log.position is not None:
            surface = surface_keys(log, rows)
            for key, curve in self.curves.items():
                own = surface == key
                multipliers[own] = curve(log.position[rows[own]], tilts[key] if tilts else 0.0)
        return multipliers


def surface_keys(log: Log, rows: np.ndarray) -> np.ndarray:
    """The key of the surface of each of the log's `rows` (indices); `NO_KEY` if it has none."""
    surface = log.segments.get("surface")
    return np.full(len(rows), NO_KEY) if surface is None else surface[rows].keys()


def _fit_curves(training: Training) -> dict[int, SurfaceAttention]:
    log = training.log
    if log.position is None:
        return {}
    usable = training.train & ~np.isnan(log.position)
    users = sampled(log.user.vocabulary.keys, _MOST_ROWS / max(int(usable.sum()), 1))
    in_sample = usable & users[log.user.codes]
    rows = np.flatnonzero(in_sample if in_sample.any() else usable)
    clicked = log.clicked[rows].astype(np.float64)
    if not clicked.any():
        return {}

    keys, surface = np.unique(surface_keys(log, rows), return_inverse=True)
    starts, bins = _position_bins(log.position[rows], surface)
    if bins.max() == 0:
        return {}
    width = bins.max() + 1
    slopes, errors, departures = _fit_poisson(
        clicked,
        surface,
        np.log(_FIRST_RANKS[bins]),
        surface * width + bins,
        _controls(training, rows, surface),
    )

    curves = {}
    for index, key in enumerate(keys.tolist()):
        if (count := len(starts[index])) > 1:
            multipliers = _FIRST_RANKS[:count] ** slopes[index] * departures[index * width :][:count]
            multipliers = np.maximum(multipliers, _LOWEST_BIAS * multipliers.max())
            multipliers /= multipliers[bins[surface == index]].mean()
            # Rounded, so that the last bits, which differ between machines, stay out of a model.
            curves[key] = SurfaceAttention(starts[index], multipliers.round(6), slopes[index], errors[index])
    return curves


def _position_bins(position: np.ndarray, surface: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """For each surface, the first position of each bin; and each row's bin."""
    starts, bins = [], np.empty(len(position), np.int64)
    for index in range(surface.max() + 1):
        own = surface == index
        distinct = np.unique(position[own])
        starts.append(distinct[_FIRST_RANKS[len(distinct) >= _FIRST_RANKS].astype(np.int64) - 1])
        bins[own] = np.searchsorted(starts[-1], position[own], "right") - 1
    return starts, bins


def _controls(training: Training, rows: np.ndarray, surface: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """The model's other factors: each row's level, and the prior, in clicks, that pulls a level towards 1."""
    log, batch = training.log, training.history.own(rows)
    exposure = sweep.exposure(batch, batch.past.item, batch.candidates.item, fading=True)
    counts = dict(zip(sweep.columns(fading=True), exposure.T, strict=True))
    repeats = [np.log1p(counts[name]) // 0.4 for name in ("views_decayed_7680", "views_decayed_960")]

    score_bins = np.zeros(len(rows), np.int64)
    if log.base_score is not None:
        scores = np.nan_to_num(log.base_score[rows], nan=-3e38)
        for index in range(surface.max() + 1):
            own = surface == index
            edges = np.quantile(scores[own], np.arange(1, _SCORE_BINS) / _SCORE_BINS, method="lower")
            score_bins[own] = edges.searchsorted(scores[own])

    item = log.item.codes[rows]
    return [
        (surface, 0.1),
        (_levels(surface, score_bins), 3.0),
        (_levels(*repeats, counts["clicks_before"] > 0), 3.0),
        (_levels(log.user.codes[rows]), 3.0),
        (_levels(item), 3.0),
        (_levels(item, log.time[rows] // DAY), 10.0),
    ]


def _levels(*columns: np.ndarray) -> np.ndarray:
    """A number from 0 for each distinct combination of some columns of whole numbers."""
    combined = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values = column.astype(np.int64)
        combined = combined * (np.ptp(values) + 1) + values - values.min()
    return np.unique(combined, return_inverse=True)[1]


def _fit_poisson(
    clicked: np.ndarray,
    surface: np.ndarray,
    log_rank: np.ndarray,
    position: np.ndarray,
    controls: list[tuple[np.ndarray, float]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit the factors one at a time until the slopes settle.

    Returns:
        Each surface's slope, its standard error, and each position's departure from the power law.
    """
    factors = [*controls, (position, _BIN_PRIOR)]
    clicks = [np.bincount(levels, clicked) for levels, _ in factors]
    values = [np.ones(len(own)) for own in clicks]
    # Centred, so that a change of slope hardly moves the surface's level.
    log_rank = log_rank - (np.bincount(surface, log_rank) / np.bincount(surface))[surface]
    expected, slopes = np.full(len(clicked), clicked.mean()), np.zeros(surface.max() + 1)
    for _ in range(_MOST_SWEEPS):
        for (levels, prior), own_clicks, value in zip(factors, clicks, values, strict=True):
            if levels is position:  # The slope goes first, and leaves only the departures to the bins.
                gradient = np.bincount(surface, (clicked - expected) * log_rank) - _SLOPE_PRECISION * slopes
                curvature = np.bincount(surface, expected * log_rank**2) + _SLOPE_PRECISION
                step = np.clip(gradient / curvature, -0.5, 0.5)
                slopes += step
                expected *= np.exp(step[surface] * log_rank)
            change = (own_clicks + prior) / (np.bincount(levels, expected) + prior * value)
            value *= change
            expected *= change[levels]
        if np.abs(step).max() < _TOLERANCE:
            break
    return slopes, _slope_errors(expected, surface, log_rank, controls), values[-1]


def _slope_errors(
    expected: np.ndarray, surface: np.ndarray, log_rank: np.ndarray, controls: list[tuple[np.ndarray, float]]
) -> np.ndarray:
    """The slopes' standard errors. They rest on the variation in rank that the controls do not explain."""
    residual = log_rank.copy()
    weights = [np.bincount(levels, expected) + prior for levels, prior in controls]
    for _ in range(4):
        for (levels, _), weight in zip(controls, weights, strict=True):
            residual -= (np.bincount(levels, expected * residual) / weight)[levels]
    return (np.bincount(surface, expected * residual**2) + _SLOPE_PRECISION) ** -0.5
