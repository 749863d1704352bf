"""What a network may read besides ids and times: items' embeddings, `base_score` and segments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.data.schema import SCHEMA, SIMILAR
from wearout.errors import InputError
from wearout.features.batch import Candidates, ItemVectors
from wearout.features.encoding import ScoreRates
from wearout.rankers.base import Training

CONTENT_WIDTH = 64
"""Wider embeddings are projected at random to this width, which keeps high cosines nearly unchanged."""
_MOST_LABELS = 16
_MOST_SAMPLED_ROWS = 1_000_000
_SEGMENT_PREFIX = "segment:"
_ITEMS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class SideInputs:
    """Turns those columns into numbers, in the same way in training and in scoring. By default it reads none.

    An item's *content* is its embedding, centred, projected and scaled to length 1. A candidate's *context*
    is its standardised `base_score`, followed by a flag for each common label of each segment.
    """

    mean: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The mean embedding. Text models put all items close together, and centring spreads them out."""
    projection: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    """[embedding width, content width]."""
    base_score: ScoreRates | None = None
    segments: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For `surface` and each `--by` column, the keys of its commonest labels. Any other sets no flag."""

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
        rows = rows[:: len(rows) // _MOST_SAMPLED_ROWS + 1]
        if context and log.base_score is not None:
            found["base_score"] = ScoreRates.standardising(log.base_score[rows])
        if context:
            commonest = {name: _commonest(log.segments[name][rows]) for name in usable_segments(log)}
            found["segments"] = {name: keys for name, keys in commonest.items() if len(keys)}
        return cls(**found)

    @property
    def columns(self) -> frozenset[str]:
        """The columns that it reads when scoring."""
        used = {"embedding": len(self.mean) > 0, "base_score": self.base_score is not None}
        return frozenset(name for name in used if used[name]).union(self.segments)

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
        if self.base_score is None and not self.segments:
            return np.empty((len(candidates), 0), np.float32)
        rates = (
            np.ones(len(candidates)) if self.base_score is None else self.base_score(candidates.base_score)
        )
        flags = [candidates.labels(name)[:, None] == self.segments[name] for name in sorted(self.segments)]
        return np.column_stack((np.log(rates), *flags)).astype(np.float32)

    def save(self, path: Path) -> None:
        arrays = {"mean": self.mean, "projection": self.projection}
        arrays |= {_SEGMENT_PREFIX + name: keys for name, keys in self.segments.items()}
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
        segments = {
            name.removeprefix(_SEGMENT_PREFIX): keys
            for name, keys in arrays.items()
            if name.startswith(_SEGMENT_PREFIX)
        }
        return cls(arrays["mean"], arrays["projection"], base_score, segments)


def usable_segments(log: Log) -> list[str]:
    """`surface`, and the `--by` columns that have no other role in the log."""
    taken = {*SCHEMA, *log.groups, *log.features, SIMILAR} - {"surface"}
    return [name for name in log.segments if name not in taken]


def _commonest(labels: Labels) -> np.ndarray:
    keys, counts = np.unique(labels.keys()[labels.codes >= 0], return_counts=True)
    return keys[np.argsort(-counts, kind="stable")[:_MOST_LABELS]]


NO_SIDE_INPUTS = SideInputs()
