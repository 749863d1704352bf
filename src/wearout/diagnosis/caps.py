"""Plain frequency caps on the item, for all surfaces: what each would block, and what it would gain."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from wearout.data.log import MINUTE
from wearout.diagnosis.click_model.model_rows import ModelRows
from wearout.diagnosis.plan import Plan
from wearout.diagnosis.policy_search.planner import PolicySearch, is_worthwhile, users_per_arm
from wearout.metrics.fatigue import previous_rows
from wearout.metrics.intervals import Estimate
from wearout.policies.rule import Rule
from wearout.runtime.compiled import kernel, reads, writes
from wearout.runtime.partitions import Partitions
from wearout.runtime.threads import in_threads

_DAY, _WEEK = 1440, 10_080


@dataclass(frozen=True)
class FrequencyCap:
    """At most `showings` of an item to a user within `window_minutes`, at least `cooldown_minutes` apart."""

    showings: int | None = None
    """None for a cooldown alone."""
    window_minutes: int | None = None
    cooldown_minutes: int = 0

    def rules(self) -> list[Rule]:
        sizes = (self.showings, self.window_minutes), (1, self.cooldown_minutes)
        return [Rule(max=most, per=timedelta(minutes=minutes)) for most, minutes in sizes if most and minutes]


def possible_caps(retention: int, clock_tick: int = 0) -> list[FrequencyCap]:
    """The caps worth weighing: those whose windows lie between the clock's resolution and the retention."""
    longest = retention // MINUTE
    caps = [
        *(
            FrequencyCap(showings, window)
            for window in (_DAY, _WEEK, longest)
            for showings in (1, 2, 3, 5, 8)
        ),
        *(FrequencyCap(showings, 120) for showings in (2, 3)),
        *(FrequencyCap(cooldown_minutes=minutes) for minutes in (10, 30, 120, 360)),
        *(FrequencyCap(showings, _WEEK, minutes) for showings in (2, 3, 5) for minutes in (30, 360)),
    ]
    fitting = (cap for cap in caps if 0 < max(cap.window_minutes or 0, cap.cooldown_minutes) <= longest)
    tick = clock_tick / MINUTE
    visible = (
        cap for cap in fitting if min(cap.window_minutes or longest, cap.cooldown_minutes or longest) >= tick
    )
    return list(dict.fromkeys(visible))


@dataclass(frozen=True)
class CapOutcome:
    """The forecast for one cap."""

    cap: FrequencyCap
    impressions_freed: float
    """The share of the log's impressions that it blocks."""
    clicks_at_risk: float
    """The share of clicks that those impressions got."""
    replacement_quality: float
    """The assumed click rate of the items shown instead, over that of those replaced, both being fresh."""
    gain: Estimate
    """The expected relative change in clicks in the week after the log, as for the rules of a policy."""
    users_per_arm: int | None
    """For an A/B test as long as the log to detect `gain`, with 80% power at the 5% level."""


@dataclass(frozen=True)
class CapAdvice:
    """The forecast for each cap, and the one to use, if any."""

    options: tuple[CapOutcome, ...] = ()
    """The best first."""
    suggested: CapOutcome | None = None
    replacements_measured: bool = False
    """Whether the quality of the items shown instead comes from the slates' own lower slots."""


def advise(
    rows: Partitions[ModelRows], plan: Plan, search: PolicySearch, user_spread: float, *, tiring: bool
) -> CapAdvice:
    """Weigh the `possible_caps`.

    Args:
        rows: The log's impressions.
        plan: The diagnosis's plan.
        search: The replays that forecast each cap's gain.
        user_spread: The squared coefficient of variation of the users' clicks, which sizes an A/B test.
        tiring: Whether users seem to tire of items. If not, no cap is suggested.
    """
    caps, forecaster = possible_caps(plan.retention, plan.clock_tick), search.choosing
    *blocked, totals = rows.reduce(lambda part: _blocked(part, plan, caps))
    # Of caps that do the same, such as two windows that both outlast the log, the first stands for all.
    distinct: dict[tuple[float, ...], FrequencyCap] = {}
    for cap, sums in zip(caps, blocked, strict=True):
        if sums[0]:
            distinct.setdefault(tuple((sums / np.maximum(totals, 1)).tolist()), cap)

    def weighed(shares: tuple[float, ...]) -> CapOutcome:
        replayed = forecaster.replayer.replay(distinct[shares].rules())
        gain = forecaster.forecast(replayed, outcomes=False).clicks
        quality = forecaster.valuation.replacement_quality(replayed)
        return CapOutcome(
            distinct[shares], shares[0], shares[1], quality, gain, users_per_arm(gain.value, user_spread)
        )

    options = sorted(in_threads(weighed, distinct), key=lambda outcome: -outcome.gain.value)
    suggested = next((each for each in options if tiring and is_worthwhile(each.gain)), None)
    return CapAdvice(tuple(options), suggested, forecaster.valuation.measured)


def _blocked(rows: ModelRows, plan: Plan, caps: list[FrequencyCap]) -> np.ndarray:
    """The impressions and the clicks that each cap blocks in one partition; last, those of all its rows."""
    # On a coarse clock, impressions that share a time come one after another, and the last tick of a
    # window lies outside it: a week holds seven dates.
    timeline = rows.timeline
    previous = previous_rows(timeline.user_offsets, timeline.item, None if plan.clock_tick else timeline.time)
    limits = [
        (
            cap.showings or 0,
            (cap.window_minutes or 0) * MINUTE - plan.clock_tick,
            cap.cooldown_minutes * MINUTE,
        )
        for cap in caps
    ]
    sums = np.zeros((len(caps) + 1, 2), np.int64)
    sums[-1] = len(rows), rows.clicked.sum()
    _count_blocked(timeline.time, previous, rows.clicked, np.array(limits, np.int64).reshape(-1, 3), sums)
    return sums


@kernel(reads(np.int64), reads(np.int32), reads(np.bool_), reads(np.int64, 2), writes(np.int64, 2))
def _count_blocked(
    time: np.ndarray, previous: np.ndarray, clicked: np.ndarray, limits: np.ndarray, sums: np.ndarray
) -> None:
    """A blocked impression does not count against later ones. `previous` is the item's last row, or -1."""
    newest = np.empty(len(time), np.int32)  # The newest kept row among this one and the item's earlier ones.
    for cap in range(len(limits)):
        showings, window, cooldown = limits[cap, 0], limits[cap, 1], limits[cap, 2]
        for row in range(len(time)):
            newest[row] = row
            if previous[row] < 0:
                continue
            last = newest[previous[row]]
            other, recent = last, 0
            while recent < showings and time[row] - time[other] <= window:
                recent += 1
                if previous[other] < 0:
                    break
                other = newest[previous[other]]
            if time[row] - time[last] < cooldown or 0 < showings <= recent:
                newest[row] = last
                sums[cap, 0] += 1
                sums[cap, 1] += clicked[row]
