"""Plain frequency caps on the item, for all surfaces: what each would block, and what it would gain."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from wearout.data.log import MINUTE
from wearout.diagnosis.click_model.model_rows import ModelRows
from wearout.diagnosis.exposure import ITEM
from wearout.diagnosis.plan import Plan
from wearout.diagnosis.policy_search.planner import PolicySearch, is_worthwhile, users_per_arm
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
    # On a coarse clock, the last tick of a window lies outside it: a week holds seven dates.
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
    items = rows.histories[ITEM]
    kept = np.zeros((len(caps), np.diff(items.offsets).max(initial=0) + 1), np.int64)
    entries = items.offsets, rows.timeline.time[items.rows], rows.clicked[items.rows]
    _count_blocked(*entries, np.array(limits, np.int64).reshape(-1, 3), kept, sums)
    return sums


@kernel(reads(np.int32), reads(np.int64), reads(np.bool_), reads(np.int64, 2), *[writes(np.int64, 2)] * 2)
def _count_blocked(
    offsets: np.ndarray,
    time: np.ndarray,
    clicked: np.ndarray,
    limits: np.ndarray,
    kept: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`offsets` delimit each user's impressions of one item. A blocked one does not count against later ones.

    `kept` is scratch space: for each cap, the number of a history's impressions that it has let through, and
    then their times.
    """
    for history in range(len(offsets) - 1):
        first, stop = offsets[history], offsets[history + 1]
        if stop - first == 1:
            continue
        for cap in range(len(limits)):
            kept[cap, 0], kept[cap, 1] = 1, time[first]
        for entry in range(first + 1, stop):
            now = time[entry]
            for cap in range(len(limits)):
                showings, window, cooldown, count = (
                    limits[cap, 0],
                    limits[cap, 1],
                    limits[cap, 2],
                    kept[cap, 0],
                )
                # `&` and `|` make no branches, which would be hard to predict here.
                is_full = (
                    (showings > 0)
                    & (count >= showings)
                    & (now - kept[cap, max(count + 1 - showings, 1)] <= window)
                )
                blocked = is_full | (now - kept[cap, count] < cooldown)
                kept[cap, 0], kept[cap, count + 1] = count + 1 - blocked, now
                sums[cap, 0] += blocked
                sums[cap, 1] += blocked & clicked[entry]
