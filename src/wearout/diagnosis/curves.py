"""Adjusted curves, read from the fitted click model.

A point is the clicks that some rows got, over the clicks that the model expects of the same rows as first
views.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from wearout.diagnosis.bins import GAPS, VIEWS, WIDER_VIEWS, Bins
from wearout.diagnosis.click_model.model import ITEM_GAPS, VIEW_LEVELS, WIDER_GAPS
from wearout.diagnosis.click_model.poisson import Fit
from wearout.diagnosis.estimates import product, quotient, relative_rate
from wearout.metrics.groups import GROUP_NAMES
from wearout.metrics.intervals import COUNT, TOTAL, USERS, Estimate, t_quantile

_EVERYONE = slice(None)


@dataclass(frozen=True)
class Curve:
    """Click rates relative to a first view, in parallel fields. Bins that allow no estimate are left out."""

    views: tuple[int, ...] = ()
    """The fewest earlier views in each bin."""
    labels: tuple[str, ...] = ()
    raw: tuple[float, ...] = ()
    adjusted: tuple[float, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    rows: tuple[int, ...] = ()
    clicks: tuple[int, ...] = ()
    users: tuple[int, ...] = ()

    def at(self, place: int) -> Estimate:
        return Estimate(self.adjusted[place], self.low[place], self.high[place])

    def columns(self) -> dict[str, tuple[Any, ...]]:
        """The points, as `pandas.DataFrame` and `polars.DataFrame` take them."""
        return {column.name: getattr(self, column.name) for column in fields(Curve)}


@dataclass(frozen=True)
class Rest:
    """The click rate of repeats after one length of rest, relative to a first view."""

    label: str
    minutes: float
    """The shortest rest in the bin."""
    rate: Estimate
    rows: int
    users: int


@dataclass(frozen=True)
class Recovery:
    """Every point is for the same mix of users and earlier views, so that only the rest differs."""

    points: tuple[Rest, ...] = ()
    deepest: Rest | None = None
    """The rest after which the rate is most surely low; None if it is never clearly under 1."""
    half_recovered: Rest | None = None
    """The first longer rest that is clearly better, and wins back at least half of that loss."""


@dataclass(frozen=True)
class PositionCurve:
    """The click model's position effects, in parallel fields. They are empty without positions."""

    starts: tuple[float, ...] = ()
    """Each bin's first position."""
    labels: tuple[str, ...] = ()
    multipliers: tuple[float, ...] = ()
    """Relative to the first bin."""
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, fit: Fit, levels: slice, bins: Bins) -> "PositionCurve":
        relative = fit.relative(levels)[:-1]
        errors = np.sqrt(np.mean((relative[:, 1:] / relative[:, :1]) ** 2, axis=1))
        spread = np.exp(t_quantile(relative.shape[1] - 1) * errors)
        columns = (relative[:, 0], relative[:, 0] / spread, relative[:, 0] * spread)
        return cls(bins.starts, bins.labels, *(tuple(column.tolist()) for column in columns))


