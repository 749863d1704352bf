"""Telling rankers apart on shown lists, with fewer clicks than ranks within a list need."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from wearout.metrics.users import UserSums


@dataclass(frozen=True, eq=False)
class Standing:
    """How far the clicked items' scores stand above the mean of their lists.

    Scores first become normal quantiles, so their scale is no matter. Unlike a rank, this keeps how sure the
    ranker was.
    """

    leads: np.ndarray
    """Each row's, in standard deviations of them all."""
    lists: np.ndarray
    """Offsets; so is `users`."""
    users: np.ndarray
    weights: np.ndarray
    """Each click's; 0 for the other rows."""

    @classmethod
    def of(cls, scores: np.ndarray, lists: np.ndarray, users: np.ndarray, weights: np.ndarray) -> Self:
        _, tie, tied = np.unique(scores, return_inverse=True, return_counts=True)
        quantiles, sizes = ndtri((np.cumsum(tied) - tied / 2) / len(scores))[tie], np.diff(lists)
        quantiles -= np.repeat(quantiles[lists[:-1]], sizes)  # So that a list of ties gives exact zeros.
        leads = quantiles - np.repeat(np.add.reduceat(quantiles, lists[:-1]) / sizes, sizes)
        return cls(leads / (leads.std() or 1), lists, users, weights)

    @property
    def value(self) -> float | None:
        return UserSums.of(self.leads, self.users, self.weights).value

    def __sub__(self, other: Self) -> UserSums:
        """Being surer of the same order earns nothing: only lists that the two order differently count."""
        owner = np.repeat(np.arange(len(self.lists) - 1), np.diff(self.lists))
        order = np.lexsort((self.leads, owner))
        ours, theirs = (np.sign(np.diff(each.leads[order])) for each in (self, other))
        disputed = np.zeros(len(self.lists) - 1, bool)
        disputed[owner[1:][(ours != theirs) & (owner[1:] == owner[:-1])]] = True
        return UserSums.of((self.leads - other.leads) * disputed[owner], self.users, self.weights)
