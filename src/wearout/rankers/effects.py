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
_LEAST_ATTENTION = 0.05
"""Of the best slot's. A slot that hardly anyone looks at must not give its few clicks a huge weight."""


def findings(training: Training, retention: int) -> "DiagnosisResults":
    """The diagnosis of the rows to fit, shared by all rankers that ask."""
    from wearout.diagnosis.pipeline import examine
    from wearout.runtime.draws import sampled

    key = findings, retention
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
    """The click rate at each position, all else equal, over its mean in training."""

    starts: tuple[float, ...] = ()
    multipliers: tuple[float, ...] = (1.0,)
    """For the positions from each start on, and last for a missing one."""

    @classmethod
    def fit(cls, training: Training, retention: int) -> "PositionBias":
        if cls not in training.memo:
            position, found = training.log.position, cls()
            if position is not None and (bias := findings(training, retention).position_bias).starts:
                multipliers = np.maximum(bias.multipliers, _LEAST_ATTENTION * max(bias.multipliers))
                slots = position[training.train]
                mean = cls(bias.starts, (*multipliers, multipliers.mean()))(
                    slots[:: len(slots) // _ROWS + 1]
                ).mean()
                found = cls(bias.starts, (*(multipliers / mean).tolist(), 1.0))
            training.memo[cls] = found
        return training.memo[cls]

    @classmethod
    def found_in(cls, training: Training) -> "PositionBias | None":
        """What `fit` gave, if any ranker has asked."""
        return training.memo.get(cls)

    def __call__(self, position: np.ndarray) -> np.ndarray:
        places = np.maximum(np.searchsorted(self.starts, position, "right") - 1, 0)
        return np.array(self.multipliers)[np.where(np.isnan(position), -1, places)]