@dataclass(frozen=True, eq=False)
class FatigueFactor:
    """One fatigue factor of a fit. The arrays hold replicated numbers, as [user group, views, gap, lanes]."""

    bins: Bins
    observed: np.ndarray
    rested: np.ndarray
    """The clicks expected without this fatigue."""
    other_clicks: float
    """The clicks on all the rows that are not repeats."""
    raw: np.ndarray
    """Moments, as `ClickModel.exposures` gives them."""

    @classmethod
    def of(cls, fit: Fit, levels: slice, raw: np.ndarray) -> "FatigueFactor":
        """The factor whose effects have the numbers `levels`. The item's come first."""
        bins, gaps = (WIDER_VIEWS, WIDER_GAPS) if levels.start else (VIEWS, ITEM_GAPS)
        observed = fit.observed[levels]
        repeats, rested = (
            np.add.reduceat(
                table[1:-1].reshape(len(GROUP_NAMES), VIEW_LEVELS, len(gaps), -1),
                np.searchsorted(gaps, ITEM_GAPS),
                2,
            )
            for table in (observed, fit.expected_at_first_level(levels))
        )
        return cls(bins, repeats, rested, observed[0, 0] + observed[-1, 0], raw)

    @property
    def repeats(self) -> np.ndarray:
        """The moments of all repeats."""
        return self.raw[:, -1].sum(0)

    def pooled(self) -> Estimate | None:
        """The rate of all repeats together."""
        if not self.raw[:, 0, TOTAL].any():
            return None
        return relative_rate(_sum(self.observed), _sum(self.rested), self.repeats)

    def entangled(self) -> bool:
        """Whether other effects mimic this one, so that its rate is far less sure than its clicks allow."""
        observed, rested = _sum(self.observed), _sum(self.rested)
        if not (observed[0] and self.other_clicks and rested[0]):
            return False
        variance = np.mean(quotient(observed, rested)[1:] ** 2) * (rested[0] / observed[0]) ** 2
        return bool(variance > max(16 / observed[0] + 16 / self.other_clicks, 0.05**2))

    def clicks_lost(self) -> Estimate | None:
        """The share of clicks lost, had every repeat done as well as a first view."""
        pooled = self.pooled()
        if pooled is None or pooled.low is None or pooled.high is None:
            return None
        clicks, rested = _sum(self.observed)[0], _sum(self.rested)[0]
        rates = (pooled.value, pooled.high, pooled.low)
        lost = [clicks / rate - clicks if clicks else rested * max(1 - rate, 0) for rate in rates]
        return Estimate(*(float(each / (each + clicks + self.other_clicks)) for each in lost))

    def curve(self, groups: slice = _EVERYONE) -> Curve:
        raw = self.raw[groups].sum(0)
        if not raw[0, TOTAL]:
            return Curve()
        points = []
        for place, (views, label) in enumerate(zip(self.bins.starts, self.bins.labels, strict=True)):
            rate: Estimate | None = Estimate(1.0, 1.0, 1.0)
            if place:
                sums = (_sum(table[groups, place - 1]) for table in (self.observed, self.rested))
                rate = relative_rate(next(sums), next(sums), raw[place])
            if rate and rate.below(20):
                relative = raw[place, TOTAL] / raw[place, COUNT] * raw[0, COUNT] / raw[0, TOTAL]
                sizes = (int(raw[place, column]) for column in (COUNT, TOTAL, USERS))
                points.append((views, label, float(relative), rate.value, rate.low, rate.high, *sizes))
        return Curve(*zip(*points, strict=True))

    def curves_by_user_group(self) -> dict[str, Curve]:
        return {name: self.curve(slice(place, place + 1)) for place, name in enumerate(GROUP_NAMES)}

    def recovery(self) -> Recovery:
        # Indirect standardisation: a gap's clicks are set against those of its rows after an average gap.
        usual = quotient(self.observed.sum(2), self.rested.sum(2))
        overall = quotient(_sum(self.observed), _sum(self.rested))
        points = []
        for gap, (minutes, label) in enumerate(zip(GAPS.starts, GAPS.labels, strict=True)):
            raw, rested = self.raw[:, len(VIEWS) + gap].sum(0), self.rested[:, :, gap]
            if _sum(rested)[0] < 10 or not self.raw[:, 0, TOTAL].any():
                continue
            expected = quotient(_sum(product(rested, usual)), overall) if overall[0] else _sum(rested)
            rate = relative_rate(_sum(self.observed[:, :, gap]), expected, raw)
            if rate and rate.low is not None:
                points.append(Rest(label, minutes, rate, int(raw[COUNT]), int(raw[USERS])))
        deepest = min((p for p in points if p.rate.below(1)), key=lambda p: p.rate.high or 0, default=None)
        if deepest is None:
            return Recovery(tuple(points))
        halfway = (1 + deepest.rate.value) / 2
        later = (p for p in points if p.minutes > deepest.minutes and p.rate.above(deepest.rate.value))
        return Recovery(tuple(points), deepest, next((p for p in later if p.rate.value >= halfway), None))

    def by_views_and_gap(self, multipliers: np.ndarray) -> np.ndarray:
        """The item factor's fitted multipliers as [views, gap], for all users together."""
        weights = self.rested[..., 0] + 1e-9
        return (weights * multipliers[1:-1, 0].reshape(weights.shape)).sum(0) / weights.sum(0)


def _sum(table: np.ndarray) -> np.ndarray:
    return table.reshape(-1, table.shape[-1]).sum(0)
