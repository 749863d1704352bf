"""Impression discounting (after Lee, Lakshmanan, Tiwari and Shah, KDD 2014).

The upstream score times a multiplier for the number of earlier views and the time since the last. The
multipliers are the diagnosis's adjusted ones, so they do not take frequent visitors' habits for fatigue.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from wearout.data.log import Log
from wearout.features import sweep
from wearout.features.batch import Batch
from wearout.rankers.base import Ranker, Training
from wearout.rankers.effects import PositionBias, findings
from wearout.rankers.rules.upstream import Upstream, UpstreamSettings


@dataclass(frozen=True)
class Multipliers:
    views: tuple[float, ...]
    """Where each row of the table starts. The first is for first views."""
    minutes: tuple[float, ...]
    """Where each column starts."""
    table: tuple[tuple[float, ...], ...]

    def __call__(self, batch: Batch, retention: int) -> np.ndarray:
        met = sweep.exposure(batch, batch.past.item, batch.candidates.item, retention)
        views, rested = (met[:, sweep.BASIC.index(name)] for name in ("views_before", "time_since_last_view"))
        rows = np.searchsorted(self.views, views, "right")
        columns = np.searchsorted(self.minutes, rested, "right")
        return np.array(self.table)[rows - 1, columns - 1]


class Discount(Ranker):
    name = "discount"
    settings_type = UpstreamSettings

    def __init__(self, settings: UpstreamSettings, upstream: Upstream, multipliers: Multipliers):
        super().__init__(settings, upstream.inputs)
        self.upstream, self.multipliers = upstream, multipliers

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return log.columns & {"base_score"}

    @classmethod
    def fit(cls, training: Training, settings: UpstreamSettings) -> Self:
        from wearout.diagnosis.bins import GAPS, VIEWS

        fatigue = findings(training, settings.retention).item_fatigue
        multipliers = Multipliers((0,), (0,), ((1,),))
        if fatigue.multipliers and fatigue.pooled and fatigue.pooled.low is not None:
            table = np.nan_to_num(np.array([(1,) * len(GAPS), *fatigue.multipliers], float), nan=1)
            multipliers = Multipliers(VIEWS.starts, GAPS.starts, tuple(map(tuple, table.tolist())))
        if training.log.base_score is None:
            return cls(settings, Upstream.fit(training, settings), multipliers)
        batch = training.history.own(training.train)
        attention = PositionBias.fit(training, settings.retention)(batch.candidates.position)
        weights = attention * multipliers(batch, settings.retention)
        return cls(settings, Upstream.fit(training, settings, weights), multipliers)

    def score(self, batch: Batch) -> np.ndarray:
        parts = self.explain(batch)
        return parts["upstream"] * parts["multiplier"]

    def click_probability(self, scores: np.ndarray) -> np.ndarray:
        return np.minimum(scores, 1)

    def explain(self, batch: Batch) -> dict[str, np.ndarray]:
        retention = self.settings.retention
        return {"upstream": self.upstream(batch, retention), "multiplier": self.multipliers(batch, retention)}

    def save(self, folder: Path) -> dict[str, Any]:
        return {"upstream": asdict(self.upstream), "multipliers": asdict(self.multipliers)}

    @classmethod
    def load(
        cls, folder: Path, settings: UpstreamSettings, inputs: frozenset[str], state: dict[str, Any]
    ) -> Self:
        upstream = TypeAdapter(Upstream).validate_python(state["upstream"])
        return cls(settings, upstream, TypeAdapter(Multipliers).validate_python(state["multipliers"]))
