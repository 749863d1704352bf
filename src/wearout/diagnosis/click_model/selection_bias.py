"""Combines the comparisons across users and within users into one estimate of a key's effect.

The fit across users is precise, but biased by however much the feed knows of taste. The fit within users'
histories is free of that bias, but noisier. Their difference measures the bias, which is removed as far as
the data show it (a Hausman correction, shrunk by a prior). Whatever the data leave open widens the interval.
"""

import math
from dataclasses import dataclass

import numpy as np

from wearout.diagnosis.bins import GAPS, VIEWS
from wearout.diagnosis.click_model.effects import KeyEffect, RepeatTable, variance
from wearout.diagnosis.click_model.feedback import ClickSelection, score_reacts
from wearout.diagnosis.click_model.within import WithinFit
from wearout.diagnosis.exposure import ITEM, STATE_GAPS, STATE_VIEWS, FatigueKey
from wearout.diagnosis.plan import Plan
from wearout.diagnosis.segments import Segments


@dataclass(frozen=True)
class BiasPrior:
    """A bias in a log rate is either small or large: a mixture of two normal distributions around 0."""

    small: float
    """`small` and `large` are standard deviations."""
    large: float
    chance_of_small: float


# These sizes are on a log scale. They come from fits to simulated feeds with clicks replaced by their true
# probabilities, which show each comparison's bias without noise.
_ALONG_THE_CURVE, _BETWEEN_SEGMENTS = 0.4, 0.1
"""About how much the bias varies, as a share of its mean."""
_CHANCE_OF_ANY_BIAS = 0.002
_UNMEASURED_BIAS, _UNMEASURED_BIAS_GIVEN_A_SCORE = 0.06, 0.02
"""The standard deviations that are allowed for where there is no fit within histories."""
_BIAS_WITHOUT_SELECTION = 0.01
"""A standard deviation for selection that is too weak for the tests to see."""
_BIAS_PER_PLACEBO, _BIAS_PER_INHERITED_PLACEBO, _BIAS_PER_STRONG_PLACEBO = 1.5, 0.6, 3.0
"""About how much bias feedback gives the fit within histories, for each unit of the placebo's slope."""
_SHARED_BIAS_PER_PLACEBO = 0.15
"""A standard deviation for the bias that feedback may give both fits alike."""
_NOTABLE_FEEDBACK = 0.06
_USUAL_TASTE = 0.2
"""The least variance of taste that is assumed for a triggered surface. A log tends to understate it."""


@dataclass(frozen=True, eq=False)
class KeyEstimate:
    """All that the click model knows of one key."""

    effect: KeyEffect
    """The best estimate. Its replicates include the doubt about selection."""
    table: RepeatTable
    across_users: KeyEffect
    within: WithinFit | None
    bias: float
    """How much was taken off the log of the pooled rate across users."""
    clicks_drive_exposure: np.ndarray
    """bool for each surface: whether neither comparison can be fully trusted there."""
    taste_if_withdrawn: np.ndarray | None = None
    """Where clicked items are withdrawn: how much of the log fall is taste, which `effect` still includes.
    Its shape is [the estimate and the upper bound, surface, bin of earlier impressions]."""
    taste_unchecked: bool = False
    """Whether users' tastes differ, and no fit within histories could measure the bias from that."""
    lasting_doubt: float = 0.0
    """A standard deviation of the log rate that is part of `effect`, and that more users would not shrink."""


