"""What frequency caps would do: the log replayed under each, with the click model's rates.

A showing that a cap blocks is not a view, so later showings of the item meet a fresher user. Its slot goes to
an item from below the end of the list, which is weaker the more the cap blocks, and tires users like those
that stay.
"""

import math
from dataclasses import dataclass

import numpy as np
from numba import int64

from wearout.data.log import MINUTE
from wearout.diagnosis.bins import GAPS, VIEWS
from wearout.diagnosis.click_model.model import VIEW_LEVELS, ClickModel, Exposures
from wearout.diagnosis.click_model.poisson import Fit
from wearout.diagnosis.estimates import quotient
from wearout.metrics.intervals import Estimate, t_quantile
from wearout.runtime.compiled import kernel, reads, writes
from wearout.runtime.partitions import Partitions

_DAY, _WEEK = 1440, 10_080
_SMALLEST_GAIN = 0.005
"""A cap that earns less is not worth a rule."""
_ASSUMED_QUALITY, _ASSUMED_DECLINE = 0.8, 0.4
"""Of the items that a cap brings in, where the log has no positions to show it."""


@dataclass(frozen=True)
class FrequencyCap:
    """At most `showings` of an item to a user within `window_minutes`, at least `cooldown_minutes` apart."""

    showings: int | None = None
    """None for a cooldown alone."""
    window_minutes: int | None = None
    cooldown_minutes: int = 0


def possible_caps(retention: int) -> list[FrequencyCap]:
    """Those worth weighing. None looks further back than the retention."""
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
    return list(dict.fromkeys(fitting))


@dataclass(frozen=True)
class CapOutcome:
    cap: FrequencyCap
    impressions_freed: float
    """The share of impressions that it blocks."""
    clicks_at_risk: float
    """The share of clicks that those impressions got."""
    replacement_quality: float
    """The assumed click rate of the items shown instead, over that of those replaced, both being fresh."""
    gain: Estimate
    """The expected relative change in clicks. Its interval covers the fatigue curve, not that assumption."""
    users_per_arm: int | None
    """For an A/B test as long as the log to detect `gain`, with 80% power at the 5% level."""


@dataclass(frozen=True)
class CapAdvice:
    options: tuple[CapOutcome, ...] = ()
    """The best first."""
    suggested: CapOutcome | None = None
    replacements_measured: bool = False
    """Whether the quality of the items shown instead comes from the lists' own lower slots."""


def advise(
    exposures: Partitions[Exposures], model: ClickModel, fit: Fit, user_spread: float, *, tiring: bool
) -> CapAdvice:
    """Weigh the `possible_caps`. `user_spread` is the squared coefficient of variation of users' clicks."""
    kept, blocked, slots = exposures.reduce(lambda bucket: _replay_all(bucket, model, fit.multipliers))
    multipliers = fit.relative(model.levels(0))
    before, rows = kept[0] @ multipliers, slots[0].sum()
    if not before[0] > 0:
        return CapAdvice()
    quality, decline, measured = _end_of_list(*slots[:3])
    quality *= slots[2].sum() / slots[1].sum()
    options = []
    for cap, rested, (freed, at_risk, weight, displaced) in zip(
        possible_caps(model.plan.retention), kept[1:], blocked[1:], strict=True
    ):
        if not freed or not weight:
            continue
        # With a share b blocked, lists reach 1 / (1 - b) times as deep. Replacements come from halfway there.
        depth = (1 + rows / (rows - freed)) / 2
        brought_in = weight * quality * depth**-decline
        after = rested @ multipliers * (1 + brought_in / max(rested.sum(), 1e-9))
        gain = _gain(quotient(after, before))
        users = math.ceil(2 * 2.8**2 * user_spread / gain.value**2) if abs(gain.value) > 1e-4 else None
        shares = (freed / rows, at_risk / slots[3].sum(), brought_in / max(displaced, 1e-9))
        options.append(CapOutcome(cap, float(shares[0]), float(shares[1]), float(shares[2]), gain, users))
    # Of caps that do the same, such as two windows that both outlast the log, the first stands for all.
    distinct = {(o.impressions_freed, o.clicks_at_risk): o for o in reversed(options)}
    options = sorted(distinct.values(), key=lambda outcome: -outcome.gain.value)
    worthwhile = [o for o in options if tiring and o.gain.above(0) and o.gain.value >= _SMALLEST_GAIN]
    return CapAdvice(tuple(options), next(iter(worthwhile), None), measured)


def _gain(ratio: np.ndarray) -> Estimate:
    margin = t_quantile(len(ratio) - 1) * np.sqrt(np.mean(ratio[1:] ** 2))
    return Estimate(*(float(ratio[0] - 1 + side * margin) for side in (0, -1, 1)))


