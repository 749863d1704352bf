"""Forecasting the clicks that the test slates would have got in another order.

It rests on the position-based click model: a click needs attention, which depends only on the slot, and
interest, which does not. A logged click then counts for the attention of its new slot over that of its old
one (Joachims et al., WSDM 2017). No ranker's own predicted click rates enter the forecast.
"""

import math
from collections.abc import Sequence

import numpy as np

from wearout.data.log import run_offsets
from wearout.evaluation.evaluators import ShownEvaluator
from wearout.metrics.intervals import Estimate, paired_change
from wearout.metrics.users import FEWEST_TEST_USERS
from wearout.rankers.position_bias import PositionBias, surface_keys

FEWEST_CLICKS = 50
"""With fewer clicks in slates of several items, a forecast gets no interval."""

_SLOPE_DOUBT = 0.1
"""Beyond its standard error, the slope of a position curve may be off by this share."""
_SLOPE_DOUBT_WITHOUT_SCORE = 0.5
"""Without `base_score`, this much of the slope may be relevance that production saw and the log does not."""
_ASSUMED_POWERS = (1.0, 0.5, 1.5)
"""Without positions, attention is DCG's discount to these powers: the best guess, and its bounds."""


class Reordering:
    """The test slates that have a click, with the attention that each of their slots gets.

    Attention has three variants: the estimate, a flatter curve and a steeper one.

    Attributes:
        click_rows: The clicks, as indices among the evaluator's rows.
        assumes_attention: Whether some slates lack positions, so that their attention is assumed.
    """

    def __init__(self, evaluator: ShownEvaluator, position_bias: PositionBias):
        log, sizes = evaluator.log, np.diff(evaluator.offsets)
        slate = np.repeat(np.arange(len(sizes)), sizes)
        own = np.flatnonzero(np.bincount(slate, evaluator.clicked)[slate] > 0)
        # Without an `impression_id`, two surfaces that were shown at the same time look like one slate.
        surface = surface_keys(log, evaluator.rows[own])
        order = np.lexsort((surface, slate[own]))
        self._rows = own[order]
        offsets = run_offsets(slate[self._rows], surface[order])
        sizes = np.diff(offsets)
        self._slate = np.repeat(np.arange(len(sizes)), sizes)
        self._clicked = evaluator.clicked[self._rows]
        self.click_rows = self._rows[self._clicked]
        self._users = evaluator.users[self.click_rows]
        self._can_move = (sizes[self._slate] > 1)[self._clicked]

        rows = evaluator.rows[self._rows]
        tilts = _tilts(position_bias, has_score=log.base_score is not None)
        self._attention = np.array([position_bias.at(log, rows, tilt) for tilt in tilts])
        self._logged_attention = self._attention.copy()
        unplaced = np.ones(len(rows), bool) if log.position is None else np.isnan(log.position[rows])
        assumed = (np.bincount(self._slate, unplaced) > 0)[self._slate] & (sizes[self._slate] > 1)
        self.assumes_attention = bool(assumed.any())
        if self.assumes_attention:
            rank = 1 + np.arange(len(rows)) - offsets[self._slate]
            discounts = np.log2(1 + rank) ** -np.array(_ASSUMED_POWERS)[:, None]
            self._attention[:, assumed] = discounts[:, assumed]
            self._logged_attention[:, assumed] = _run_means(discounts, offsets)[:, assumed]

    def clicks(self, scores_by_seed: Sequence[np.ndarray], ties_as_logged: bool = False) -> np.ndarray:
        """What each click counts for in a ranker's order, as [variants, clicks], averaged over its seeds.

        Tied items share their slots' attention, or with `ties_as_logged` keep the order that was shown.
        """
        attention = np.zeros_like(self._attention)
        for all_scores in scores_by_seed:
            scores = all_scores[self._rows]
            ranked = np.lexsort((-scores, self._slate))
            ties = run_offsets(ranked) if ties_as_logged else run_offsets(self._slate, scores[ranked])
            attention[:, ranked] += _run_means(self._attention, ties) / len(scores_by_seed)
        return (attention / self._logged_attention)[:, self._clicked]

    def change(self, ours: np.ndarray, theirs: np.ndarray, among: np.ndarray | None = None) -> Estimate:
        """The relative change from one result of `clicks` to another, over a mask of the evaluator's rows.

        The interval joins the doubt from sampling users with the doubt about attention.
        """
        own = np.ones(len(self._users), bool) if among is None else among[self.click_rows]
        if not self._can_move[own].any():
            return Estimate(math.nan)
        starts = run_offsets(self._users[own])[:-1]
        our_sums, their_sums = (np.add.reduceat(clicks[:, own], starts, axis=1) for clicks in (ours, theirs))
        users = np.ones(len(starts))
        sampled = paired_change(np.array([our_sums[0], users]), np.array([their_sums[0], users]))
        assert sampled is not None
        is_small = len(users) < FEWEST_TEST_USERS or np.count_nonzero(self._can_move[own]) < FEWEST_CLICKS
        if is_small or sampled.low is None or sampled.high is None:
            return Estimate(sampled.value)
        value, variants = sampled.value, our_sums.sum(axis=1) / their_sums.sum(axis=1) - 1
        # Where two orders differ in only a few clicks, a t interval is too narrow, so a click is added.
        one_click = float(1 / their_sums[0].sum())
        return Estimate(
            value,
            value - math.hypot(value - sampled.low, value - variants.min()) - one_click,
            value + math.hypot(sampled.high - value, variants.max() - value) + one_click,
        )


def _tilts(position_bias: PositionBias, has_score: bool) -> tuple[dict[int, float], ...]:
    """What each variant of attention adds to each surface's slope."""
    flattening = _SLOPE_DOUBT if has_score else _SLOPE_DOUBT_WITHOUT_SCORE
    curves = position_bias.curves.items()
    flatter = {key: math.hypot(2 * own.slope_error, flattening * own.slope) for key, own in curves}
    steeper = {key: -math.hypot(2 * own.slope_error, _SLOPE_DOUBT * own.slope) for key, own in curves}
    return {}, flatter, steeper


def _run_means(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`values` [variants, rows], with each run of rows that `offsets` delimit replaced by its mean."""
    sizes = np.diff(offsets)
    return np.repeat(np.add.reduceat(values, offsets[:-1], axis=1) / sizes, sizes, axis=1)
