"""Forecasts what frequency caps would do, by replaying the log under each with the click model's rates.

An impression that a cap blocks does not tire the user, so later impressions of the item do better. Its slot
goes to an item from beyond the end of the slate, which is the weaker the more the cap blocks, and which tires
users as much as the impressions that stay.
"""

import math
from dataclasses import dataclass

import numpy as np

from wearout.data.log import MINUTE
from wearout.diagnosis.bins import GAPS, VIEWS
from wearout.diagnosis.click_model.effects import variance
from wearout.diagnosis.click_model.model import ClickModel
from wearout.diagnosis.click_model.model_rows import ModelRows
from wearout.diagnosis.exposure import ITEM, STATE_GAPS, STATE_VIEWS
from wearout.metrics.fatigue import previous_rows
from wearout.metrics.intervals import Estimate, t_quantile
from wearout.runtime.compiled import kernel, reads, writes
from wearout.runtime.partitions import Partitions

_DAY, _WEEK = 1440, 10_080
_SMALLEST_GAIN = 0.005
"""A cap that raises clicks by a smaller share is not suggested."""
_ASSUMED_QUALITY, _ASSUMED_DECLINE = 0.8, 0.4
"""What `_end_of_slate` assumes where the log has no positions."""


@dataclass(frozen=True)
class FrequencyCap:
    """At most `showings` of an item to a user within `window_minutes`, at least `cooldown_minutes` apart."""

    showings: int | None = None
    """None for a cooldown alone."""
    window_minutes: int | None = None
    cooldown_minutes: int = 0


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
    """The forecast for each cap, and the one to use, if any."""

    options: tuple[CapOutcome, ...] = ()
    """The best first."""
    suggested: CapOutcome | None = None
    replacements_measured: bool = False
    """Whether the quality of the items shown instead comes from the slates' own lower slots."""


def advise(
    sample: Partitions[ModelRows],
    model: ClickModel,
    log_fatigue: np.ndarray,
    user_spread: float,
    *,
    tiring: bool,
) -> CapAdvice:
    """Weigh the `possible_caps`.

    Args:
        sample: The rows to replay.
        model: The fitted click model.
        log_fatigue: The replicated log of item fatigue, by bin of earlier impressions and of gap.
        user_spread: The squared coefficient of variation of the users' clicks, which sizes an A/B test.
        tiring: Whether users seem to tire of items. If not, no cap is suggested.
    """
    logs = np.pad(log_fatigue.reshape(-1, log_fatigue.shape[-1]), ((1, 0), (0, 0)))
    values = np.exp(logs[:, 0])
    multipliers = np.column_stack([values, values[:, None] * logs[:, 1:]])
    kept, blocked, slots = sample.reduce(lambda rows: _replay_all(rows, model, values))
    before, rows = kept[0] @ multipliers, slots[0].sum()
    if not before[0] > 0:
        return CapAdvice()
    quality, decline, measured = _end_of_slate(*slots[:3])
    quality *= slots[2].sum() / slots[1].sum()
    options = []
    for cap, rested, (freed, at_risk, weight, displaced) in zip(
        possible_caps(model.plan.retention, model.plan.clock_tick), kept[1:], blocked[1:], strict=True
    ):
        if not freed or not weight:
            continue
        # With a share b blocked, slates reach 1 / (1 - b) times as deep. Replacements come from halfway
        # there.
        depth = (1 + rows / (rows - freed)) / 2
        brought_in = weight * quality * depth**-decline
        after = rested @ multipliers * (1 + brought_in / max(rested.sum(), 1e-9))
        gain = _gain(after, before)
        users = math.ceil(2 * 2.8**2 * user_spread / gain.value**2) if abs(gain.value) > 1e-4 else None
        shares = (freed / rows, at_risk / slots[3].sum(), brought_in / max(displaced, 1e-9))
        options.append(CapOutcome(cap, float(shares[0]), float(shares[1]), float(shares[2]), gain, users))
    # Of caps that do the same, such as two windows that both outlast the log, the first stands for all.
    distinct = {(o.impressions_freed, o.clicks_at_risk): o for o in reversed(options)}
    options = sorted(distinct.values(), key=lambda outcome: -outcome.gain.value)
    worthwhile = [o for o in options if tiring and o.gain.above(0) and o.gain.value >= _SMALLEST_GAIN]
    return CapAdvice(tuple(options), next(iter(worthwhile), None), measured)


