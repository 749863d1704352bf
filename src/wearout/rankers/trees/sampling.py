"""Choosing the rows that trees are trained on: those that teach most, up to a limit."""

import numpy as np

from wearout.rankers.base import Training
from wearout.runtime.progress import notes

_NON_CLICKS_PER_CLICK, _FEWEST_NON_CLICKS = 5, 100_000
"""How many non-clicks a classifier samples. More would add training time but little accuracy."""


def sample_rows(training: Training, mask: np.ndarray, listwise: bool, limit: int) -> tuple[np.ndarray, float]:
    """A seeded sample of the masked rows that are worth training on, of about `limit` rows at most.

    Returns:
        The rows' indices, and the log odds by which the sample overstates the click rate.
    """
    log, rows, random = training.log, np.flatnonzero(mask), np.random.default_rng(training.seed)
    clicked = log.clicked[rows]
    if listwise:  # Whole slates. Only one with both a click and a non-click has a gradient.
        offsets = log.slate_offsets(rows)
        sizes, clicks = np.diff(offsets), np.add.reduceat(clicked, offsets[:-1], dtype=np.int64)
        useful = (clicks > 0) & (clicks < sizes)
        wanted = int(sizes[useful].sum())
        kept = np.repeat(useful & (random.random(len(sizes), np.float32) < limit / max(wanted, 1)), sizes)
        sampling_bias = 0.0
    else:
        click_count = int(np.count_nonzero(clicked))
        wanted = min(len(rows), click_count + max(_NON_CLICKS_PER_CLICK * click_count, _FEWEST_NON_CLICKS))
        # A click teaches more than a non-click, so clicks give way only beyond half of the limit.
        kept_clicks = min(click_count, max(limit - (wanted - click_count), limit // 2))
        of_clicks = kept_clicks / click_count if click_count else 1
        of_others = (min(wanted, limit) - kept_clicks) / (len(rows) - click_count) if not clicked.all() else 1
        chance = np.where(clicked, np.float32(of_clicks), np.float32(of_others))
        kept, sampling_bias = random.random(len(rows), np.float32) < chance, np.log(of_clicks / of_others)
    # Said once: not for every ranker, nor for a refit, which has no validation rows.
    if wanted > limit and training.validation.any() and sample_rows not in training.memo:
        notes.info("Trees learn from a seeded sample of about %s rows (max_rows).", f"{limit:,}")
        training.memo[sample_rows] = True
    return rows[kept], float(sampling_bias)