def combine(
    key: FatigueKey,
    across: KeyEffect,
    table: RepeatTable,
    within: WithinFit | None,
    selection: dict[str, ClickSelection],
    plan: Plan,
    *,
    narrower: dict[str, KeyEstimate],
    clicks_decide: bool,
    unselected: bool,
) -> KeyEstimate:
    """Estimate a key's effect.

    Args:
        key: The key.
        across: Its effect in the fit across users.
        table: All its repeats.
        within: Its fit within histories, if there is one.
        selection: For every key, how earlier clicks select its repeats.
        plan: The log's plan.
        narrower: The estimates of the narrower keys.
        clicks_decide: Whether clicks decide what repeats on every surface, which rules out `within`.
        unselected: Whether the log shows that taste has no say in what repeats. Then there is no `within`.
    """
    segments, own = plan.segments, selection[key.name]
    ordinary = table.take(~segments.triggered[table.surface])
    taste, lift = own.taste(), own.log_lift()
    assert taste.high is not None
    # `base_score` holds most of what the feed knows of a user's taste for the item.
    scored = key.name == ITEM and "base_score" in plan.contents.columns
    effect, driven, withdrawn = across, clicks_decide, None

    if key.counts != "slates" and score_reacts(selection, key.name):
        excess = own.log_overreaction()
        effect = effect.shifted_by_state(_exact(excess[:, STATE_VIEWS], effect.lanes))
        effect = _with_doubt(
            effect, ordinary, ordinary.mean(excess[ordinary.surface, ordinary.views]) / 2, seed=5
        )
    if clicks_decide:
        slope = taste.value
        if ordinary.mean(lift[ordinary.surface, ordinary.views]) < 0:
            withdrawn = np.multiply.outer([max(taste.value, 0), max(taste.high, 0)], np.maximum(-lift, 0))
            # The fall after a withdrawal is real and worth ranking on, so only the small-sample bias is
            # removed.
            slope = min(slope, 0)
        effect = effect.shifted_by_state(_exact(-slope * lift[:, STATE_VIEWS], effect.lanes))

    if unselected:
        effect = _with_doubt(effect, ordinary, _BIAS_WITHOUT_SELECTION, seed=0)
    elif within is None:
        # Without any taste, there is nothing to select on.
        doubt = min(_UNMEASURED_BIAS_GIVEN_A_SCORE if scored else _UNMEASURED_BIAS, max(taste.high, 0))
        effect = _with_doubt(effect, ordinary, doubt, seed=0)
    elif key.name == ITEM:
        prior = BiasPrior(
            0.015, float(np.clip(0.6 * own.room_for_selection(), 0.015, 0.2)), 0.5 if scored else 0.15
        )
        # Within an item's history, recovery from fatigue is hard to tell from the item's ageing.
        error = 0.015 + 0.2 * max(-within.table.log_rate(within.effect)[0], 0)
        effect, driven = _corrected(effect, ordinary, within, segments, prior, error, _BIAS_PER_PLACEBO)
    else:
        # Selection on one key's taste also biases the other keys that are fitted beside it. A wide key has
        # few first impressions, which magnifies the bias.
        room = max(each.room_for_selection() for each in selection.values())
        prior = BiasPrior(0.02, float(np.clip(5 * room, 0.02, 0.4)), 0.1)
        # A row's other values tend to be seen along with the one that the fit follows, but not always.
        error = 0.3 * (within.values_per_repeat - 1) * abs(within.table.log_rate(within.effect)[0])
        per_placebo = _BIAS_PER_PLACEBO if key.counts == "slates" else _bias_per_placebo(within, narrower)
        effect, driven = _corrected(effect, ordinary, within, segments, prior, error, per_placebo)
    lasting_doubt = 0.0
    if key.counts == "slates":
        item = narrower[ITEM]
        # After many slates a feed runs short of what the user likes. That looks like fatigue with volume, the
        # more so the more the feed knows of taste that the log does not show.
        unseen_taste = max(item.bias - 0.02, 0) / 2
        # So does whatever part of item fatigue the item's bins miss, since many slates bring many repeats.
        missed_fatigue = 0.1 * item.table.log_rate(item.effect)[0]
        lasting_doubt = math.hypot(unseen_taste, missed_fatigue)
        effect = _with_doubt(effect, ordinary, lasting_doubt, seed=8)

    bias = float(ordinary.log_rate(across)[0] - ordinary.log_rate(effect)[0])
    effect = _with_triggered_surfaces(effect, table, lift, max(taste.value, _USUAL_TASTE), bias, segments)
    unchecked = within is None and not unselected and taste.high > 0
    return KeyEstimate(
        effect, table, across, within, bias, segments.triggered | driven, withdrawn, unchecked, lasting_doubt
    )


