"""How sessions respond to fatigue: whether users ask for another slate less often after a tiresome one."""

from dataclasses import dataclass

import numpy as np

from wearout.data.log import MINUTE
from wearout.diagnosis.policy_search.sample import ReplaySample
from wearout.features.sweep import SESSION_GAP

_DEEPEST, _USER_BINS = 8, 4


@dataclass(frozen=True)
class SessionResponse:
    """The relative rise in a session's slates for a rise of 1 in the log of their freshness.

    A slate's freshness is its clicks over those that it would have without fatigue. The figure is an
    association, among slates equally deep in the sessions of users with similar habits.
    """

    elasticity: float = 0.0
    error: float = 0.0
    """Its standard error."""

    @classmethod
    def of(cls, sample: ReplaySample, slates: np.ndarray, log_freshness: np.ndarray) -> "SessionResponse":
        """Estimate it from the logged freshness of some replayed slates."""
        segments = sample.plan.segments
        pages = np.flatnonzero((segments.visited & ~segments.triggered)[sample.slate_surface])
        if sample.plan.clock_tick > MINUTE or len(pages) < 2:
            return cls()
        user, time = sample.slate_user[pages], sample.slate_time[pages]
        goes_on = np.append((user[1:] == user[:-1]) & (np.diff(time) <= SESSION_GAP * MINUTE), False)
        begins = np.append(True, ~goes_on[:-1])
        depth = np.arange(len(pages)) - np.flatnonzero(begins)[np.cumsum(begins) - 1]

        # Habits come from before the replayed time, so that they do not depend on what is being explained.
        earlier = time < sample.start
        seen, went_on = (np.bincount(user, earlier * weight, sample.users) for weight in (1.0, goes_on))
        habits = seen - went_on, (went_on + 5 * goes_on.mean()) / (seen + 5)
        stratum = np.minimum(depth, _DEEPEST)
        for habit in habits:
            cuts = np.quantile(habit[user], np.arange(1, _USER_BINS) / _USER_BINS)
            stratum = stratum * _USER_BINS + np.searchsorted(cuts, habit[user])

        _, at, given = np.intersect1d(pages, slates, assume_unique=True, return_indices=True)
        stratum, sizes = stratum[at], np.bincount(stratum[at])
        x, y = (
            values - np.bincount(stratum, values)[stratum] / sizes[stratum]
            for values in (log_freshness[given], goes_on[at].astype(np.float64))
        )
        if not x @ x > 0 or goes_on[at].all():
            return cls()
        slope = x @ y / (x @ x)
        error = np.sqrt(np.sum(np.bincount(user[at], x * (y - slope * x)) ** 2)) / (x @ x)
        stops = 1 - goes_on[at].mean()
        # A slope that chance could give is shrunk towards 0.
        shrunk = max(slope, 0) ** 3 / max(slope**2 + error**2, 1e-300)
        return cls(float(min(shrunk / stops, 1)), float(min(error / stops, 0.5)))
