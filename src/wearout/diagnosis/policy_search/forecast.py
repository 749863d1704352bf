"""Forecasts what rules would do to clicks and outcomes, with intervals that include the assumptions.

Each doubt is varied alone between two plausible extremes, and the changes add in quadrature on each side.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from wearout.diagnosis.policy_search.replay import Replayed, Replayer
from wearout.diagnosis.policy_search.sessions import SessionResponse
from wearout.diagnosis.policy_search.valuation import Assumptions, Valuation
from wearout.metrics.intervals import Estimate, paired_change
from wearout.policies.rule import Rule

_TRIGGER_ELASTICITY = 0.8
"""The relative rise in a triggered surface's slates for each rise in the clicks that trigger them."""
_MOST_RETURN_ELASTICITY = 0.6
"""Users may come back more often to a fresher feed. A log cannot show it, so it only raises upper bounds."""
_CAUTIOUS_POOL = 0.8
"""Rules are chosen as if production had fewer candidates: a rule that is too gentle costs less."""
_WEEK_TO_WEEK = 0.15
"""The share by which a gain may differ in another week, with other items."""


@dataclass(frozen=True, eq=False)
class ReplayTotals:
    """A valued replay, as sums by [user, surface]."""

    clicks: np.ndarray
    log_freshness: np.ndarray
    """The mean over slates."""


@dataclass(frozen=True, eq=False)
class Forecast:
    """What one list of rules would change, relative to another. 0.1 means 10% more."""

    clicks: Estimate
    clicks_by_surface: np.ndarray
    """The central forecast, for each surface."""
    impressions: float
    outcomes: dict[str, Estimate]
    held: np.ndarray
    """For each slot, whether the first rules hold its logged item and the others do not."""


