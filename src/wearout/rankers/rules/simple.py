"""The simplest baselines: `logged`, `upstream`, `popular` and `ctr`."""

from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from wearout.data.log import Log
from wearout.errors import InputError
from wearout.features.batch import Batch
from wearout.rankers.base import Ranker, Settings, Training


class ByColumn(Ranker):
    """The order of one of the candidates' own columns. Rows without a value come last."""

    column: ClassVar[str]
    sign: ClassVar[int]

    def __init__(self, settings: Settings):
        super().__init__(settings, frozenset({self.column}))

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return log.columns & {cls.column}

    @classmethod
    def check(cls, log: Log) -> None:
        super().check(log)
        if cls.column not in log.columns:
            raise InputError(
                f"'{cls.name}' needs a '{cls.column}' column. Name yours with --column {cls.column}=NAME."
            )

    @classmethod
    def fit(cls, training: Training, settings: Settings) -> Self:
        return cls(settings)

    @property
    def candidate_inputs(self) -> frozenset[str]:
        return self.inputs

    @property
    def essential_inputs(self) -> frozenset[str]:
        return self.inputs

    @property
    def history_inputs(self) -> frozenset[str]:
        return frozenset()

    def score(self, batch: Batch) -> np.ndarray:
        return np.nan_to_num(self.sign * getattr(batch.candidates, self.column).astype(np.float64), nan=-1e9)

    def save(self, folder: Path) -> dict[str, Any]:
        return {}

    @classmethod
    def load(cls, folder: Path, settings: Settings, inputs: frozenset[str], state: dict[str, Any]) -> Self:
        return cls(settings)


class Logged(ByColumn):
    """The order in which the slate was shown."""

    name, column, sign = "logged", "position", -1


class BaseScore(ByColumn):
    """The upstream recommender's own order, for policies without a model."""

    name, column, sign = "upstream", "base_score", 1

    @property
    def essential_inputs(self) -> frozenset[str]:
        # `auto` may choose this ranker, and a missing input must not stop a feed that serves a trained model.
        return self.inputs if self.trained_until is None else frozenset()


class Popular(Ranker):
    """The item's earlier clicks, over all users."""

    name = "popular"
    personalised = False
    needs_non_clicks = False

    def __init__(self, settings: Settings, clicks_only: bool):
        super().__init__(settings)
        self._clicks_only = clicks_only

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return frozenset()

    @classmethod
    def fit(cls, training: Training, settings: Settings) -> Self:
        return cls(settings, not training.log.has_non_clicks)

    @property
    def clicks_only(self) -> bool:
        return self._clicks_only

    def score(self, batch: Batch) -> np.ndarray:
        return batch.item_rates(self.settings.retention).clicks.astype(np.float64)

    def save(self, folder: Path) -> dict[str, Any]:
        return {"clicks_only": self._clicks_only}

    @classmethod
    def load(cls, folder: Path, settings: Settings, inputs: frozenset[str], state: dict[str, Any]) -> Self:
        return cls(settings, bool(state["clicks_only"]))


class Ctr(Ranker):
    """The item's click rate so far, over all users. An item not shown yet gets the training mean."""

    name = "ctr"
    personalised = False

    def __init__(self, settings: Settings, mean: float):
        super().__init__(settings)
        self.mean = mean

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return frozenset()

    @classmethod
    def fit(cls, training: Training, settings: Settings) -> Self:
        return cls(settings, training.click_rate)

    def score(self, batch: Batch) -> np.ndarray:
        ctr = batch.item_rates(self.settings.retention).ctr()
        return np.where(np.isnan(ctr), np.float64(self.mean), ctr)

    def click_probability(self, scores: np.ndarray) -> np.ndarray:
        return np.minimum(scores, 1)

    def save(self, folder: Path) -> dict[str, Any]:
        return {"mean": self.mean}

    @classmethod
    def load(cls, folder: Path, settings: Settings, inputs: frozenset[str], state: dict[str, Any]) -> Self:
        return cls(settings, float(state["mean"]))