def _corrected(
    across: KeyEffect,
    table: RepeatTable,
    within: WithinFit,
    segments: Segments,
    prior: BiasPrior,
    error: float,
    per_placebo: float,
) -> tuple[KeyEffect, bool]:
    """The effect less its selection bias, and whether the placebo test found feedback that matters.

    `prior` is for the bias across users. `error` is a standard deviation for any bias within histories that
    the placebo test cannot see. `per_placebo` is that fit's bias for each unit of the placebo's slope.
    """
    start, target = table.log_rate(across), within.table.log_rate(within.effect)
    placebo, placebo_noise = within.placebo[0], variance(within.placebo)
    slope = placebo**3 / (placebo**2 + placebo_noise + 1e-12)  # Shrunk towards 0, unless it is clear.
    feedback = _feedback_bias(slope, start[0] - target[0], per_placebo)
    unbiased = (
        target
        + _exact(feedback, across.lanes)
        + _noise(target - start, math.hypot(feedback / 2, error), seed=1)
    )
    pooled = start + _shrunk(start, unbiased, prior, seed=2)
    pooled += _noise(pooled, _SHARED_BIAS_PER_PLACEBO * abs(slope), seed=6)

    def deviations(
        effect: KeyEffect,
        own: np.ndarray,
        theirs: np.ndarray,
        groups: int,
        seed: int,
        varies: float = _BETWEEN_SEGMENTS,
    ) -> np.ndarray:
        """How much each group's correction differs from the mean correction."""
        spread = 0.015 + varies * abs(pooled[0] - start[0])
        part_prior = BiasPrior(spread, spread + 0.065, 0.8)
        rates = table.log_rates(effect, own, groups)
        targets = within.table.log_rates(within.effect, theirs, groups) - target + table.log_rate(effect)
        shifts = np.zeros_like(rates)
        for group in np.intersect1d(own[table.clicks > 0], theirs[within.table.clicks > 0]):
            # Feedback need not bias every group alike.
            own_target = targets[group] + _noise(targets[group] - rates[group], abs(feedback), seed=7)
            shifts[group] = _shrunk(rates[group], own_target, part_prior, 100 * seed + group)
        return shifts

    effect, other = across, within.table
    effect = effect.shifted_by_state(
        deviations(effect, table.views, other.views, len(VIEWS), 1, _ALONG_THE_CURVE)[STATE_VIEWS]
    )
    effect = effect.shifted_by_state(
        deviations(effect, table.gap, other.gap, len(GAPS), 2, _ALONG_THE_CURVE)[STATE_GAPS]
    )
    by_surface = deviations(effect, table.surface, other.surface, len(segments.surfaces), 3)
    effect = effect.shifted_by_state(by_surface[:, None])
    for axis, index in enumerate(segments.grid()):
        groups = index[table.combination], index[other.combination], segments.shape[axis]
        effect = effect.shifted_by_segment(deviations(effect, *groups, seed=4 + axis)[index])
    failed = abs(feedback) > _NOTABLE_FEEDBACK and placebo**2 > 9 * placebo_noise
    return effect.shifted_by_state(pooled - table.log_rate(effect)), bool(failed)


def _bias_per_placebo(within: WithinFit, narrower: dict[str, KeyEstimate]) -> float:
    """For a category or group: more if feedback acts on this key itself, and less if on a narrower one.

    If a click brings back its creator, the creator's categories come back sooner too. Their placebo then has
    about the slope of the creator's, though their histories are hardly biased.
    """
    slope = abs(within.placebo[0])
    inherited = max((abs(each.within.placebo[0]) for each in narrower.values() if each.within), default=0)
    own = np.interp(slope, [0.1, 0.2], [_BIAS_PER_PLACEBO, _BIAS_PER_STRONG_PLACEBO])
    return float(np.interp(slope / max(inherited, 1e-9), [0.9, 1.4], [_BIAS_PER_INHERITED_PLACEBO, own]))


