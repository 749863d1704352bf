"""What the diagnosis of the training rows tells a ranker: position bias, the fatigue table and a cap."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wearout.rankers.base import Training
from wearout.runtime.progress import task

if TYPE_CHECKING:
    from wearout.diagnosis.results import DiagnosisResults

_ROWS = 1_500_000
"""A larger log is diagnosed on a sample of its users."""
_LOWEST_BIAS = 0.05
"""A floor, relative to the best position, so that a rarely seen position's clicks get no huge weight."""


def training_diagnosis(training: Training, retention: int) -> "DiagnosisResults":
    """The diagnosis of the training rows. It is computed once, and shared by all rankers."""
    from wearout.diagnosis.pipeline import examine
    from wearout.runtime.draws import sampled

    key = training_diagnosis, retention
    if key not in training.memo:
        log = training.log
        users = sampled(log.user.vocabulary.keys, _ROWS / np.count_nonzero(training.train))
        rows = (training.train | ~log.shown) & users[log.user.codes]
        with task("Diagnosing the training rows"):
            training.memo[key] = examine(
                log.take(rows if rows.any() else training.train), retention, raw_curves=False
            )
    return training.memo[key]


@dataclass(frozen=True)
class PositionBias:
    """The click rate at each position, other things being equal, relative to its mean in training."""

    starts: tuple[float, ...] = ()
    """The first position of each bin. Empty if no bias is known."""
    multipliers: tuple[float, ...] = (1.0,)
    """One for each bin, and then one for a missing position."""

    @classmethod
    def fit(cls, training: Training, retention: int) -> "PositionBias":
        """The bias in the training rows. It is estimated once, and shared by all rankers."""
        if cls not in training.memo:
            training.memo[cls] = cls._estimate(training, retention)
        return training.memo[cls]

    @classmethod
    def if_fitted(cls, training: Training) -> "PositionBias | None":
        """What `fit` returned, or None if no ranker has needed it."""
        return training.memo.get(cls)

    @classmethod
    def _estimate(cls, training: Training, retention: int) -> "PositionBias":
        if training.log.position is None:
            return cls()
        bias = training_diagnosis(training, retention).position_bias
        if not bias.starts:
            return cls()
        multipliers = np.maximum(bias.multipliers, _LOWEST_BIAS * max(bias.multipliers))
        unscaled = cls(bias.starts, (*multipliers, multipliers.mean()))
        positions = training.log.position[training.train]
        mean = unscaled(positions[:: len(positions) // _ROWS + 1]).mean()
        return cls(bias.starts, (*(multipliers / mean).tolist(), 1.0))

    def __call__(self, position: np.ndarray) -> np.ndarray:
        bins = np.maximum(np.searchsorted(self.starts, position, "right") - 1, 0)
        return np.array(self.multipliers)[np.where(np.isnan(position), -1, bins)]
