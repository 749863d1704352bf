"""Features as a tree model takes them, with the parts that are fixed in training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from wearout.data.labels import Labels
from wearout.data.log import NEVER, Log
from wearout.features.batch import Batch

_LONG_AGO = 1e9
_FEWEST_ROWS = 50
_MOST_LABELS = 250
_PRIOR_CLICKS = 5

GIVEN = "feature:"
"""Starts the name of a feature that is one of the user's own columns."""


@dataclass(frozen=True)
class LabelRates:
    """Turns labels into their click rates in training, over the mean, so that one threshold can part them.

    A rare, unseen or missing label has 1.
    """

    keys: tuple[int, ...] = ()
    """Ascending."""
    rates: tuple[float, ...] = ()

    @classmethod
    def fit(cls, labels: Labels | None, clicked: np.ndarray, rows: np.ndarray) -> Self:
        if labels is None or not rows.any():
            return cls()
        codes, clicked = labels.codes[rows] + 1, clicked[rows]
        views = np.bincount(codes)
        clicks = np.bincount(codes[clicked], minlength=len(views))[1:]
        common = np.argsort(-views[1:], kind="stable")[:_MOST_LABELS]
        common = np.sort(common[views[1:][common] >= _FEWEST_ROWS])
        rates = (clicks[common] + _PRIOR_CLICKS) / (views[1:][common] * clicked.mean() + _PRIOR_CLICKS)
        return cls(tuple(labels.vocabulary.keys[common].tolist()), tuple(rates.tolist()))

    def __post_init__(self) -> None:
        if len(self.rates) != len(self.keys):
            raise ValueError("every label needs one rate")

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        known, rates = self._arrays
        found = known[:-1].searchsorted(keys)
        return np.where(known[found] == keys, rates[found], rates[-1])

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array((*self.keys, 0), np.int64), np.array((*self.rates, 1), np.float32)


Given = Mapping[str, LabelRates | None]
"""The `--feature` columns, each with the rates of its labels, or None if it holds numbers."""


def fit_given(log: Log, rows: np.ndarray) -> Given:
    """From the masked `rows`."""
    return {
        name: LabelRates.fit(column, log.clicked, rows) if isinstance(column, Labels) else None
        for name, column in log.features.items()
    }


@dataclass(frozen=True)
class ScoreRates:
    """Turns an upstream score, on any scale, into a click rate over the mean. Its order is kept."""

    scores: tuple[float, ...] = (0.0,)
    rates: tuple[float, ...] = (1.0,)

    @classmethod
    def fit(cls, scores: np.ndarray, clicked: np.ndarray, expected: np.ndarray) -> Self:
        """`expected` is each row's chance of a click, were its score unknown."""
        from scipy.optimize import isotonic_regression

        known = ~np.isnan(scores)
        scores, clicked, expected = scores[known].astype(np.float64), clicked[known], expected[known]
        if not len(scores) or not np.ptp(scores):
            return cls()
        count = int(np.clip(clicked.sum() // 200, 2, 40))
        edges = np.unique(np.quantile(scores, np.arange(count) / count, method="lower"))
        bins = edges.searchsorted(scores, "right") - 1
        middles, weights = np.bincount(bins, scores) / np.bincount(bins), np.bincount(bins, expected) + 1
        rates = isotonic_regression((np.bincount(bins, clicked) + 1) / weights, weights=weights).x
        return cls(tuple(middles.tolist()), tuple(rates.tolist()))

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """float64; 1 for NaN. A slight slope keeps scores apart where the rates are level."""
        scale = self.scores[-1] - self.scores[0] or 1.0
        slope = 1 + 0.01 * np.arctan((scores.astype(np.float64) - self.scores[0]) / scale)
        return np.where(np.isnan(scores), 1, np.interp(scores, self.scores, self.rates) * slope)


@dataclass(frozen=True)
class Context:
    """What FAR's context features need from training."""

    click_rate: float
    click_thresholds: tuple[int, int]
    """The fewest `user_clicks_before` of a medium and of a heavy user."""
    categories: LabelRates
    genders: LabelRates
    uses_published: bool
    """If it was not there in training, `item_age` must go on counting from the first showing."""

    @classmethod
    def fit(cls, log: Log, rows: np.ndarray, click_thresholds: tuple[int, int]) -> Self:
        """From the masked `rows`."""
        rates = [LabelRates.fit(labels, log.clicked, rows) for labels in (log.category, log.gender)]
        return cls(
            float(log.clicked[rows].mean()), click_thresholds, rates[0], rates[1], log.published is not None
        )

    def as_in_training(self, batch: Batch) -> Batch:
        if self.uses_published or batch.candidates.published.min(initial=NEVER) == NEVER:
            return batch
        return replace(batch, candidates=batch.candidates.without("published"))

    def columns(self, batch: Batch, user_clicks: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "user_category": np.searchsorted(self.click_thresholds, user_clicks, "right"),
            "gender": self.genders(batch.candidates.gender),
            "item_topic_category": self.categories(batch.candidates.category),
        }

    def stand_ins(self, names: Sequence[str]) -> np.ndarray:
        """What each feature is when missing. LightGBM would read NaN as 0, "just now", where it met none."""

        def stand_in(name: str) -> float:
            if name.startswith(GIVEN):
                return -3e38
            if "time_since" in name or name.endswith("_position"):
                return _LONG_AGO
            return self.click_rate if name == "ctr" else -1

        return np.array([stand_in(name) for name in names], np.float32)
