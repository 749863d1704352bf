"""What a network may read besides ids and times: items' embeddings, the surface and `base_score`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from wearout.errors import InputError
from wearout.features.batch import Candidates, ItemVectors
from wearout.features.encoding import ScoreRates
from wearout.rankers.base import Training
from wearout.rankers.position_bias import PositionBias

CONTENT_WIDTH = 64
"""Wider embeddings are projected at random to this width, which keeps high cosines nearly unchanged."""
_MOST_SURFACES = 16
_MOST_CALIBRATION_ROWS = 1_000_000
_ITEMS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class SideInputs:
    """Turns those columns into numbers, in the same way in training and in scoring. By default it reads none.

    An item's *content* is its embedding, centred, projected and scaled to length 1. A candidate's *context*
    is the log of its calibrated `base_score`, followed by a flag for each surface.
    """

    mean: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The mean embedding. Text models put all items close together, and centring spreads them out."""
    projection: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    """[embedding width, content width]."""
    base_score: ScoreRates | None = None
    surfaces: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The keys of the commonest surfaces. Any other surface sets no flag."""

    @classmethod
    def fit(cls, training: Training, *, content: bool, context: bool) -> Self:
        """Learn from the training rows those encodings that are asked for and that the log has columns for.

        A log of clicks alone gets content only, because its sampled negatives have no score and no surface.
        """
        log = training.log
        found: dict[str, Any] = {}
        if content and log.embeddings is not None:
            vectors, rng = log.embeddings.vectors, np.random.default_rng(0)
            width = vectors.shape[1]
            projection = np.eye(width) if width <= CONTENT_WIDTH else rng.normal(size=(width, CONTENT_WIDTH))
            found |= {"mean": vectors.mean(axis=0, dtype=np.float64), "projection": projection}
        if not log.has_non_clicks:
            return cls(**found)
        rows = np.flatnonzero(training.train)
        rows = rows[:: len(rows) // _MOST_CALIBRATION_ROWS + 1]
        if context and log.base_score is not None:
            expected = training.click_rate * PositionBias.fit(training).at(log, rows)
            found["base_score"] = ScoreRates.fit(log.base_score[rows], log.clicked[rows], expected)
        if context and "surface" in log.segments:
            surface = log.segments["surface"][rows]
            keys, counts = np.unique(surface.keys()[surface.codes >= 0], return_counts=True)
            found["surfaces"] = keys[np.argsort(-counts, kind="stable")[:_MOST_SURFACES]]
        return cls(**found)

    @property
    def columns(self) -> frozenset[str]:
        """The log's columns that it reads."""
        used = {
            "embedding": len(self.mean) > 0,
            "base_score": self.base_score is not None,
            "surface": len(self.surfaces) > 0,
        }
        return frozenset(name for name in used if used[name])

    def content(self, embeddings: ItemVectors | None, item_keys: np.ndarray) -> np.ndarray:
        """float32 [*item_keys.shape, content width]. It is zero for an item that has no embedding."""
        if embeddings is None or not len(self.mean):
            return np.zeros((*item_keys.shape, self.projection.shape[1]), np.float32)
        if (width := embeddings.vectors.shape[1]) != len(self.mean):
            raise InputError(
                f"The model was trained with embeddings of {len(self.mean)} numbers, and these have {width}. "
                "Use the same embeddings as in training, or train again."
            )
        rows, index = np.unique(embeddings.rows_of(item_keys.ravel()), return_inverse=True)
        content = np.zeros((len(rows), self.projection.shape[1]), np.float32)
        for first in range(np.count_nonzero(rows < 0), len(rows), _ITEMS_AT_ONCE):
            part = slice(first, first + _ITEMS_AT_ONCE)
            # In float64, so that the order in which BLAS adds does not show in the float32 result.
            projected = (embeddings.vectors[rows[part]] - self.mean) @ self.projection
            content[part] = projected / np.maximum(np.linalg.norm(projected, axis=1, keepdims=True), 1e-6)
        return content[index.reshape(item_keys.shape)]

    def context(self, candidates: Candidates) -> np.ndarray:
        """float32 [candidates, context width]. Column 0 is 0 for an average or a missing `base_score`."""
        if self.base_score is None and not len(self.surfaces):
            return np.empty((len(candidates), 0), np.float32)
        rates = (
            np.ones(len(candidates)) if self.base_score is None else self.base_score(candidates.base_score)
        )
        flags = candidates.labels("surface")[:, None] == self.surfaces
        return np.column_stack((np.log(rates), flags)).astype(np.float32)

    def save(self, path: Path) -> None:
        arrays = {"mean": self.mean, "projection": self.projection, "surfaces": self.surfaces}
        if self.base_score is not None:
            arrays["base_score"] = np.array([self.base_score.scores, self.base_score.rates])
        from safetensors.numpy import save

        path.write_bytes(save(arrays))

    @classmethod
    def load(cls, path: Path) -> Self:
        from safetensors.numpy import load_file

        arrays = load_file(path)
        base_score = (
            ScoreRates(*map(tuple, arrays["base_score"].tolist())) if "base_score" in arrays else None
        )
        return cls(arrays["mean"], arrays["projection"], base_score, arrays["surfaces"])


NO_SIDE_INPUTS = SideInputs()
