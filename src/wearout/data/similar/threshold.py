"""Choosing, from a catalogue's embeddings, how similar two items must be to count as near-duplicates.

No fixed cosine suits every model: unrelated texts score 0.1 under one and 0.8 under another, and in few
dimensions every item has a neighbour at 0.99 by chance. So a pair must be much closer than is usual in this
catalogue, and closer than chance would put it. Throughout, a *distance* is one minus the cosine.
"""

import numpy as np

from wearout.data.similar.neighbours import exact_neighbours

SMALL_CATALOGUE_THRESHOLD = 0.95
"""The threshold for a catalogue that is too small to show what is usual."""

_FEWEST_ITEMS = 30
_SAMPLE_ITEMS = 1000
_SCALES = ((10, 0.25), (40, 0.1))
"""Pairs of: the rank of the neighbour that is taken to be no duplicate, and the greatest distance allowed, as
a share of that between random items. The second finds stories with dozens of copies, if they are very close.
"""
_SHARE_OF_USUAL_DISTANCE = 0.5
_FALSE_DISCOVERY_RATE = 0.01
_FALSE_ITEMS_WITHOUT_DUPLICATES = 0.002


def choose_threshold(vectors: np.ndarray, nearest: np.ndarray) -> float:
    """The least cosine of two near-duplicates.

    Args:
        vectors: Distinct unit vectors, in an order that has nothing to do with their content.
        nearest: Each one's similarity to its nearest neighbour.
    """
    if len(vectors) < _FEWEST_ITEMS:
        return SMALL_CATALOGUE_THRESHOLD
    sample = np.arange(0, len(vectors), len(vectors) // _SAMPLE_ITEMS + 1)
    distances = np.maximum(1 - exact_neighbours(vectors, sample, _SCALES[-1][0]).similarity, 1e-9)
    random_distance = 1 - np.square(vectors.mean(axis=0, dtype=np.float64)).sum()
    observed = np.sort(1 - nearest)
    widest = max(
        _widest_distance(distances[:, :rank], observed, share * random_distance)
        for rank, share in _SCALES
        if 2 * rank < len(vectors)
    )
    return rounded_threshold(widest)


def rounded_threshold(distance: float) -> float:
    """The cosine for a distance, which is rounded to two significant digits."""
    return round(1 - float(f"{max(distance, 1e-6):.2g}"), 7)


def _widest_distance(distances: np.ndarray, observed: np.ndarray, limit: float) -> float:
    """The greatest distance within which chance explains almost none of the items that have a neighbour.

    Among unrelated items, the number of neighbours within a distance grows as a power of it. That power is
    estimated from how the farther neighbours are spaced, and each item's count is extrapolated inwards.

    Args:
        distances: For a sample of the items, the distances of their nearest neighbours, ascending.
        observed: Every item's distance to its nearest neighbour, ascending.
        limit: The greatest distance to consider.
    """
    rank, farthest = distances.shape[1], distances[:, -1]
    near = _SHARE_OF_USUAL_DISTANCE * float(np.quantile(farthest, 0.8))
    # An item whose farthest neighbour is near lies in a large cluster, and says nothing about chance.
    ordinary = distances[farthest > near]
    ranks = np.arange(rank // 2, rank)
    inner, outer = ordinary[:, ranks - 1], ordinary[:, ranks]
    spacings = (ranks * np.log(outer / inner))[inner > near]  # Exponential, with a mean of 1 / power.
    if not len(spacings):
        return 0
    power = np.log(2) / max(float(np.median(spacings)), 1e-3)

    tried = min(limit, near) * np.geomspace(1, 1e-4, 200)
    expected_neighbours = rank * (tried[:, None] / ordinary[:, -1]) ** power
    by_chance = len(observed) * -np.expm1(-expected_neighbours).mean(axis=1)
    # The first pair does not count towards the allowance, or it would vouch for itself.
    found = np.maximum(observed.searchsorted(tried, "right") - 2, 0)
    allowed = _FALSE_DISCOVERY_RATE * found + _FALSE_ITEMS_WITHOUT_DUPLICATES
    return float(tried[by_chance <= allowed].max(initial=0))
