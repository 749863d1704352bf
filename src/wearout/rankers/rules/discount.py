"""The `discount` ranker: impression discounting (after Lee, Lakshmanan, Tiwari and Shah, KDD 2014).

The score is the upstream score times a multiplier, which depends on the item's earlier impressions and on the
time since the last one. The multipliers come from the diagnosis's click model, so they do not mistake the low
click rate of frequent visitors for fatigue.
"""

from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from wearout.data.log import Log
from wearout.features import sweep
from wearout.features.batch import Batch
from wearout.rankers.base import Ranker, Training
from wearout.rankers.effects import training_diagnosis
from wearout.rankers.position_bias import PositionBias
from wearout.rankers.rules.upstream import Upstream, UpstreamSettings

if TYPE_CHECKING:
    from wearout.diagnosis.results import ItemFatigue

DISCOUNT_FILE = "discount.csv"


@dataclass(frozen=True)
class Multipliers:
    """The discount table, by earlier impressions (rows) and by minutes since the last one (columns)."""

    views: tuple[float, ...]
    """The fewest earlier impressions in each row. The first row is for an item that is new to the user."""
    minutes: tuple[float, ...]
    """The fewest minutes in each column."""
    table: tuple[tuple[float, ...], ...]

    @classmethod
    def of(cls, fatigue: "ItemFatigue") -> Self:
        """The table that a diagnosis fitted. It discounts nothing if the log could not tell."""
        from wearout.diagnosis.bins import GAPS, VIEWS

        if not (fatigue.multipliers and fatigue.pooled and fatigue.pooled.low is not None):
            return cls((0,), (0,), ((1,),))
        table = np.nan_to_num(np.array([(1,) * len(GAPS), *fatigue.multipliers], float), nan=1)
        return cls(VIEWS.starts, GAPS.starts, tuple(map(tuple, table.tolist())))

    def write(self, folder: Path) -> None:
        """Write `DISCOUNT_FILE`, with a row for each cell. A range excludes its end."""
        views, minutes = ([*pairwise((*map(int, starts), None))] for starts in (self.views, self.minutes))
        cells = [
            (*views_range, *minutes_range, multiplier)
            for views_range, row in zip(views, self.table, strict=True)
            for minutes_range, multiplier in zip(minutes, row, strict=True)
        ]
        schema = dict.fromkeys(("views_from", "views_to", "minutes_from", "minutes_to"), pl.Int64)
        table = pl.DataFrame(cells, {**schema, "multiplier": pl.Float64}, orient="row")
        table.write_csv(folder / DISCOUNT_FILE, float_precision=4)

    def __call__(self, batch: Batch, retention: int) -> np.ndarray:
        exposure = sweep.exposure(batch, batch.past.item, batch.candidates.item, retention)
        views, gap = (
            exposure[:, sweep.BASIC.index(name)] for name in ("views_before", "time_since_last_view")
        )
        rows = np.searchsorted(self.views, views, "right")
        columns = np.searchsorted(self.minutes, gap, "right")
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
        multipliers = Multipliers.of(training_diagnosis(training, settings.retention).item_fatigue)
        if training.log.base_score is None:
            return cls(settings, Upstream.fit(training, settings), multipliers)
        batch = training.history.own(training.train)
        position_bias = PositionBias.fit(training).at(training.log, np.flatnonzero(training.train))
        weights = position_bias * multipliers(batch, settings.retention)
        return cls(settings, Upstream.fit(training, settings, weights), multipliers)

    def score(self, batch: Batch) -> np.ndarray:
        parts = self.explain(batch)
        return parts["upstream"] * parts["multiplier"]

    def click_probability(self, scores: np.ndarray) -> np.ndarray:
        return np.minimum(scores, 1)

    def explain(self, batch: Batch) -> dict[str, np.ndarray]:
        retention = self.settings.retention
        return {"upstream": self.upstream(batch, retention), "multiplier": self.multipliers(batch, retention)}

    def feature_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        return self.explain(batch)

    def save(self, folder: Path) -> dict[str, Any]:
        self.multipliers.write(folder)
        return {"upstream": asdict(self.upstream), "multipliers": asdict(self.multipliers)}

    @classmethod
    def load(
        cls, folder: Path, settings: UpstreamSettings, inputs: frozenset[str], state: dict[str, Any]
    ) -> Self:
        upstream = TypeAdapter(Upstream).validate_python(state["upstream"])
        return cls(settings, upstream, TypeAdapter(Multipliers).validate_python(state["multipliers"]))
