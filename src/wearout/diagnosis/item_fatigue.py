"""The items and categories that wear out fastest.

Each one's repeats are compared with its own first views in the same cells, and the result is shrunk towards
the usual rate. How far rests on how well two halves of the users agree, so noise alone makes no list.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.data.labels import NO_KEY
from wearout.data.log import Log
from wearout.diagnosis.click_model.item_periods import ItemPeriods
from wearout.diagnosis.click_model.model import Exposures
from wearout.diagnosis.click_model.poisson import Fit
from wearout.metrics.intervals import Estimate
from wearout.runtime.draws import signs
from wearout.runtime.partitions import Partitions
from wearout.runtime.sums import Keyed, Sparse

_LISTED = 10
_FEWEST_CLICKS = 5
"""That a member's repeats must be expected to get. With fewer, one ignored repeat could list it."""


@dataclass(frozen=True)
class Wear:
    name: str
    rate: Estimate
    """The click rate of its repeats relative to its first views, shrunk."""
    against_usual: float
    """That rate over the usual rate of repeats that come as often and as soon."""
    repeats: int


@dataclass(frozen=True)
class FastestWearing:
    """Each is empty unless its members measurably differ. One listed is a standard error under the usual."""

    items: tuple[Wear, ...] = ()
    categories: tuple[Wear, ...] = ()


def fastest_wearing(
    logs: Partitions[Log], exposures: Partitions[Exposures], cells: ItemPeriods, fit: Fit
) -> FastestWearing:
    """`logs` are asked only for the names of those that are listed."""
    count, multipliers = len(cells), fit.multipliers

    def repeats_by_cell(bucket: Exposures) -> Sparse:
        return Sparse(count, *np.unique(bucket.design.cell[bucket.previous >= 0], return_counts=True))

    repeats = exposures.reduce(repeats_by_cell).dense()
    repeated = np.flatnonzero(repeats)  # No other cell tells anything.

    def by_cell(bucket: Exposures) -> Sparse:
        design, level = bucket.design, bucket.design.effects[:, 0]
        half = design.by_user(signs(design.user_keys, 1)[:, 0] > 0)
        place = (design.effects[:, -1] - np.int64(design.levels)) * 4 + 2 * half + (level > 0)
        rates = design.fitted(multipliers)
        terms = (design.events, rates, rates * (multipliers[0] / multipliers[level]))
        sums = [np.bincount(place, term, 4 * len(design.cells)).reshape(-1, 2, 2) for term in terms]
        _, own, places = np.intersect1d(design.cells, repeated, assume_unique=True, return_indices=True)
        return Sparse(len(repeated), places, np.stack([each[own] for each in sums], dtype=np.float64, axis=1))

    clicks, expected, rested = exposures.reduce(by_cell).dense().swapaxes(0, 1)  # [cell, half, is a repeat]
    # Being a repeat, less the cell's mean of that: what is left for an item's own fatigue to explain.
    mean = expected[..., 1].sum(1) / np.maximum(expected.sum((1, 2)), 1e-300)
    centred = np.stack([-mean, 1 - mean], axis=1)[:, None]
    scores, information = ((clicks - expected) * centred).sum(2), (expected * centred**2).sum(2)
    terms = [*scores.T, *information.T, repeats[repeated], expected[..., 1].sum(1), rested[..., 1].sum(1)]
    item = cells.item(repeated)
    return FastestWearing(
        items=_fastest(logs, "item", cells.keys[item], terms),
        categories=_fastest(logs, "category", cells.category[item], terms),
    )


def _fastest(
    logs: Partitions[Log], column: str, owners: np.ndarray, terms: list[np.ndarray]
) -> tuple[Wear, ...]:
    """`owners` holds each cell's key in that column."""
    keys, member = np.unique(owners, return_inverse=True)
    sums = (np.bincount(member, term * (owners != NO_KEY)) for term in terms)
    one, other, one_weight, other_weight, repeats, expected, rested = sums
    information = one_weight + other_weight
    if information.sum() < 1:
        return ()
    noise = max(((one - other) ** 2).sum() / information.sum(), 0.5)
    damping = 1 / (1 + information / 50) ** 2  # Keeps a few large members from deciding for all.
    agreement, scale = (damping * one * other).sum(), (damping * one_weight * other_weight).sum()
    if agreement <= 2.5 * noise * np.sqrt((damping**2 * one_weight * other_weight).sum()) or not scale:
        return ()
    precision = information + noise * scale / agreement
    shift, margin = (one + other) / precision, 1.96 * np.sqrt(noise / precision)
    clear = np.flatnonzero((expected >= _FEWEST_CLICKS) & (shift < -margin / 2))
    places = clear[np.argsort(shift[clear], kind="stable")[:_LISTED]]
    names = _names(logs, column, keys[places])
    return tuple(
        Wear(
            name=names[keys[place]],
            rate=Estimate(*(float(np.exp(shift[place] + side * margin[place])) for side in (0, -1, 1))).times(
                float(expected[place] / rested[place])
            ),
            against_usual=float(np.exp(shift[place])),
            repeats=int(repeats[place]),
        )
        for place in places
    )


def _names(logs: Partitions[Log], column: str, keys: np.ndarray) -> dict[int, str]:
    def known(bucket: Log) -> Keyed:
        vocabulary = getattr(bucket, column).vocabulary
        codes = vocabulary.codes_of(keys)
        names = vocabulary.values.gather(codes[codes >= 0]).cast(pl.String)
        return Keyed(pl.DataFrame({"key": keys[codes >= 0], "name": names}), ("key",), ())

    return dict(logs.reduce(known).table.rows())
