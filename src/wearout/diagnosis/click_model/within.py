"""Measures a key's fatigue within each user's history of one value, such as one creator.

A feed shows people more of what they like, so across users repeats look better than they are. Within one
history the user's taste is the same for every row, and drops out. That comparison has a weakness of its own:
it is biased if a click changes which rows follow. Four things guard against that.

- Rows on click-triggered surfaces are left out, and count as exposure only before a history's first row.
- If clicks decide which items repeat, only each item's first impression is used.
- If clicks move `base_score`, it is not adjusted for.
- A placebo test looks for what remains. The future cannot tire anyone, so within a history, clicks should not
  be related to how soon the value is shown next. That is only tested, and never adjusted for.
"""

from dataclasses import dataclass

import numpy as np

from wearout.diagnosis.bins import VIEWS
from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.effects import KeyEffect, RepeatTable
from wearout.diagnosis.click_model.factors import (
    adjustment_priors,
    fatigue_contrast,
    fatigue_priors,
    pinned_prior,
    segment_levels,
    state_levels,
)
from wearout.diagnosis.click_model.model_rows import ModelRows, adjustment_levels
from wearout.diagnosis.click_model.poisson import fit, gathered
from wearout.diagnosis.exposure import ITEM, RECENCY_ALONE, STATE_VIEWS, FatigueKey, Histories
from wearout.diagnosis.plan import Plan
from wearout.metrics.fatigue import previous_rows
from wearout.runtime.partitions import Partitions
from wearout.runtime.sums import Keyed

_FEWEST_CLICKS = 30
"""With fewer clicks in histories that hold both a first impression and a repeat, there is no fit."""
_LEAST_MULTIPLIER = 0.1
"""Clicks are divided by the narrower keys' multipliers, and one click must not get a huge weight."""
_WAITS = (2, 3, 5, 9, 17, 33, 2**30)
"""Where the placebo's bins of slates until the next impression start, after the first. The last is never."""


@dataclass(frozen=True, eq=False)
class UntriggeredRows:
    """A partition's rows, with histories and states that do not depend on the user's clicks."""

    rows: ModelRows
    expected: np.ndarray
    """Each row's expected clicks."""
    histories: dict[str, Histories]
    states: dict[str, np.ndarray]
    """For each entry of the key's `histories`."""

    @classmethod
    def of(cls, rows: ModelRows, expected: np.ndarray, plan: Plan, *, first_only: bool) -> "UntriggeredRows":
        """With `first_only`, repeats of an item are left out too."""
        timeline, usable = rows.timeline, ~plan.segments.triggered[rows.surface]
        if first_only:
            usable &= previous_rows(timeline.user_offsets, np.where(usable, timeline.item, np.int32(-1))) < 0
        histories, states = {}, {}
        for key in plan.keys:
            whole = rows.histories[key.name]
            kept, counted = usable[whole.rows], None
            if kept.all() and np.bincount(whole.rows).max(initial=0) <= 1:  # Each row's state is its entry's.
                histories[key.name], states[key.name] = whole, rows.states[key.name][whole.rows]
                continue
            if key.counts != "slates":
                counted = kept | (whole.earlier_sums(kept, timeline.time[whole.rows]) == 0)
            histories[key.name], states[key.name] = (
                whole.take(kept),
                whole.states(key, timeline, counted)[kept],
            )
        return cls(rows, expected, histories, states)


@dataclass(frozen=True, eq=False)
class WithinFit:
    """One key's fit within histories."""

    effect: KeyEffect
    table: RepeatTable
    """The repeats that the fit describes."""
    placebo: np.ndarray
    """Replicated: how much sooner the value is shown again after a click. Without feedback it is 0."""
    values_per_repeat: float
    """How many of a repeat's values, such as tags, the user had seen. The fit follows one at a time."""


def fit_within(
    sample: Partitions[UntriggeredRows],
    plan: Plan,
    key: FatigueKey,
    narrower: dict[str, tuple[KeyEffect, RepeatTable]],
    wider: list[str],
    lanes: int,
    *,
    use_score: bool,
) -> WithinFit | None:
    """Fit one key's fatigue within histories. Returns None if too few of them hold a click.

    Taste for a wider key's value is constant within a history, so the `wider` keys are fitted alongside.
    Taste for a narrower one is not, so the effects of the `narrower` keys are taken as already estimated.
    `use_score` must be false if clicks move `base_score`, since later scores then give earlier clicks away.
    """
    clicks, size, entries, repeats = sample.reduce(lambda part: _sizes(part, key.name))
    if clicks < _FEWEST_CLICKS:
        return None
    known = {name: effect.without_replicates() for name, (effect, _) in narrower.items()}
    designs = sample.map(lambda part: _design(part, plan, key, known, wider, use_score))
    surfaces = len(plan.segments.surfaces)
    errors = [
        table.log_rates(effect, table.surface * len(VIEWS) + table.views, surfaces * len(VIEWS))
        for effect, table in narrower.values()
    ]
    own = fatigue_priors(plan)
    priors = [*own, *own[:1] * len(wider), *adjustment_priors(plan)]
    fitted = fit(
        gathered(designs, size),
        [*priors, pinned_prior(len(_WAITS) + 1), *(pinned_prior(len(each)) for each in errors)],
        len(plan.periods),
        lanes=lanes,
        contrast=lambda expected: fatigue_contrast(expected[:2]),
        offset_errors=np.concatenate(errors) if errors else None,
        seed=1 + len(narrower),
    )
    # The replicates are widened if they show less noise than the clicks themselves must have.
    scale = np.append(1, np.full(lanes - 2, max(0.95 * fitted.shortfall, 1)))
    effect = KeyEffect.of(*(logs * scale for logs in fitted.log_effects[:2]))
    table = RepeatTable.of(sample.reduce(lambda part: _repeats(part, key.name)))
    placebo = _placebo(fitted.residuals[len(priors)], fitted.expected[len(priors)])
    return WithinFit(effect, table, placebo, float(entries / repeats))


