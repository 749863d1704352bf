"""Scores -> the order of each list."""

from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import MINUTE, run_offsets
from wearout.errors import InputError
from wearout.features import sweep
from wearout.features.batch import Batch
from wearout.policies.policy import Policy

_VIEWS = sweep.BASIC.index("views_before")
_RESTED = sweep.BASIC.index("time_since_last_view")
_UNSCORED = -1e9
"""What a ranker gives a row that it can only put last."""


class Reason(IntFlag):
    """Why a policy moved an item down."""

    CAP = 1
    COOLDOWN = 2
    DECAY = 4


@dataclass(frozen=True, eq=False)
class Ordering:
    """One entry for each candidate, in the batch's order."""

    scores: np.ndarray
    """float64. Within a list, a better rank never has a lower score."""
    ranks: np.ndarray
    """int64, from 1 in each list."""
    reasons: np.ndarray
    """uint8: `Reason` flags."""


def reason_names(flags: int) -> list[str]:
    return [name.lower() for name, reason in Reason.__members__.items() if flags & reason.value]


def apply_policy(policy: Policy, batch: Batch, offsets: np.ndarray, scores: np.ndarray) -> Ordering:
    """Rank each list `[offsets[i], offsets[i + 1])` of the batch's candidates.

    Items that a cap or cooldown holds back go last, the least tired first: fewest showings within the
    policy's reach, then longest rest. So the top k is never short. Equal scores are ordered by `base_score`,
    then by the item's key, so the order of the candidates decides nothing.
    """
    lists = np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])
    starts, reasons = offsets[lists], np.zeros(len(scores), np.uint8)
    if not len(scores):
        return Ordering(scores, starts, reasons)
    tiredness = hold_back(policy, batch, reasons)
    order = _order(batch, lists, tiredness, scores)
    if policy.decay is not None:
        repeats = _better_alike(_kinds(policy, batch), lists, order, reasons == 0)
        # Scores can be negative, so what shrinks is the lead over zero or the list's lowest score.
        floor = np.minimum(_lowest(np.where(scores > _UNSCORED, scores, 0), starts), 0)
        decayed = np.where(repeats > 0, floor + (scores - floor) * policy.decay**repeats, scores)
        reasons[decayed < scores] |= Reason.DECAY.value
        scores = np.minimum(decayed, scores)
        order = order[np.lexsort([column[order] for column in (-scores, *tiredness[::-1], lists)])]
    ranks = np.empty(len(scores), np.int64)
    ranks[order] = np.arange(1, len(scores) + 1) - starts
    if tiredness:
        scores = np.where(tiredness[0] > 0, np.minimum(_lowest(scores, starts), 0) - ranks, scores)
    return Ordering(scores, ranks, reasons)


def hold_back(policy: Policy, batch: Batch, reasons: np.ndarray) -> list[np.ndarray]:
    """Flag what may not be shown now. Returns the columns that put it last; none if all may be shown."""
    windows = []
    if policy.cap is not None:
        windows.append((round(policy.cap_minutes * MINUTE), policy.cap, Reason.CAP))
    if policy.cooldown_minutes is not None:
        windows.append((round(policy.cooldown_minutes * MINUTE) - 1, 1, Reason.COOLDOWN))
    for window, limit, reason in sorted(windows):
        met = sweep.exposure(batch, batch.past.item, batch.candidates.item, window)
        reasons[met[:, _VIEWS] >= limit] |= reason.value
    if not np.count_nonzero(reasons):
        return []
    return [np.where(reasons, column, 0) for column in (met[:, _VIEWS], -met[:, _RESTED])]


def _order(batch: Batch, lists: np.ndarray, tiredness: list[np.ndarray], scores: np.ndarray) -> np.ndarray:
    leading = [-scores, *tiredness[::-1], lists]
    order = np.lexsort(leading)
    ranked = scores[order]
    if np.count_nonzero(ranked[1:] == ranked[:-1]):
        order = np.lexsort([batch.candidates.item, -batch.candidates.base_score, *leading])
    return order


def _kinds(policy: Policy, batch: Batch) -> np.ndarray:
    kinds = {"category": batch.candidates.category, **batch.candidates.groups}
    if policy.decay_by not in kinds:
        raise InputError(
            f"Cannot decay by '{policy.decay_by}': the candidates have no such group. "
            f"Name it with --group, or choose one of: {', '.join(kinds)}."
        )
    return kinds[policy.decay_by]


def _better_alike(kinds: np.ndarray, lists: np.ndarray, order: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """How many allowed items of the same kind come before each in its list."""
    rows = order[(allowed & (kinds != NO_KEY))[order]]
    rows = rows[np.lexsort((kinds[rows], lists[rows]))]
    runs = run_offsets(lists[rows], kinds[rows])
    repeats = np.zeros(len(kinds), np.int64)
    repeats[rows] = np.arange(len(rows)) - np.repeat(runs[:-1], np.diff(runs))
    return repeats


def _lowest(scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
    runs = run_offsets(starts)
    return np.repeat(np.minimum.reduceat(scores, runs[:-1]), np.diff(runs))