class Forecaster:
    """Forecasts on the users of one `Replayer`.

    Args:
        replayer: The users.
        log_attention: As for `Valuation`.
        fatigue_range: The lowest and highest plausible `Assumptions.fatigue`.
        knows_taste: Whether the click model has production's own score.
        observed: As for `Valuation`.

    Attributes:
        sessions: How sessions respond to fatigue. It is none at all until it is set.
    """

    def __init__(
        self,
        replayer: Replayer,
        log_attention: np.ndarray | None,
        fatigue_range: tuple[float, float],
        *,
        knows_taste: bool,
        observed: bool,
    ):
        self.replayer, self._log_attention, self._observed = replayer, log_attention, observed
        self._fatigue_range = fatigue_range
        self._central = Assumptions(taste_in_position=0 if knows_taste else 0.25)
        self.logged, self.sessions = replayer.replay(()), SessionResponse()
        self._valuations: dict[Assumptions, tuple[Valuation, ReplayTotals]] = {}
        sample, sizes = replayer.sample, replayer.sample.slate_sizes[replayer.slates]
        self._slate_starts = np.cumsum(sizes) - sizes
        self._shape = len(replayer.users), len(sample.slate_lengths)
        user = sample.slate_user[replayer.slates] - replayer.users.start
        self._cell = user * self._shape[1] + sample.slate_surface[replayer.slates]
        self._slates_in_cell = np.maximum(self._by_cell(np.ones(len(sizes))), 1)
        self._sizes = sizes
        self.valuation, self.before = self._valued(self._central)

    def log_freshness(self, replayed: Replayed, fatigue: float = 1) -> np.ndarray:
        """The log of each replayed slate's mean fatigue multiplier."""
        multipliers = np.exp(np.float32(fatigue) * replayed.log_fatigue)
        return np.log(np.add.reduceat(multipliers, self._slate_starts) / self._sizes)

    def weariness(self, replayed: Replayed) -> np.ndarray:
        """What outcomes such as hides are taken to depend on, for each slot.

        For a message in a replay that follows volume, it is the number of recent messages. Otherwise it is
        the share of clicks that fatigue costs.
        """
        lost = -np.expm1(replayed.log_fatigue)
        if replayed.volume is None:
            return lost
        return np.where(self.replayer.sample.slate_lengths[self.replayer.surface] == 1, replayed.volume, lost)

    def gain(self, rules: Sequence[Rule]) -> float:
        """The relative change in clicks to choose by. Of rules that gain alike, it favours the gentler."""
        cautious = replace(self._central, pool=_CAUTIOUS_POOL)
        after = self._clicks(self.replayer.replay(rules), cautious, self.sessions.elasticity)
        return float(after.sum() / max(self.before.clicks.sum(), 1e-9) - 1)

    def forecast(self, ours: Replayed, theirs: Replayed | None = None, *, outcomes: bool = True) -> Forecast:
        """The change from one replay, by default the log, to another."""
        replays, elasticity = (ours, theirs or self.logged), self.sessions.elasticity

        def change(assumptions: Assumptions, own_elasticity: float = elasticity) -> float:
            after, before = (self._clicks(each, assumptions, own_elasticity).sum() for each in replays)
            return after / max(before, 1e-9) - 1

        totals = [self._totals(each, self._central) for each in replays]
        scales = [self._scales(each, self.before, elasticity) for each in totals]
        after, before = (each.clicks * scale for each, scale in zip(totals, scales, strict=True))
        ones = np.ones(len(after))
        sampled = paired_change(np.array([after.sum(1), ones]), np.array([before.sum(1), ones]))
        clicks = sampled or Estimate(0.0)
        if clicks.low is not None and clicks.high is not None:
            value, margin = clicks.value, 2 * self.sessions.error

            def with_elasticity(own: float) -> float:
                new, old = ((t.clicks * self._scales(t, self.before, own)).sum() for t in totals)
                return new / old - 1

            extremes = [
                (clicks.low, clicks.high),
                (value * (1 - _WEEK_TO_WEEK), value * (1 + _WEEK_TO_WEEK)),
                [
                    with_elasticity(own)
                    for own in (max(elasticity / 2 - margin, 0), elasticity * 1.3 + margin)
                ],
                [with_elasticity(elasticity + _MOST_RETURN_ELASTICITY)],
                [change(replace(self._central, fatigue=each)) for each in self._fatigue_range],
                [change(each) for each in self._replacement_extremes],
            ]
            clicks = _combined(value, extremes)

        def by_surface(value_of: Callable[[Replayed], np.ndarray]) -> list[np.ndarray]:
            pairs = zip(replays, scales, strict=True)
            return [(self._slot_sums(value_of(each)) * scale).sum(0) for each, scale in pairs]

        shown, changes = by_surface(lambda each: each.rank >= 0), {}
        if outcomes and self.replayer.sample.outcomes:
            weary = by_surface(self.weariness)
            changes = {
                name: self._outcome_change(name, clicks, (after.sum(0), before.sum(0)), shown, weary)
                for name in self.replayer.sample.outcomes
            }
        return Forecast(
            clicks=clicks,
            clicks_by_surface=after.sum(0) / np.maximum(before.sum(0), 1e-9) - (before.sum(0) > 0),
            impressions=float(shown[0].sum() / shown[1].sum() - 1),
            outcomes={name: each for name, each in changes.items() if each},
            held=replays[0].held & ~replays[1].held,
        )

    @cached_property
    def _replacement_extremes(self) -> tuple[Assumptions, Assumptions]:
        """The worst and the best that the items shown instead can plausibly be."""
        taste, doubt = self._central.taste_in_position, 1.05 if self.valuation.measured else 1.2
        return (
            Assumptions(taste_in_position=2 * taste + 0.1, pool=0.6, decline=1.1, appeal=1 / doubt),
            Assumptions(taste_in_position=0, pool=10, decline=0.8, appeal=doubt),
        )

    def _valued(self, assumptions: Assumptions) -> tuple[Valuation, ReplayTotals]:
        """The valuation under some assumptions, and the log's totals by it."""
        if assumptions not in self._valuations:
            valuation = Valuation(
                self.replayer, self.logged, self._log_attention, assumptions, observed=self._observed
            )
            self._valuations[assumptions] = (
                valuation,
                self._summed(self.logged, valuation, assumptions.fatigue),
            )
        return self._valuations[assumptions]

    def _totals(self, replayed: Replayed, assumptions: Assumptions) -> ReplayTotals:
        valuation, logged = self._valued(assumptions)
        return logged if replayed is self.logged else self._summed(replayed, valuation, assumptions.fatigue)

    def _summed(self, replayed: Replayed, valuation: Valuation, fatigue: float) -> ReplayTotals:
        replayed = valuation.within_pool(replayed)
        log_freshness = self._by_cell(self.log_freshness(replayed, fatigue)) / self._slates_in_cell
        return ReplayTotals(self._slot_sums(valuation.clicks(replayed)), log_freshness)

    def _slot_sums(self, values: np.ndarray) -> np.ndarray:
        """[user, surface]: the sums of a value for each slot."""
        return self._by_cell(np.add.reduceat(values, self._slate_starts, dtype=np.float64))

    def _by_cell(self, values: np.ndarray) -> np.ndarray:
        """[user, surface]: the sums of a value for each slate."""
        return np.bincount(self._cell, values, math.prod(self._shape)).reshape(self._shape)

    def _clicks(self, replayed: Replayed, assumptions: Assumptions, elasticity: float) -> np.ndarray:
        totals = self._totals(replayed, assumptions)
        return totals.clicks * self._scales(totals, self._valued(assumptions)[1], elasticity)

    def _scales(self, after: ReplayTotals, logged: ReplayTotals, elasticity: float) -> np.ndarray:
        """What the slates that users ask for, beyond or short of the logged ones, multiply their totals by.

        Further slates tire users too, so each counts only by the freshness that the user then has.
        """
        segments = self.replayer.sample.plan.segments
        pages, worth = segments.visited & ~segments.triggered, np.exp(np.minimum(after.log_freshness, 0))
        scales = np.exp(elasticity * worth * (after.log_freshness - logged.log_freshness) * pages)
        triggers = (after.clicks * scales)[:, pages].sum() / max(logged.clicks[:, pages].sum(), 1e-9)
        return np.where(segments.triggered, (triggers or 1) ** (_TRIGGER_ELASTICITY * worth), scales)

    def _outcome_change(
        self,
        name: str,
        clicks: Estimate,
        clicks_by_surface: tuple[np.ndarray, np.ndarray],
        impressions: Sequence[np.ndarray],
        weariness: Sequence[np.ndarray],
    ) -> Estimate | None:
        """The relative change in an outcome. The pairs hold each surface's totals, after and before.

        An outcome that follows clicks, such as revenue, moves with each surface's clicks. Any other, such as
        a hide, has a rate per impression that is linear in weariness. That slope is only an association, so
        the interval reaches to what no slope would give.
        """
        sample, slots, surface = self.replayer.sample, self.replayer.slots, self.replayer.surface
        values, count = sample.outcomes[name][slots].astype(np.float64), self._shape[1]
        totals = np.bincount(surface, values, count)
        if not totals.sum() > 0:
            return None
        if np.abs(values[sample.clicked[slots]]).sum() > 0.9 * np.abs(values).sum():
            per_click = totals / np.maximum(self.before.clicks.sum(0), 1e-9)
            after, before = (per_click @ each for each in clicks_by_surface)
            if clicks.low is None or clicks.high is None:
                return Estimate(float(after / before - 1))
            shift = float(after / before - 1 - clicks.value)
            return Estimate(clicks.value + shift, clicks.low + shift, clicks.high + shift)

        rows = np.maximum(np.bincount(surface, minlength=count), 1)
        weary = self.weariness(self.logged).astype(np.float64)
        mean_weariness, rates = np.bincount(surface, weary, count) / rows, totals / rows
        centred = weary - mean_weariness[surface]
        spread = np.maximum(np.bincount(surface, centred**2, count), 1e-9)
        slopes = np.bincount(surface, centred * values, count) / spread
        errors = np.sqrt(np.bincount(surface, (centred * (values - rates[surface])) ** 2, count)) / spread

        def change(own_slopes: np.ndarray) -> float:
            after, before = (
                np.maximum(rates * shown + own_slopes * (summed - mean_weariness * shown), 0).sum()
                for shown, summed in zip(impressions, weariness, strict=True)
            )
            return float(after / max(before, 1e-9) - 1)

        extremes = [change(slopes - 2 * errors), change(slopes + 2 * errors)], [change(0 * slopes)]
        value = change(slopes)
        return _combined(value, [*extremes, (value * (1 - _WEEK_TO_WEEK), value * (1 + _WEEK_TO_WEEK))])


def _combined(value: float, extremes: Iterable[Sequence[float]]) -> Estimate:
    """A value with an interval from independent doubts, each given as the values at its extremes."""
    sides = np.array([(min(value, *each), max(value, *each)) for each in extremes])
    below, above = np.sqrt(((sides - value) ** 2).sum(axis=0))
    return Estimate(float(value), float(max(value - below, -1)), float(value + above))