def _feedback_bias(slope: float, disagreement: float, per_placebo: float) -> float:
    """How much of the two fits' disagreement is the fault of the fit within, given the placebo's slope.

    Feedback biases the two fits in opposite directions, so the truth lies between them. The stronger it is,
    the nearer to the fit across users the truth may lie.
    """
    if slope * disagreement <= 0:
        return 0.0
    most = float(np.interp(per_placebo, [_BIAS_PER_PLACEBO, _BIAS_PER_STRONG_PLACEBO], [0.6, 0.9]))
    return math.copysign(min(per_placebo * abs(slope), most * abs(disagreement)), slope)


def _with_triggered_surfaces(
    effect: KeyEffect, table: RepeatTable, lift: np.ndarray, taste: float, bias: float, segments: Segments
) -> KeyEffect:
    """Correct each click-triggered surface, whose repeats are selected by the very click that opened it.

    There are two estimates for such a surface. One is its own, less what earlier clicks explain, which is
    `taste` times `lift`. The other is the rate on the other surfaces after as many impressions. The first is
    trusted the less, the more it needed correcting.
    """
    ordinary = table.take(~segments.triggered[table.surface])
    elsewhere = ordinary.log_rates(effect, ordinary.views, len(VIEWS))
    usual_lift = ordinary.mean(lift[ordinary.surface, ordinary.views])
    shifts = np.zeros((len(segments.surfaces), 1, effect.lanes))
    for surface in np.flatnonzero(segments.triggered):
        repeats = table.take(table.surface == surface)
        excess = taste * (repeats.mean(lift[surface, repeats.views]) - usual_lift)
        current = repeats.log_rate(effect)
        borrowed = (
            np.bincount(repeats.views, repeats.clicks, len(VIEWS))
            @ elsewhere
            / max(repeats.clicks.sum(), 1e-9)
        )
        own = current - _exact(excess, effect.lanes)
        own += _noise(own - borrowed, math.hypot(excess, bias / 2, 0.01), seed=3)
        spread = 0.025 + 0.2 * abs(borrowed[0])  # The stronger the fatigue, the more surfaces may differ.
        shifts[surface] = (
            borrowed + _shrunk(borrowed, own, BiasPrior(spread, 2.5 * spread, 0.85), seed=4) - current
        )
    return effect.shifted_by_state(shifts)


def _with_doubt(effect: KeyEffect, table: RepeatTable, deviation: float, seed: int) -> KeyEffect:
    """The effect with a further error, of this standard deviation, that all its repeats share."""
    return effect.shifted_by_state(_noise(table.log_rate(effect), deviation, seed))


def _shrunk(start: np.ndarray, target: np.ndarray, prior: BiasPrior, seed: int) -> np.ndarray:
    """How far to move a replicated number, which may be biased, towards a noisier but unbiased `target`.

    The move is the posterior mean of the bias, and its replicates add the posterior variance.
    """
    difference = target - start
    noise = float(variance(difference)) + 1e-12
    # A third, unlikely component fits any difference, so that a very clear one is always believed.
    priors = np.array([prior.small, prior.large, max(abs(difference[0]), prior.large)]) ** 2
    totals = priors + noise
    logs = np.log([prior.chance_of_small, 1 - prior.chance_of_small, _CHANCE_OF_ANY_BIAS])
    logs -= (np.log(totals) + difference[0] ** 2 / totals) / 2
    chances = np.exp(logs - np.logaddexp.reduce(logs))
    weights = priors / totals
    weight = chances @ weights
    uncertainty = weight * noise + chances @ (weights - weight) ** 2 * difference[0] ** 2
    move = weight * difference
    return move + _noise(start + move, math.sqrt(max(uncertainty - weight**2 * noise, 0)), seed)


def _noise(replicated: np.ndarray, deviation: float, seed: int) -> np.ndarray:
    """A replicated 0 which, added to `replicated`, raises its variance by exactly `deviation` squared."""
    errors, draws = replicated[1:], np.random.default_rng(seed).standard_normal(len(replicated) - 1)
    draws -= errors * (draws @ errors) / max(errors @ errors, 1e-12)
    return np.append(0, deviation * draws / math.sqrt(np.mean(draws**2)))


def _exact(values: np.ndarray | float, lanes: int) -> np.ndarray:
    """Numbers as replicated numbers that have no error."""
    return np.multiply.outer(values, np.arange(lanes) == 0)
