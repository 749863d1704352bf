"""The `fusion` ranker: `far-plus` with FRec's score and fatigue as two more features.

FRec learns from the older training rows and the trees from the newer ones. So the trees see FRec's outputs
only for rows that FRec was not trained on, as will be the case in production.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from pydantic import Field

from wearout.data.log import Log
from wearout.data.splits import newest_rows
from wearout.errors import NEURAL_MODULES, require_extra
from wearout.features.batch import Batch
from wearout.features.encoding import Context
from wearout.rankers.base import Training
from wearout.rankers.bundle import load_ranker, write_ranker
from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings
from wearout.rankers.trees.far_plus import FarPlus, FarPlusEncoder, FarPlusSettings

_NETWORK = "network"


class FusionSettings(FarPlusSettings):
    network_share: float = Field(
        0.5, gt=0, lt=1, description="The oldest share of the training rows, for FRec."
    )
    epochs: int = Field(3, ge=1, description="The most passes that FRec makes.")
    history_length: int = Field(100, ge=1, le=2000, description="The most events in FRec's history.")


class FusionRanker(FarPlus):
    name = "fusion"
    settings_type = FusionSettings
    monotone_features = FarPlus.monotone_features | {"frec_odds"}
    settings: FusionSettings
    network: Frec
    network_end: int
    """The network was trained on rows before this time, and the trees on the rest."""

    @classmethod
    def check(cls, log: Log) -> None:
        super().check(log)
        require_extra("neural", "Training 'fusion'", *NEURAL_MODULES)

    @classmethod
    def prepare(
        cls, training: Training, settings: FarPlusSettings, context: Context
    ) -> tuple[FarPlusEncoder, frozenset[str]]:
        encoder, inputs = super().prepare(training, settings, context)
        added = ("frec_odds", "frec_fatigue") if settings.fatigue else ("frec_odds",)
        features = encoder.features + added
        terms = {"frec_odds": 1e-9, **encoder.terms}
        return replace(encoder, features=features, terms=terms, weights=(0.0, *encoder.weights)), inputs

    @classmethod
    def fit(cls, training: Training, settings: FusionSettings) -> Self:  # type: ignore[override]
        ranker, log = cls._untrained(training, settings), training.log
        fitted = log.take(training.train)
        newer = fitted.time[newest_rows(fitted, 1 - settings.network_share)]
        ranker.network_end = int(newer.min(initial=fitted.time.max() + 1))
        older = log.take((log.time < ranker.network_end) & ~training.validation)
        last = newest_rows(older, 0.1)
        network_training = replace(
            training, log=older, train=older.shown & ~last, validation=older.shown & last
        )
        shared = settings.model_dump(include={"retention_days", "epochs", "history_length"})
        shared["history"] = "shown" if settings.fatigue else "clicks"
        ranker.network = Frec.fit(network_training, FrecSettings(**shared))
        ranker._train(training, settings.trees)
        return ranker

    def refit(self, training: Training) -> Self:
        """Keep the network, and train as many trees as before on all the rows that it has not seen."""
        whole = training.without_validation()
        ranker = self._untrained(whole, self.settings)
        ranker.network, ranker.network_end = self.network, self.network_end
        ranker._train(whole, len(self.forest))
        return ranker

    def save(self, folder: Path) -> dict[str, Any]:
        write_ranker(self.network, folder / _NETWORK)
        return super().save(folder) | {"network_end": self.network_end}

    @classmethod
    def load(cls, folder: Path, settings: Any, inputs: frozenset[str], state: dict[str, Any]) -> Self:
        ranker, network = super().load(folder, settings, inputs, state), load_ranker(folder / _NETWORK)
        if network.name != Frec.name:
            raise ValueError(f"{_NETWORK} is not a '{Frec.name}' model")
        ranker.network, ranker.network_end = cast(Frec, network), int(state["network_end"])
        return ranker

    def _train(self, training: Training, most_trees: int) -> None:
        unseen = training.train & (training.log.time >= self.network_end)
        super()._train(training.sharing(train=unseen), most_trees)

    def _measure(self, batch: Batch) -> Mapping[str, np.ndarray]:
        if not len(batch):
            return {name: np.empty(0) for name in self.encoder.features}
        outputs = self.network.scorer.outputs(batch)
        # Rounded, so that the outputs' last digits, which vary with the batch, seldom cross a threshold.
        score, fatigue = (
            np.round(outputs[name].astype(np.float64) * 64) / 64 for name in ("score", "fatigue")
        )
        return {
            **super()._measure(batch),
            "frec_odds": np.exp(np.clip(score, -20, 20)),
            "frec_fatigue": fatigue,
        }
