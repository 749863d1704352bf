"""The clicks that a replay's slots would earn, under one set of assumptions about what a log cannot show.

    clicks = attention to the slot x the candidate's appeal x the user's fatigue with it

A logged item keeps the appeal that the click model gives it, wherever it moves. A stand-in's appeal is
extrapolated from how appeal falls down the logged slates: production's candidates are taken to be a sorted
sample of log-normal appeals.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from wearout.diagnosis.policy_search.candidates import candidate_depth
from wearout.diagnosis.policy_search.replay import Replayed, Replayer

_ASSUMED_SPREAD = 0.35
"""The standard deviation of the log of candidates' appeal, where no slate shows it."""
_FEWEST_CLICKS = 150
"""A surface with fewer clicks in slates of several items takes its spread from the other surfaces."""


@dataclass(frozen=True)
class Assumptions:
    """What the value of a replay depends on, besides the log. The defaults are the central guess."""

    fatigue: float = 1.0
    """A factor on the log of the click model's fatigue."""
    taste_in_position: float = 0.0
    """The share of the fall in clicks down a slate that is appeal unknown to the model, and not attention."""
    pool: float = 1.0
    """The number of candidates that production ranks, over the number that the replay has."""
    decline: float = 1.0
    """A factor on how fast appeal goes on falling past the end of the slate."""
    appeal: float = 1.0
    """A factor on every stand-in's appeal."""


class Valuation:
    """Values the replays of one `Replayer`.

    Args:
        replayer: Its slots are valued.
        logged: Its replay without rules.
        log_attention: The click model's log effect of each level of position; None if it has none.
        assumptions: The rest of what the values depend on.
        observed: Take logged items' appeal from their real clicks. That is noisier than the model's, but
            owes nothing to the users on whom rules were chosen.

    Attributes:
        measured: Whether the fall in appeal comes from the log's own slates.
    """

    def __init__(
        self,
        replayer: Replayer,
        logged: Replayed,
        log_attention: np.ndarray | None,
        assumptions: Assumptions,
        *,
        observed: bool = False,
    ):
        sample, slots, self._assumptions = replayer.sample, replayer.slots, assumptions
        sizes, surface = sample.slate_sizes[replayer.slates], replayer.surface
        starts = np.cumsum(sizes) - sizes
        self._sizes, self._starts, self._surface = np.repeat(sizes, sizes), np.repeat(starts, sizes), surface
        self._attention = np.ones(len(slots))
        if log_attention is not None:
            self._attention = np.exp((1 - assumptions.taste_in_position) * log_attention)[
                sample.position[slots]
            ]
        weight = self._attention * np.exp(assumptions.fatigue * logged.log_fatigue)
        appeal = sample.expected[slots] / weight
        self._appeal = sample.clicked[slots] / weight if observed else appeal

        # The quantile of the normal distribution at each rank.
        longest = sample.slate_lengths.max()
        pool = assumptions.pool * candidate_depth(longest) + 1
        ranks = np.arange(int(candidate_depth(max(longest, sizes.max()))))
        quantiles = -ndtri(np.minimum((ranks + 0.5) / pool, 1 - 0.5 / pool))
        rank = np.arange(len(slots)) - self._starts
        self._logged = logged
        self._pool = np.maximum(
            assumptions.pool * candidate_depth(sample.slate_lengths)[surface], self._sizes
        )
        spreads = np.full(len(sample.slate_lengths), np.nan)
        clicks = np.bincount(surface, sample.expected[slots] * (self._sizes > 1), len(spreads))
        for each in np.flatnonzero(clicks >= _FEWEST_CLICKS) if log_attention is not None else ():
            rows = surface == each
            spreads[each] = _spread(appeal[rows], rank[rows], self._sizes[rows], quantiles)
        self.measured = not np.isnan(spreads).all()
        spreads[np.isnan(spreads)] = spreads[clicks.argmax()] if self.measured else _ASSUMED_SPREAD

        by_rank = np.exp(spreads[:, None] * quantiles)
        levels = np.add.reduceat(appeal, starts) / np.add.reduceat(by_rank[surface, rank], starts)
        self._level = np.repeat(levels, sizes)
        # What production has not shown to a user before may appeal less than its rank says.
        unseen = replayer.is_first & (2 * rank >= self._sizes)
        fitted = self._level[unseen] @ by_rank[surface[unseen], rank[unseen]]
        self._level *= assumptions.appeal * np.clip(appeal[unseen].sum() / fitted if fitted else 1, 0.8, 1)
        at_end = by_rank[np.arange(len(spreads)), sample.slate_lengths - 1][:, None]
        self._by_rank = np.where(
            by_rank < at_end, at_end * (by_rank / at_end) ** assumptions.decline, by_rank
        )

    def within_pool(self, replayed: Replayed) -> Replayed:
        """The replay, with each slot as it was logged wherever production's candidates would have run out."""
        if self._assumptions.pool >= 1:
            return replayed
        ran_out = replayed.rank >= self._pool
        return replace(
            replayed,
            rank=np.where(ran_out, self._logged.rank, replayed.rank),
            log_fatigue=np.where(ran_out, self._logged.log_fatigue, replayed.log_fatigue),
        )

    def appeal(self, replayed: Replayed) -> np.ndarray:
        """The appeal of the candidate in each slot; 0 if the slot is empty."""
        rank = replayed.rank
        appeal = self._appeal.take(self._starts + rank, mode="clip")
        stand_ins = np.flatnonzero(rank >= self._sizes)
        appeal[stand_ins] = self._level[stand_ins] * self._by_rank[self._surface[stand_ins], rank[stand_ins]]
        appeal[rank < 0] = 0
        return appeal

    def replacement_quality(self, replayed: Replayed) -> float:
        """The mean appeal of the stand-ins that are shown, over that of the logged items that are held."""
        stands_in = replayed.rank >= self._sizes
        if not (stands_in.any() and self._appeal[replayed.held].any()):
            return 1.0
        return float(self.appeal(replayed)[stands_in].mean() / self._appeal[replayed.held].mean())

    def clicks(self, replayed: Replayed) -> np.ndarray:
        """Each slot's clicks."""
        return (
            self._attention * self.appeal(replayed) * np.exp(self._assumptions.fatigue * replayed.log_fatigue)
        )


def _spread(appeal: np.ndarray, rank: np.ndarray, size: np.ndarray, quantiles: np.ndarray) -> float:
    """The slope of the log of appeal on the quantile of the rank, within slates, by Poisson regression."""
    by_size = np.bincount(size - 1, appeal, len(quantiles))
    observed, slope = appeal @ quantiles[rank], _ASSUMED_SPREAD
    for _ in range(6):
        # The mean and variance of the quantile in a slate of each size, weighted by fitted appeal.
        weights = np.exp(slope * quantiles)
        mean, square = (np.cumsum(weights * quantiles**power) / np.cumsum(weights) for power in (1, 2))
        slope += (observed - by_size @ mean) / max(by_size @ (square - mean**2), 1e-12)
        slope = float(np.clip(slope, 0, 2))
    return slope