def _gain(after: np.ndarray, before: np.ndarray) -> Estimate:
    """The relative change from one replicated number of clicks to another."""
    ratio = after[0] / before[0]
    error = ratio * math.sqrt(variance(after / max(after[0], 1e-9) - before / before[0]))
    return Estimate(*(float(ratio - 1 + side * t_quantile(len(after) - 1) * error) for side in (0, -1, 1)))


def _end_of_slate(rows: np.ndarray, weights: np.ndarray, rested: np.ndarray) -> tuple[float, float, bool]:
    """The relative quality of the items at the end of a slate, and the power of depth by which it falls."""
    rows, weights, rested = rows[:-1], weights[:-1], rested[:-1]
    depth = (np.cumsum(rows) - rows / 2) / max(rows.sum(), 1)
    middle, end = (depth > 0.25) & (depth <= 0.7), depth > 0.7
    if not (rested[middle].any() and rested[end].any()):
        return _ASSUMED_QUALITY, _ASSUMED_DECLINE, False
    qualities = [rested[part].sum() / weights[part].sum() for part in (middle, end)]
    depths = [np.average(depth[part], weights=rows[part]) for part in (middle, end)]
    decline = float(np.clip(np.log(qualities[0] / qualities[1]) / np.log(depths[1] / depths[0]), 0.1, 1.5))
    return float(qualities[1] * depths[1] ** decline * weights.sum() / rested.sum()), decline, True


def _replay_all(rows: ModelRows, model: ClickModel, multipliers: np.ndarray) -> tuple[np.ndarray, ...]:
    """Replay one partition with no cap, and then with each.

    A row's *level* is 0 for a first impression, and otherwise 1 plus its flat index by earlier impressions
    and gap. `multipliers` has the item fatigue of each level, and *rested* clicks are expected without it.

    Returns:
        By cap, the rested clicks of the kept rows at each level. By cap, the blocked rows' number, clicks,
        slot weights and rested clicks. By position, all rows' number, slot weights, rested clicks and clicks.
    """
    plan, timeline, states = model.plan, rows.timeline, rows.states[ITEM]
    level = np.where(states > 0, 1 + (STATE_VIEWS[states] - 1) * len(GAPS) + STATE_GAPS[states], 0).astype(
        np.int32
    )
    floor = 1e-30  # So that a period without clicks still tells its slot's weight.
    rested = model.expected_clicks(rows, floor=floor) / multipliers[level]
    # A slot's weight is what is left of the rate without the item: the user, the position and the slate.
    weight = rested / model.item_appeal(rows, floor=floor)
    count = len(plan.positions) + 1
    position = (
        rows.adjustments["position"] % count if "position" in rows.adjustments else np.zeros(len(rows), int)
    )
    slots = np.array(
        [np.bincount(position, w, count) for w in (None, weight, rested, rows.clicked)], np.float64
    )

    # On a coarse clock, impressions that share a time are replayed one after another, and the last tick of a
    # window lies outside it: a week holds seven dates.
    previous = previous_rows(timeline.user_offsets, timeline.item, None if plan.clock_tick else timeline.time)
    previous[timeline.time - timeline.time[previous] > plan.retention] = -1
    rules = [
        (
            c.showings or 0,
            (c.window_minutes or 0) * MINUTE - (plan.clock_tick > 0),
            c.cooldown_minutes * MINUTE,
        )
        for c in (FrequencyCap(), *possible_caps(plan.retention, plan.clock_tick))
    ]
    kept, blocked = np.zeros((len(rules), len(multipliers))), np.zeros((len(rules), 4))
    view_bins = VIEWS(np.arange(VIEWS.starts[-1] + 1)).astype(np.int64)
    _replay(
        *(timeline.time, previous, level, rows.clicked, rested, weight),
        *(np.array(rules), view_bins, np.array(GAPS.starts[1:]) * MINUTE, kept, blocked),
    )
    return kept, blocked, slots


_ROWS = [reads(kind) for kind in (np.int64, np.int32, np.int32, np.bool_, np.float64, np.float64)]


@kernel(*_ROWS, reads(np.int64, 2), reads(np.int64), reads(np.int64), *[writes(np.float64, 2)] * 2)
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
    kept: np.ndarray,
    blocked: np.ndarray,
) -> None:
    gaps = len(gap_ends) + 1
    newest = np.empty(len(time), np.int32)  # The newest kept row among this one and the item's earlier ones.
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
            # The row gets no more earlier impressions than it had, since old ones have left the retention.
            logged = max(level[row] - 1, 0) // gaps
            earlier = min(logged, view_bins[min(seen, len(view_bins) - 1)] - 1)
            kept[rule, 1 + earlier * gaps + gap] += rested[row]