def _informative(part: UntriggeredRows, key: str) -> np.ndarray:
    """A mask of the entries whose history has a click and more than one entry."""
    histories = part.histories[key]
    clicks = histories.sums(part.rows.clicked[histories.rows])
    return histories.spread((clicks > 0) & (np.diff(histories.offsets) > 1))


def _sizes(part: UntriggeredRows, key: str) -> np.ndarray:
    """The clicks in histories with a repeat, the design's rows, and the repeats as entries and as rows."""
    histories, repeat = part.histories[key], part.states[key] > 0
    clicks = histories.sums(part.rows.clicked[histories.rows]) @ (histories.sums(repeat) > 0)
    repeat_rows = np.count_nonzero(np.bincount(histories.rows[repeat]))
    return np.array([clicks, _informative(part, key).sum(), repeat.sum(), repeat_rows])


def _repeats(part: UntriggeredRows, key: str) -> Keyed:
    entries, rows = part.histories[key].rows, part.rows
    return RepeatTable.summed(
        rows.surface[entries], rows.combination[entries], part.states[key], [part.expected[entries]]
    )


def _design(
    part: UntriggeredRows,
    plan: Plan,
    key: FatigueKey,
    known: dict[str, KeyEffect],
    wider: list[str],
    use_score: bool,
) -> Design:
    informative, rows = _informative(part, key.name), part.rows
    histories, states = part.histories[key.name].take(informative), part.states[key.name][informative]
    entries = histories.rows
    surface, combination = rows.surface[entries], rows.combination[entries]
    factors = [state_levels(plan, surface, states), segment_levels(plan, combination, states)]
    for name in wider:
        # If the wider key's value varies within a history, its count stands for taste, and would take from
        # this key. Its recency does not.
        others = part.histories[name].by_row(part.states[name], len(rows))[entries]
        factors.append(state_levels(plan, surface, RECENCY_ALONE[others] if name in key.crossed else others))
    no_score = {} if use_score else {"base_score": np.zeros(len(rows), np.int16)}
    factors += adjustment_levels(plan, rows.adjustments | no_score, entries)
    factors.append((_waits(part, histories), len(_WAITS) + 1))

    # The narrower keys' states depend on clicks. That would bias the fit if their multipliers scaled the
    # expected rate, but it does not if they divide the clicks.
    multiplier = np.ones(len(entries))
    for name, effect in known.items():
        multiplier *= effect.multipliers(surface, combination, rows.states[name][entries])
        levels = surface * np.int16(len(VIEWS)) + np.maximum(STATE_VIEWS[rows.states[name][entries]], 0)
        factors.append((levels, len(plan.segments.surfaces) * len(VIEWS)))
    events = rows.clicked[entries] / np.maximum(multiplier, _LEAST_MULTIPLIER)
    return rows.design(histories, events, factors, rows.long_period[entries])


def _waits(part: UntriggeredRows, histories: Histories) -> np.ndarray:
    """For each entry, the bin of the number of usable slates until its value is shown again."""
    slate = part.rows.timeline.slate
    usable = np.zeros(slate.max(initial=0) + 1, np.int32)
    usable[slate[part.histories[ITEM].rows]] = 1
    number = np.cumsum(usable)[slate[histories.rows]]
    ends = histories.spread(histories.offsets[1:])
    starts = np.flatnonzero((np.diff(number, prepend=-1) != 0) | (np.diff(ends, prepend=-1) != 0))
    following = np.repeat(
        np.append(starts[1:], len(number))[: len(starts)], np.diff(starts, append=len(number))
    )
    wait = np.where(following < ends, np.append(number, 0)[following] - number, _WAITS[-1])
    return np.digitize(wait, _WAITS)


def _placebo(residuals: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The slope of the click rate on how soon the value comes again, as a rank from 0 (never) to 1."""
    shares = expected / max(expected.sum(), 1e-9)
    soon = 0.5 - (np.cumsum(shares) - shares / 2)
    return soon @ residuals / max(soon**2 @ expected, 1e-9)
