"""Whether clicks decide what is shown again, and how much of the fall that could explain.

If clicked items are withdrawn, only the unloved ones repeat, and their click rate falls without anyone
tiring.
"""

import math
from dataclasses import replace

import numpy as np

from wearout.diagnosis.bins import GAPS
from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.model import VIEW_LEVELS, ClickModel, Exposures
from wearout.diagnosis.click_model.poisson import Fit, fit
from wearout.diagnosis.click_model.prior import LowRank
from wearout.diagnosis.estimates import relative_rate
from wearout.diagnosis.impressions import chain_sums
from wearout.diagnosis.verdict import WITHDRAWN_BELOW
from wearout.metrics.fatigue import user_sums
from wearout.metrics.intervals import Estimate, moments_of
from wearout.runtime.draws import signs
from wearout.runtime.partitions import Partitions

_HAZARDS = 2 ** (np.arange(40) / 3 - 10)
"""Expected clicks so far, from 0.001 to 8."""


def reshow_ratio(exposures: Partitions[Exposures], model: ClickModel) -> Estimate | None:
    """P(shown again | clicked) / P(shown again | ignored) on first views, by user, cell and position."""
    held = [model.column(name) for name in ("position",) if name in model.adjustments]
    covariances = [LowRank.covariance(np.full(2, 25.0)), *(model.covariances[column] for column in held)]

    def first_views(bucket: Exposures) -> Design:
        design = bucket.design
        again = np.zeros(len(design.events) + 1, bool)
        again[bucket.previous] = True
        levels = [design.events, *(design.effects[:, c] - model.levels(c).start for c in held)]
        factors = list(zip(levels, map(len, covariances), strict=True))
        every_row = Design.of(design.user_keys, design.offsets, again[:-1], factors, design.cell)
        return every_row.take(bucket.previous < 0)

    def clicked(design: Design) -> tuple[np.ndarray, int]:
        clicks = design.effects[:, 0] == 1
        return moments_of(0 * design.user_keys, user_sums(design.offsets, clicks)), int(
            (design.events & ~clicks).sum()
        )

    def ratio(designs: Partitions[Design]) -> Estimate | None:
        rows, ignored_and_reshown = designs.reduce(clicked)
        if not ignored_and_reshown:
            return None
        fitted = fit(designs, covariances, len(model.plan.cells), studied=1, lanes=16)
        return relative_rate(fitted.observed[1], fitted.expected_at_first_level(slice(0, 2))[1], rows)

    def half_of_users(sign: int) -> Partitions[Design]:
        # The replicates use the first signs.
        return designs.map(lambda d: d.take(d.by_user(signs(d.user_keys, 17)[:, -1] == sign))).persist()

    designs = exposures.map(first_views).persist()
    whole = ratio(designs)
    if not (whole and whole.value and clicks_decide(whole)):
        return whole
    return _deflated(whole, [half.value if (half := ratio(half_of_users(sign))) else 0 for sign in (-1, 1)])


def clicks_decide(reshow: Estimate) -> bool:
    """Whether a click clearly changes an item's chance of being shown again, and by a good deal."""
    return (reshow.below(1) or reshow.above(1)) and not WITHDRAWN_BELOW <= reshow.value <= 1 / WITHDRAWN_BELOW


def _deflated(whole: Estimate, halves: list[float]) -> Estimate:
    """A split-half jackknife, for where users and cells both have few rows.

    The cells' effects then take up a share s of the information, which inflates the log of the ratio by
    1 / (1 - s). With half the users s doubles, and that tells its size.
    """
    if not (all(halves) and whole.low and whole.high):
        return whole
    log, log_in_halves = math.log(whole.value), float(np.log(halves).mean())
    if log_in_halves / log <= 1:
        return whole
    corrected = log / (2 - max(log / log_in_halves, 0.5))
    # The correction is itself rough, so half of it counts as doubt.
    margin = math.hypot(math.log(whole.high / whole.value), (log - corrected) / 2)
    return Estimate(*(math.exp(corrected + side * margin) for side in (0, -1, 1)))


def without_feedback(exposures: Partitions[Exposures], model: ClickModel, fitted: Fit) -> Fit:
    """The fit, less its bias where clicks decide what repeats and a user or a cell has few rows.

    If mostly ignored items repeat, those non-clicks pull down the effects of their user and cell, against
    which the repeats then look too good (Nickell's bias). It goes if each repeat is judged against effects
    that leave out the same user's earlier views of the item.
    """
    events = exposures.reduce(lambda bucket: bucket.design.margins(len(fitted.multipliers))).dense()[:, 0]

    def sums(bucket: Exposures) -> np.ndarray:
        design, repeats = bucket.design, bucket.previous >= 0
        rates, cell = design.fitted(fitted.multipliers), design.effects[:, -1]
        pull = np.zeros(len(rates))
        user = repeats, design.by_user(design.user_events)
        for shared, clicks in (user, (cell[bucket.previous] == cell, events[design.numbers][cell])):
            real, expected = (
                chain_sums(bucket.previous, term, shared) for term in (1.0 * design.events, rates)
            )
            pull += (real - expected) / np.maximum(clicks - expected, rates + 1e-9)
        views = _views_of(design.effects[repeats, 0])
        return np.array(
            [np.bincount(views, term[repeats], VIEW_LEVELS) for term in (rates, rates * pull)], np.float64
        )

    rates, pulls = exposures.reduce(sums)
    logs, repeats = fitted.log_effects.copy(), np.arange(1, model.levels(0).stop - 1)
    logs[repeats, 0] -= np.log(np.clip(1 - pulls / (rates + 1), 0.3, 3))[_views_of(repeats)]
    return replace(fitted, log_effects=logs)


def rate_without_taste(exposures: Partitions[Exposures], model: ClickModel, fitted: Fit) -> float:
    """The adjusted rate of all repeats under a gamma frailty.

    Each pair of user and item has an unseen taste with mean 1 and variance v. Among the pairs with no click
    yet, after h expected clicks, the mean taste is exp(-v h). So the model is fitted again with a factor for
    h.
    """
    added = len(_HAZARDS) + 2
    slope = np.concatenate(([0], _HAZARDS, [0]))
    covariance = LowRank.covariance(np.array([*[1e-6] * (added - 1), 1]), 5 * slope)  # Last: clicked before.
    multipliers = fitted.multipliers

    def with_hazard(bucket: Exposures) -> Design:
        design, repeats = bucket.design, bucket.previous >= 0
        hazard = chain_sums(bucket.previous, design.fitted(multipliers), repeats)
        level = np.searchsorted(_HAZARDS / 2 ** (1 / 6), hazard).astype(np.int32)
        level[bucket.clicked_before] = added - 1
        columns = (design.effects[:, :-1], level + design.levels, design.effects[:, -1] + added)
        return replace(design, effects=np.column_stack(columns), levels=design.levels + added)

    refitted = fit(
        exposures.map(with_hazard).persist(), [*model.covariances, covariance], len(model.plan.cells), 1, 16
    )
    rested = refitted.expected_at_first_level(model.levels(0))[1:, 0].sum()
    return float(refitted.observed[model.levels(0)][1:, 0].sum() / max(rested, 1e-9))


def _views_of(level: np.ndarray) -> np.ndarray:
    """The bin of earlier views, counted from one view, of a level of item fatigue."""
    return (level - 1) // len(GAPS) % VIEW_LEVELS
