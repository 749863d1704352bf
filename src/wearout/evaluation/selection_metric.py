"""The metric by which `auto` chooses on logged slates. It tells rankers apart with fewer clicks than MRR."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from wearout.metrics.users import UserSums


@dataclass(frozen=True, eq=False)
class SelectionMetric:
    """How far the clicked items' scores lie above the mean scores of their slates.

    Scores are first replaced by their normal quantiles, so their scale does not matter. Unlike a rank within
    the slate, this keeps how confident the ranker was.
    """

    leads: np.ndarray
    """Each row's quantile less its slate's mean, in standard deviations of these differences."""
    slate_offsets: np.ndarray
    user_offsets: np.ndarray
    weights: np.ndarray
    """Each click's weight; 0 for the other rows."""

    @classmethod
    def of(
        cls, scores: np.ndarray, slate_offsets: np.ndarray, user_offsets: np.ndarray, weights: np.ndarray
    ) -> Self:
        starts, sizes = slate_offsets[:-1], np.diff(slate_offsets)
        _, index, counts = np.unique(scores, return_inverse=True, return_counts=True)
        quantiles = ndtri((np.cumsum(counts) - counts / 2) / len(scores))[index]
        quantiles -= np.repeat(quantiles[starts], sizes)  # So that a slate of ties gives exact zeros.
        leads = quantiles - np.repeat(np.add.reduceat(quantiles, starts) / sizes, sizes)
        return cls(leads / (leads.std() or 1), slate_offsets, user_offsets, weights)

    @property
    def value(self) -> float | None:
        return UserSums.of(self.leads, self.user_offsets, self.weights).value

    def __sub__(self, other: Self) -> UserSums:
        """The paired difference, over the slates that the two rankers order differently.

        The other slates count as 0, so that being more confident of the same order earns nothing.
        """
        sizes = np.diff(self.slate_offsets)
        slate = np.repeat(np.arange(len(sizes)), sizes)
        order = np.lexsort((self.leads, slate))
        # In our order, two neighbours of one slate must rise, or tie, for both rankers alike.
        disagree = np.sign(np.diff(self.leads[order])) != np.sign(np.diff(other.leads[order]))
        differs = np.zeros(len(sizes), bool)
        differs[slate[1:][disagree & (slate[1:] == slate[:-1])]] = True
        return UserSums.of((self.leads - other.leads) * differs[slate], self.user_offsets, self.weights)
