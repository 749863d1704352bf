"""The score that the simple rules start from: the upstream recommender's, or else the item's click rate."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field

from wearout.features.batch import Batch
from wearout.features.encoding import ScoreRates
from wearout.rankers.base import Settings, Training


class UpstreamSettings(Settings):
    prior_clicks: float = Field(
        3, ge=0, description="The prior, in clicks, that shrinks an item's click rate towards the mean."
    )


@dataclass(frozen=True)
class Upstream:
    """Estimates a candidate's click probability, before any fatigue."""

    click_rate: float
    rates: ScoreRates | None
    """None if the log had no `base_score`."""
    prior_clicks: float = 0

    @classmethod
    def fit(cls, training: Training, settings: UpstreamSettings, weights: np.ndarray | float = 1.0) -> Self:
        """`weights` are the other effects on each training row's click rate, such as position and fatigue."""
        log, train, rate = training.log, training.train, training.click_rate
        if log.base_score is None:
            return cls(rate, None, settings.prior_clicks)
        expected = np.broadcast_to(weights / np.mean(weights) * rate, int(np.count_nonzero(train)))
        return cls(rate, ScoreRates.fit(log.base_score[train], log.clicked[train], expected))

    @property
    def inputs(self) -> frozenset[str]:
        return frozenset(() if self.rates is None else ["base_score"])

    def __call__(self, batch: Batch, retention: int) -> np.ndarray:
        """The estimate, from the calibrated `base_score`, or else from the item's clicks and impressions."""
        if self.rates is not None:
            return self.click_rate * self.rates(batch.candidates.base_score)
        counts = batch.item_rates(retention)
        clicks = counts.clicks.astype(np.float64) + self.prior_clicks
        expected = counts.views.astype(np.float64) * self.click_rate + self.prior_clicks
        return self.click_rate * np.divide(clicks, expected, out=np.ones(len(batch)), where=expected > 0)
