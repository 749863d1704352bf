"""Encodings that a tree model learns in training: of labels, of the upstream score and of the context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from wearout.data.labels import Labels
from wearout.data.log import NEVER, Log
from wearout.features.batch import Batch

_LONG_AGO = 1e9
_FEWEST_ROWS, _MOST_LABELS = 50, 250
"""A label gets a rate of its own if it has this many rows, and is among this many most common labels."""
_PRIOR_CLICKS = 5
_STANDARD_SCORES = np.linspace(-10, 10, 61)

EXTRA_PREFIX = "feature:"
"""The prefix of the name of a feature that comes from a `--feature` column."""


@dataclass(frozen=True)
class LabelRates:
    """Target encoding: turns each label into its click rate in training, relative to the mean.

    A rare, unseen or missing label gets 1.
    """

    keys: tuple[int, ...] = ()
    """The labels' keys, in ascending order."""
    rates: tuple[float, ...] = ()

    @classmethod
    def fit(
        cls, labels: Labels | None, clicked: np.ndarray, rows: np.ndarray, *, is_group: bool = False
    ) -> Self:
        """Learn from the masked `rows`. A group's label may list several values, which each get a rate."""
        if labels is None or not rows.any():
            return cls()
        codes, clicked, vocabulary = labels.codes[rows] + 1, clicked[rows], labels.vocabulary
        views, clicks = (
            np.bincount(own, minlength=len(vocabulary) + 1)[1:] for own in (codes, codes[clicked])
        )
        if is_group:
            offsets, values, vocabulary = labels.members()
            views, clicks = (np.bincount(values, np.repeat(own, np.diff(offsets))) for own in (views, clicks))
        common = np.argsort(-views, kind="stable")[:_MOST_LABELS]
        common = np.sort(common[views[common] >= _FEWEST_ROWS])
        rates = (clicks[common] + _PRIOR_CLICKS) / (views[common] * clicked.mean() + _PRIOR_CLICKS)
        return cls(tuple(vocabulary.keys[common].tolist()), tuple(rates.tolist()))

    def __post_init__(self) -> None:
        if len(self.rates) != len(self.keys):
            raise ValueError("every label needs one rate")

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        known, rates = self._arrays
        return rates[places_of(known, keys)]

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.keys, np.int64), np.array((*self.rates, 1), np.float32)


def places_of(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each of the `keys` stands among the ascending `known`, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    places = known[:-1].searchsorted(keys)
    return np.where(known[places] == keys, places, -1)


ExtraFeatures = Mapping[str, LabelRates | None]
"""The `--feature` columns, each with the rates of its labels, or None if it holds numbers."""


def fit_extra_features(log: Log, rows: np.ndarray) -> ExtraFeatures:
    """The encoding of each `--feature` column, from the masked `rows`."""
    return {
        name: LabelRates.fit(column, log.clicked, rows) if isinstance(column, Labels) else None
        for name, column in log.features.items()
    }


@dataclass(frozen=True)
class ScoreRates:
    """Turns an upstream score, on any scale, into a click rate relative to the mean, in the same order."""

    scores: tuple[float, ...] = (0.0,)
    rates: tuple[float, ...] = (1.0,)

    @classmethod
    def fit(cls, scores: np.ndarray, clicked: np.ndarray, expected: np.ndarray) -> Self:
        """Isotonic calibration. `expected` is each row's click probability, predicted without its score."""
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

    @classmethod
    def standardising(cls, scores: np.ndarray) -> Self:
        """A scale for a regression to calibrate. Unlike `fit`, it reaches far beyond the logged scores.

        Production shows only its best candidates, while a ranker must also order those that it left out.
        Scores that are never negative are read as rates, and others as log odds.
        """
        scores = scores[np.isfinite(scores)].astype(np.float64)
        are_rates = bool(len(scores)) and np.quantile(scores, 0.01) >= 0
        logs = np.log(scores[scores > 0]) if are_rates else scores
        if are_rates and not (len(logs) and np.ptp(logs)):  # A flag of 0 or 1.
            are_rates, logs = False, scores
        if not len(logs) or not np.ptp(logs):
            return cls()
        low, middle, high = np.quantile(logs, [0.16, 0.5, 0.84])
        knots = middle + ((high - low) / 2 or logs.std()) * _STANDARD_SCORES
        knots = np.exp(np.clip(knots, -200, 200)) if are_rates else knots
        return cls(tuple(knots.tolist()), tuple(np.exp(_STANDARD_SCORES / 2).round(6).tolist()))

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """The rates, with 1 for NaN. A slight slope keeps the scores' order where their rates are equal."""
        scale = self.scores[-1] - self.scores[0] or 1.0
        slope = 1 + 0.01 * np.arctan((scores.astype(np.float64) - self.scores[0]) / scale)
        return np.where(np.isnan(scores), 1, np.interp(scores, *self._arrays) * slope)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.scores), np.array(self.rates)


@dataclass(frozen=True)
class Context:
    """What FAR's context features need from training."""

    click_rate: float
    click_thresholds: tuple[int, int]
    """The fewest `user_clicks_before` of a medium and of a heavy user."""
    categories: LabelRates
    genders: LabelRates
    uses_published: bool
    """Whether training had `published`. If not, `item_age` always counts from the first impression."""

    @classmethod
    def fit(cls, log: Log, rows: np.ndarray, click_thresholds: tuple[int, int]) -> Self:
        """Learn from the masked `rows`."""
        return cls(
            click_rate=float(log.clicked[rows].mean()),
            click_thresholds=click_thresholds,
            categories=LabelRates.fit(log.category, log.clicked, rows),
            genders=LabelRates.fit(log.gender, log.clicked, rows),
            uses_published=log.published is not None,
        )

    def as_in_training(self, batch: Batch) -> Batch:
        """The batch, without its `published` column if training had none."""
        if self.uses_published or batch.candidates.published.min(initial=NEVER) == NEVER:
            return batch
        return replace(batch, candidates=batch.candidates.without("published"))

    def columns(self, batch: Batch, user_clicks: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "user_category": np.searchsorted(self.click_thresholds, user_clicks, "right"),
            "gender": self.genders(batch.candidates.gender),
            "item_topic_category": self.categories(batch.candidates.category),
        }

    def fill_values(self, names: Sequence[str]) -> np.ndarray:
        """The value that replaces NaN in each feature.

        LightGBM reads NaN as 0 in a feature that had none in training, and a time of 0 means "just now".
        """

        def fill_value(name: str) -> float:
            if name.startswith(EXTRA_PREFIX):
                return -3e38
            if "time_since" in name or name.endswith("_position"):
                return _LONG_AGO
            return self.click_rate if name == "ctr" else -1

        return np.array([fill_value(name) for name in names], np.float32)