def _end_of_list(rows: np.ndarray, weights: np.ndarray, rested: np.ndarray) -> tuple[float, float, bool]:
    """The relative quality of the items at the end of a list, and the power of depth by which it falls."""
    rows, weights, rested = rows[:-1], weights[:-1], rested[:-1]
    depth = (np.cumsum(rows) - rows / 2) / max(rows.sum(), 1)
    middle, end = (depth > 0.25) & (depth <= 0.7), depth > 0.7
    if not (rested[middle].any() and rested[end].any()):
        return _ASSUMED_QUALITY, _ASSUMED_DECLINE, False
    qualities = [rested[part].sum() / weights[part].sum() for part in (middle, end)]
    depths = [np.average(depth[part], weights=rows[part]) for part in (middle, end)]
    decline = float(np.clip(np.log(qualities[0] / qualities[1]) / np.log(depths[1] / depths[0]), 0.1, 1.5))
    return float(qualities[1] * depths[1] ** decline * weights.sum() / rested.sum()), decline, True


def _replay_all(bucket: Exposures, model: ClickModel, multipliers: np.ndarray) -> tuple[np.ndarray, ...]:
    """With no cap, then with each: the rested clicks of the kept rows by level, and the blocked rows' sums.

    Last, by position: rows, slot weights, rested clicks and clicks.
    """
    design = bucket.design
    level = design.effects[:, 0]
    floor = 1e-30  # So that a cell without clicks still tells its slot's weight.
    rested = design.fitted(multipliers, floor) * (multipliers[0] / multipliers[level])
    # A slot's weight is what is left of the rate without the item: the user, the position and the list.
    about_item = [model.column(name) for name in ("age", "base_score") if name in model.adjustments]
    quality = np.maximum(multipliers[design.numbers], floor)[design.effects[:, [*about_item, -1]]].prod(1)
    weight = rested / quality
    position, count = np.zeros(len(level), np.int32), 1
    if "position" in model.adjustments:
        column, count = model.column("position"), model.adjustments["position"]
        position = design.effects[:, column] - model.levels(column).start
    slots = np.array(
        [np.bincount(position, w, count) for w in (None, weight, rested, design.events)], np.float64
    )

    rules = [
        (c.showings or 0, (c.window_minutes or 0) * MINUTE, c.cooldown_minutes * MINUTE)
        for c in (FrequencyCap(), *possible_caps(model.plan.retention))
    ]
    kept, blocked = np.zeros((len(rules), model.levels(0).stop)), np.zeros((len(rules), 4))
    view_bins = VIEWS(np.arange(VIEWS.starts[-1] + 1)).astype(np.int64)
    _replay(
        *(bucket.time, bucket.previous, level, design.events, rested, weight),
        *(np.array(rules), view_bins, np.array(GAPS.starts[1:]) * MINUTE, VIEW_LEVELS, kept, blocked),
    )
    return kept, blocked, slots


_ROWS = [reads(kind) for kind in (np.int64, np.int32, np.int32, np.bool_, np.float64, np.float64)]


@kernel(*_ROWS, reads(np.int64, 2), reads(np.int64), reads(np.int64), int64, *[writes(np.float64, 2)] * 2)
def _replay(
    time: np.ndarray,
    previous: np.ndarray,
    level: np.ndarray,
    clicked: np.ndarray,
    rested: np.ndarray,
    weight: np.ndarray,
    rules: np.ndarray,
    view_bins: np.ndarray,
    gap_ends: np.ndarray,
    view_levels: int,
    kept: np.ndarray,
    blocked: np.ndarray,
) -> None:
    gaps = len(gap_ends) + 1
    newest = np.empty(len(time), np.int32)  # The newest kept row among this one and its earlier views.
    views = np.empty(len(time), np.int32)  # How many of those are kept.
    for rule in range(len(rules)):
        showings, window, cooldown = rules[rule, 0], rules[rule, 1], rules[rule, 2]
        for row in range(len(time)):
            if previous[row] < 0:
                newest[row], views[row] = row, 1
                kept[rule, 0] += rested[row]
                continue
            last, seen = newest[previous[row]], views[previous[row]]
            rest, other, recent = time[row] - time[last], last, 0
            while recent < showings and time[row] - time[other] <= window:
                recent += 1
                if previous[other] < 0:
                    break
                other = newest[previous[other]]
            if rest < cooldown or 0 < showings <= recent:
                newest[row], views[row] = last, seen
                blocked[rule, 0] += 1
                blocked[rule, 1] += clicked[row]
                blocked[rule, 2] += weight[row]
                blocked[rule, 3] += rested[row]
                continue
            newest[row], views[row] = row, seen + 1
            gap = 0
            for end in range(len(gap_ends)):
                gap += rest >= gap_ends[end]
            # No more views than the row really had, since older ones have left the retention.
            logged = (level[row] - 1) // gaps
            fewer = max(logged % view_levels - (view_bins[min(seen, len(view_bins) - 1)] - 1), 0)
            kept[rule, 1 + (logged - fewer) * gaps + gap] += rested[row]
