"""What the diagnosis of the training rows tells the rules: the fatigue table and a cap."""

from typing import TYPE_CHECKING

import numpy as np

from wearout.rankers.base import Training
from wearout.runtime.progress import task

if TYPE_CHECKING:
    from wearout.diagnosis.results import DiagnosisResults

_ROWS = 1_500_000
"""A larger log is diagnosed on a sample of its users."""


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
                log.take(rows if rows.any() else training.train), retention, raw_curves=False, brief=True
            )
    return training.memo[key]
