"""For logs with only clicks: the k-core filter, and negatives drawn in place of ignored items."""

from typing import get_args

import numpy as np

from wearout.data.log import Log
from wearout.data.samplers import Sampler
from wearout.errors import InputError

_REDRAWS = 8


def k_core(log: Log, k: int) -> Log:
    """The largest part of a log in which every user and every item has at least `k` rows."""
    rows = np.arange(len(log))
    while True:
        user, item = log.user.codes[rows], log.item.codes[rows]
        keep = (np.bincount(user)[user] >= k) & (np.bincount(item)[item] >= k)
        if keep.all():
            break
        rows = rows[keep]
    if len(log) and not len(rows):
        raise InputError(
            f"No rows are left once every user and item needs {k} of them. Choose a smaller core."
        )
    return log.take(rows)


def item_rows(log: Log) -> np.ndarray:
    """For each item code, the row that describes the item now: its newest, or -1 if it has none."""
    newest = np.full(len(log.item.vocabulary), np.iinfo(np.int64).min)
    np.maximum.at(newest, log.item.codes, log.time)
    rows = np.full(len(newest), -1)
    latest = np.flatnonzero(log.time == newest[log.item.codes])
    np.maximum.at(rows, log.item.codes[latest], latest)
    return rows


def draw_others(pool: np.ndarray, positive: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """[positives, count] items from `pool`, with replacement, redrawn a few times if the positive comes up.

    A pool that holds little else can still give the positive, so callers must check.
    """
    drawn = pool[rng.integers(len(pool), size=(len(positive), count))]
    row, column = np.nonzero(drawn == positive[:, None])
    for _ in range(_REDRAWS):
        if not len(row):
            break
        drawn[row, column] = pool[rng.integers(len(pool), size=len(row))]
        again = drawn[row, column] == positive[row]
        row, column = row[again], column[again]
    return drawn


def sample_negatives(log: Log, rows: np.ndarray, count: int, sampler: Sampler, seed: int) -> np.ndarray:
    """Item codes [rows, count], drawn with replacement, none of them the row's own item.

    A user who has met every item gets negatives from among those, even from an `unseen-` sampler.
    """
    if sampler not in get_args(Sampler):
        raise InputError(f"There is no sampler '{sampler}'. Choose from: {', '.join(get_args(Sampler))}.")
    weights = np.bincount(log.item.codes, minlength=len(log.item.vocabulary))
    if sampler.endswith("uniform"):
        weights = np.minimum(weights, 1)
    if len(rows) and np.count_nonzero(weights) < 2:
        raise InputError("The log has only one item, so there is nothing to rank it against.")
    # Inverse transform sampling: each item has a stretch of a line, as long as its weight. A draw is a point
    # on the line with the excluded items' stretches cut out, so no draw has to be repeated.
    ends = np.cumsum(weights)
    chance = np.random.default_rng(seed).random((len(rows), count))
    own = log.item.codes[rows]
    points = (chance * (weights.sum() - weights[own])[:, None]).astype(np.int64)
    points += (points >= (ends - weights)[own, None]) * weights[own, None]
    if sampler.startswith("unseen"):
        _avoid_seen(log, rows, weights, chance, points)
    return np.repeat(np.arange(len(weights), dtype=np.int32), weights)[points]


def _avoid_seen(
    log: Log, rows: np.ndarray, weights: np.ndarray, chance: np.ndarray, points: np.ndarray
) -> None:
    starts, total = np.cumsum(weights) - weights, weights.sum()
    offsets = log.user_offsets
    bounds = np.searchsorted(rows, offsets)
    for user in np.flatnonzero(np.diff(bounds)):
        seen = np.unique(log.item.codes[offsets[user] : offsets[user + 1]])
        cut = np.append(0, np.cumsum(weights[seen]))
        if cut[-1] < total:
            span = slice(bounds[user], bounds[user + 1])
            left = (chance[span] * (total - cut[-1])).astype(np.int64)
            points[span] = left + cut[np.searchsorted(starts[seen] - cut[:-1], left, "right")]
