"""Adjusted curves: the click rate by earlier impressions, by the rest since the last, and by position."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from wearout.data.log import MINUTE
from wearout.diagnosis.bins import GAPS, VIEWS, Bins
from wearout.diagnosis.click_model.effects import RepeatTable, variance
from wearout.diagnosis.click_model.selection_bias import KeyEstimate
from wearout.diagnosis.exposure import IS_REPEAT
from wearout.diagnosis.fatigue.rates import GroupRates, rate_with_interval
from wearout.diagnosis.fatigue.tallies import SplitTallies
from wearout.metrics.intervals import COUNT, TOTAL, USERS, Estimate, t_quantile


@dataclass(frozen=True)
class Curve:
    """Click rates relative to a first impression, in parallel fields. Bins with no estimate are left out."""

    views: tuple[int, ...] = ()
    """The fewest earlier impressions in each bin."""
    labels: tuple[str, ...] = ()
    raw: tuple[float, ...] = ()
    adjusted: tuple[float, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    rows: tuple[int, ...] = ()
    clicks: tuple[int, ...] = ()
    users: tuple[int, ...] = ()

    def at(self, place: int) -> Estimate:
        """The adjusted rate at an index of the fields."""
        return Estimate(self.adjusted[place], self.low[place], self.high[place])

    def columns(self) -> dict[str, tuple[Any, ...]]:
        """The points, as `pandas.DataFrame` and `polars.DataFrame` take them."""
        return {column.name: getattr(self, column.name) for column in fields(Curve)}


@dataclass(frozen=True)
class Rest:
    """The click rate of repeats after one length of rest, relative to a first impression."""

    label: str
    minutes: float
    """The shortest rest in the bin."""
    rate: Estimate
    rows: int
    users: int


@dataclass(frozen=True)
class Recovery:
    """How interest returns. Every point is for the same mix of earlier impressions."""

    points: tuple[Rest, ...] = ()
    deepest: Rest | None = None
    """The rest after which the rate is most surely low; None if it is never clearly under 1."""
    half_recovered: Rest | None = None
    """The first longer rest that is clearly better, and from which at least half of that loss is won back."""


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
    def of(cls, log_effects: np.ndarray, bins: Bins, shown: np.ndarray) -> "PositionCurve":
        """From replicated effects by bin. `shown` masks the bins that have impressions."""
        places = np.flatnonzero(shown)
        logs = log_effects[places] - log_effects[places[:1]]
        margin = t_quantile(logs.shape[1] - 1) * np.sqrt(variance(logs))
        columns = (tuple(np.exp(logs[:, 0] + side * margin).tolist()) for side in (0, -1, 1))
        return cls(tuple(bins.starts[i] for i in places), tuple(bins.labels[i] for i in places), *columns)


def curves(estimate: KeyEstimate, bins: Bins, segment: np.ndarray, tallies: SplitTallies) -> list[Curve]:
    """The curve of each segment. `segment` gives that of each row of the estimate's table."""
    rates = GroupRates.of(
        estimate, segment * len(bins) + estimate.table.views, len(tallies.by_views) * len(bins)
    )
    found = []
    for index, moments in enumerate(tallies.by_views):
        points = []
        for place in range(len(bins) if moments[0, TOTAL] else 0):
            rate = rates.rate(index * len(bins) + place, moments[place]) if place else Estimate(1.0, 1.0, 1.0)
            if rate and rate.below(20):
                raw = moments[place, TOTAL] / moments[place, COUNT] * moments[0, COUNT] / moments[0, TOTAL]
                sizes = (int(moments[place, column]) for column in (COUNT, TOTAL, USERS))
                point = bins.starts[place], bins.labels[place], float(raw), rate.value, rate.low, rate.high
                points.append((*point, *sizes))
        found.append(Curve(*zip(*points, strict=True)))
    return found


def recovery(estimate: KeyEstimate, by_gap: np.ndarray, clock_tick: int) -> Recovery:
    """`by_gap` holds the moments of clicks by bin of `GAPS`. Rests that the clock cannot see are left out."""
    table = estimate.table
    by_views = table.log_rates(estimate.effect, table.views, len(VIEWS))
    by_rest = table.log_rates(estimate.effect, table.gap, len(GAPS))
    rested = np.zeros((len(GAPS), len(VIEWS)))
    np.add.at(rested, (table.gap, table.views), table.clicks / table.multipliers(estimate.effect))
    overall, points = table.log_rate(estimate.effect), []
    for gap, (minutes, label) in enumerate(zip(GAPS.starts, GAPS.labels, strict=True)):
        if rested[gap].sum() < 10 or minutes * MINUTE < clock_tick:
            continue
        # Indirect standardisation: a rest's rate is set against that of its rows after an average rest.
        clicks = rested[gap] * np.exp(by_views[:, 0])
        usual = np.append(np.log(clicks.sum() / rested[gap].sum()), clicks @ by_views[:, 1:] / clicks.sum())
        rate = rate_with_interval(by_rest[gap] - usual + overall, by_gap[gap])
        if rate.low is not None:
            points.append(Rest(label, minutes, rate, int(by_gap[gap, COUNT]), int(by_gap[gap, USERS])))
    deepest = min((p for p in points if p.rate.below(1)), key=lambda p: p.rate.high or 0, default=None)
    if deepest is None:
        return Recovery(tuple(points))
    halfway = (1 + deepest.rate.value) / 2
    later = (p for p in points if p.minutes > deepest.minutes and p.rate.above(deepest.rate.value))

    def has_recovered(rest: Rest) -> bool:
        """One lucky point is not enough: the longer rests must reach halfway too, on average."""
        onward = [p for p in points if p.minutes >= rest.minutes]
        mean = np.average([p.rate.value for p in onward], weights=[p.rows for p in onward])
        return rest.rate.value >= halfway and bool(mean >= halfway)

    return Recovery(tuple(points), deepest, next(filter(has_recovered, later), None))


def log_rates_by_views_and_gap(estimate: KeyEstimate) -> np.ndarray:
    """Replicated [bin of earlier impressions from one, bin of `GAPS`, lanes], for all segments together."""
    table, states = estimate.table, np.flatnonzero(IS_REPEAT)
    # A trace of every state, in the commonest segment, lets the prior fill the cells that have no rows.
    common = np.full(len(states), table.clicks.argmax())
    trace = replace(table.take(common), state=states, clicks=np.full(len(states), 1e-6))
    names = ("surface", "combination", "state", "clicks")
    columns = {name: np.append(getattr(table, name), getattr(trace, name)) for name in names}
    filled, shape = RepeatTable(**columns, outcomes={}), (len(VIEWS) - 1, len(GAPS))
    cell = np.ravel_multi_index((filled.views - 1, filled.gap), shape)
    return filled.log_rates(estimate.effect, cell, shape[0] * shape[1]).reshape(*shape, -1)
