"""Metrics as sums by user, which give intervals and paired tests with the user as the unit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.special import stdtr

from wearout.data.log import run_offsets
from wearout.metrics.ranking import list_metrics, log_losses, placements

RESAMPLES = 2000
BLOCKS = 1000
"""More users than this are dealt into this many random blocks, which are resampled in their place."""
FEWEST_USERS = 10
"""With fewer users, resampling them says too little for an interval."""


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval; None where the data cannot give one."""

    value: float | None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, eq=False)
class UserSums:
    """A metric whose value is `total.sum() / weight.sum()`, with one entry for each user."""

    total: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, offsets: np.ndarray, weights: np.ndarray | float = 1.0) -> "UserSums":
        """The weighted mean of the `values` that are not NaN. `offsets` delimit each user's."""
        known = ~np.isnan(values)
        sums = (
            np.add.reduceat(np.where(known, part, 0.0), offsets[:-1]) for part in (values * weights, weights)
        )
        return cls(*sums)

    @classmethod
    def mean(cls, runs: Sequence["UserSums"]) -> "UserSums":
        """The average of several runs on the same rows."""
        return (
            runs[0] if len(runs) == 1 else cls(np.mean([run.total for run in runs], axis=0), runs[0].weight)
        )

    def __sub__(self, other: "UserSums") -> "UserSums":
        return UserSums(self.total - other.total, self.weight)

    @cached_property
    def value(self) -> float | None:
        return float(self.total.sum() / self.weight.sum()) if self.weight.any() else None

    def estimate(self) -> Estimate:
        """The value, with a percentile interval from resampling users."""
        return estimates({"": self})[""]

    def p_value(self) -> float | None:
        """Of a difference: the two-sided paired t-test that it is 0, with each user as one cluster."""
        users, value = np.count_nonzero(self.weight), self.value
        if users < 2 or value is None:
            return None
        residuals = (self.total - value * self.weight) / self.weight.sum()
        error = np.sqrt(users / (users - 1) * np.square(residuals).sum())
        return float(2 * stdtr(users - 1, -abs(value) / error)) if error else float(value == 0)


def estimates(metrics: Mapping[str, UserSums]) -> dict[str, Estimate]:
    """Each one's `estimate`. Together, many cost about as much as one."""
    found = {name: Estimate(sums.value) for name, sums in metrics.items()}
    by_size = defaultdict[int, dict[str, list[np.ndarray]]](dict)
    for name, sums in metrics.items():
        if len(counted := np.flatnonzero(sums.weight > 0)) >= FEWEST_USERS:
            by_size[min(len(counted), BLOCKS)][name] = [
                _dealt(sums.total[counted]),
                _dealt(sums.weight[counted]),
            ]
    for size, blocks in by_size.items():
        drawn = np.concatenate(list(blocks.values())) @ _resamples(size).T
        ends = np.quantile(drawn[::2] / drawn[1::2], [0.025, 0.975], axis=1).T.tolist()
        for name, (low, high) in zip(blocks, ends, strict=True):
            found[name] = Estimate(found[name].value, low, high)
    return found


def _dealt(values: np.ndarray) -> np.ndarray:
    """The sum of each block. Users come in the order of their hashes, which is a random one."""
    if len(values) <= BLOCKS:
        return values
    rest = len(values) % BLOCKS
    sums = values[: len(values) - rest].reshape(-1, BLOCKS).sum(axis=0)
    sums[:rest] += values[len(values) - rest :]
    return sums


def list_sums(metrics: Mapping[str, np.ndarray], users: np.ndarray) -> dict[str, UserSums]:
    """Plain means of per-list metrics. `users` holds each list's user."""
    offsets = run_offsets(users)
    return {name: UserSums.of(values, offsets) for name, values in metrics.items()}


def row_sums(
    scores: np.ndarray, clicked: np.ndarray, users: np.ndarray, probability: np.ndarray | None = None
) -> dict[str, UserSums]:
    """`auc`, `gauc` and, given click probabilities, `log_loss`. `users` holds each row's user."""
    offsets = run_offsets(users)
    user_auc = list_metrics(scores, clicked, offsets, ())["list_auc"]
    sums = {
        "auc": UserSums.of(_auc_terms(scores, clicked), offsets),
        "gauc": UserSums.of(user_auc, np.arange(len(offsets)), np.diff(offsets)),
    }
    if probability is not None:
        sums["log_loss"] = UserSums.of(log_losses(probability, clicked), offsets)
    return sums


def _auc_terms(scores: np.ndarray, clicked: np.ndarray) -> np.ndarray:
    """A term for each row whose mean is the AUC, and varies as the AUC does (DeLong's components)."""
    placed = placements(scores, clicked)
    if not len(placed) or np.isnan(placed[0]):
        return placed
    value, rate = placed[clicked].mean(), clicked.mean()
    return value + (placed - value) / np.where(clicked, rate, 1 - rate)


@lru_cache(maxsize=8)
def _resamples(blocks: int) -> np.ndarray:
    """How often each block is drawn in each resample. The same for every model, so that they pair."""
    draws = np.random.default_rng(0).integers(blocks, size=(RESAMPLES, blocks))
    cells = draws + blocks * np.arange(RESAMPLES)[:, None]
    return np.bincount(cells.ravel(), minlength=draws.size).reshape(draws.shape).astype(np.float64)
