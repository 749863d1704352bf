"""The `far-plus` ranker: FAR with taste, recent item rates and decayed counts, trained free of position bias.

It is a click classifier in two stages. A logistic regression on the logs of the rates and counts suits
effects that multiply, and needs few rows. Boosted trees then start from the regression's score.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from wearout.data.log import Log
from wearout.features.batch import Batch
from wearout.features.encoding import EXTRA_PREFIX, Context, LabelRates, ScoreRates, fit_extra_features
from wearout.features.far_plus import ITEM_RATES, USER_RATES, FarPlusFeatures, group_prefix
from wearout.features.items import view_tallies
from wearout.features.sweep import FADING, HALF_LIVES
from wearout.rankers.base import Training
from wearout.rankers.position_bias import PositionBias
from wearout.rankers.trees.base import FeatureEncoder, Trees, sigmoid
from wearout.rankers.trees.boosting import TreeExamples
from wearout.rankers.trees.far import FarSettings, available_features

_DECAYED_VIEWS = FADING[: len(HALF_LIVES)]
_EXPOSURE = (*_DECAYED_VIEWS, "clicks_decayed_120", "views_since_click", "session_views")
_TOTALS_AND_GAPS = ("views_before", "clicks_before", "time_since_last_view", "time_since_last_click")
_REGRESSION_ROWS, _CALIBRATION_ROWS = 200_000, 1_000_000
"""The most rows that fit the regression, and that calibrate `base_score`."""


class FarPlusSettings(FarSettings):
    objective: Literal["auto", "lambdarank", "pointwise"] = Field(
        "pointwise", description="What the trees minimise."
    )
    fatigue: bool = Field(True, description="False leaves out every feature about exposure, and keeps taste.")
    debias: bool = Field(True, description="Take position bias out of the item rates and out of training.")
    prior_clicks: float = Field(
        3, gt=0, description="The prior, in clicks, that shrinks each rate towards a broader one."
    )


@dataclass(frozen=True)
class FarPlusEncoder(FeatureEncoder):
    far_plus_features: FarPlusFeatures
    upstream: ScoreRates
    terms: Mapping[str, float]
    """The regression's features, each with the constant that is added to it before its log is taken."""
    weights: tuple[float, ...]
    """The regression's weight for each term, and then its intercept."""

    def measure(self, batch: Batch, retention: int) -> dict[str, np.ndarray]:
        columns = self.far_plus_features.measure(batch, retention, self.feature_set)
        columns |= self.context.columns(batch, columns["user_clicks_before"])
        if "base_score" in self.terms:
            columns["base_score"] = self.upstream(batch.candidates.base_score)
        return columns | self.extra_columns(batch)

    def init_score(self, columns: np.ndarray) -> np.ndarray:
        weights = np.array(self.weights)
        return (weights[:-1, None] * self._logs(columns)).sum(axis=0) + weights[-1]

    def fitted_to(self, examples: TreeExamples) -> Self:
        """Fit the regression by Newton's method, with an L2 penalty towards the current `weights`."""
        rows = slice(None, None, len(examples.clicked) // _REGRESSION_ROWS + 1)
        logs = self._logs(examples.columns[:, rows])
        clicked, offsets = examples.clicked[rows], examples.init_score[rows]
        design, prior = np.vstack([logs, np.ones(len(clicked))]), np.array(self.weights)
        ridge, weights = np.append(np.full(len(logs), 10.0), 0.1), prior.copy()
        for _ in range(30):
            chance = sigmoid(weights @ design + offsets)
            curvature = (design * (chance * (1 - chance))) @ design.T + np.diag(ridge)
            step = np.linalg.solve(curvature, design @ (clicked - chance) - ridge * (weights - prior))
            weights += step / max(np.abs(step).max(), 1)
            if np.abs(step).max() < 1e-3:
                break
        # Rounded, so that the last bits, which differ between BLAS builds, stay out of the saved model.
        return replace(self, weights=tuple(weights.round(5).tolist()))

    def _logs(self, columns: np.ndarray) -> np.ndarray:
        """The regression's inputs [terms, rows]. They stay float32, whose log is several times faster."""
        indices, shifts = self._indices_and_shifts
        terms = np.maximum(columns[indices], 0)
        terms += shifts
        return np.log(terms, out=terms)

    @cached_property
    def _indices_and_shifts(self) -> tuple[list[int], np.ndarray]:
        shifts = np.array([*self.terms.values()], np.float32)[:, None]
        return [self.features.index(name) for name in self.terms], shifts


class FarPlus(Trees):
    """Its score is the log odds of a click at an average position."""

    name = "far-plus"
    settings_type: ClassVar[type[FarPlusSettings]] = FarPlusSettings
    encoder_type = FarPlusEncoder
    monotone_features = frozenset({"ctr", "base_score", "cat_affinity", *ITEM_RATES})
    settings: FarPlusSettings
    encoder: FarPlusEncoder

    @classmethod
    def prepare(
        cls, training: Training, settings: FarPlusSettings, context: Context
    ) -> tuple[FarPlusEncoder, frozenset[str]]:
        log, train = training.log, training.train
        position_bias = PositionBias.fit(training) if settings.debias else PositionBias()
        labels = {"category": context.categories} if log.category is not None else {}
        labels |= {
            name: LabelRates.fit(column.first(), log.clicked, train) for name, column in log.groups.items()
        }
        extra_features = fit_extra_features(log, train)
        prefixes = [group_prefix(group) for group in labels]
        sample = np.flatnonzero(train)[:: np.count_nonzero(train) // _CALIBRATION_ROWS + 1]

        rates = [*ITEM_RATES, *USER_RATES, *(prefix + "affinity" for prefix in prefixes)]
        rates += [
            EXTRA_PREFIX + name for name, label_rates in extra_features.items() if label_rates is not None
        ]
        upstream = ScoreRates()
        if log.base_score is not None:
            expected = context.click_rate * position_bias.at(log, sample)
            upstream = ScoreRates.fit(log.base_score[sample], log.clicked[sample], expected)
            rates.append("base_score")
        counts, for_trees = _exposure_features(prefixes, settings.fatigue)
        others = ["item_views", *(EXTRA_PREFIX + name for name in extra_features), *for_trees]
        far, inputs = available_features(log, settings.groups if settings.fatigue else ("ctr", "context"))

        encoder = FarPlusEncoder(
            features=tuple(dict.fromkeys((*far, *rates, *counts, *others))),
            context=context,
            far_plus_features=FarPlusFeatures(
                context.click_rate, _tally_weights(position_bias, log, sample), labels, settings.prior_clicks
            ),
            upstream=upstream,
            extra_features=extra_features,
            terms=dict.fromkeys(rates, 1e-6) | dict.fromkeys(counts, 1.0),
            weights=(),
        )
        # The regression's prior: the mean click rate times the item's own rate.
        weights = (*(float(name == "item_rate") for name in encoder.terms), encoder.mean_log_odds)
        used = {*labels, *extra_features} | ({"base_score"} & log.columns)
        if position_bias.curves:
            used.add("position")
        return replace(encoder, weights=weights), inputs | used

    def _position_offsets(self, training: Training, rows: np.ndarray) -> np.ndarray | float:
        return np.log(PositionBias.fit(training).at(training.log, rows)) if self.settings.debias else 0.0

    def without_fatigue(self) -> dict[str, Any]:
        return {"fatigue": False}


def _exposure_features(prefixes: list[str], fatigue: bool) -> tuple[list[str], list[str]]:
    """The counts that both stages take, and the features for the trees alone. `prefixes` name the groups."""
    if not fatigue:  # What the user has clicked is taste, and stays.
        return [prefix + name for prefix in prefixes for name in ("clicks_before", "clicks_decayed_120")], []
    counts = [prefix + name for prefix in ("", "user_", *prefixes) for name in _EXPOSURE]
    counts += [prefix + "clicks_before" for prefix in ("", *prefixes)]
    return counts, [prefix + name for prefix in ("user_", *prefixes) for name in _TOTALS_AND_GAPS]


def _tally_weights(position_bias: PositionBias, log: Log, sample: np.ndarray) -> tuple[float, float, float]:
    """The weights of an item's three impression tallies that best match the bias of the sampled rows."""
    if log.position is None or not position_bias.curves:
        return 1.0, 0.0, 0.0
    distinct, index, rows = np.unique(log.position[sample], return_inverse=True, return_counts=True)
    wanted = np.bincount(index, position_bias.at(log, sample)) / rows
    scale = np.sqrt(rows / wanted)
    mix = np.linalg.lstsq(view_tallies(distinct)[:, [0, 2, 3]] * scale[:, None], wanted * scale)[0]
    views, steep, gentle = mix.round(8).tolist()
    return views, steep, gentle
