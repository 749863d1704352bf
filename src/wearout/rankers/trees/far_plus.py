"""FAR with taste, fresher item rates and fading exposure, trained free of position bias.

A click classifier: a logistic regression on the logs of the rates and exposures, which suits effects that
multiply and needs few rows, then trees on what that leaves.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from wearout.features.batch import Batch
from wearout.features.encoding import GIVEN, Context, LabelRates, ScoreRates, fit_given
from wearout.features.far_plus import ITEM_RATES, USER_RATES, FarPlusFeatures, group_prefix
from wearout.features.items import view_tallies
from wearout.features.sweep import FADING, HALF_LIVES
from wearout.rankers.base import Training
from wearout.rankers.effects import PositionBias
from wearout.rankers.trees.base import Encoder, Trees
from wearout.rankers.trees.boosting import Examples
from wearout.rankers.trees.far import FarSettings, supported

_DECAYED_VIEWS = FADING[: len(HALF_LIVES)]
_EXPOSURE = (*_DECAYED_VIEWS, "clicks_decayed_120", "views_since_click", "session_views")
_TOTALS_AND_RESTS = ("views_before", "clicks_before", "time_since_last_view", "time_since_last_click")
_REGRESSION_ROWS = 200_000


class FarPlusSettings(FarSettings):
    objective: Literal["auto", "lambdarank", "pointwise"] = Field(
        "pointwise", description="What the trees minimise."
    )
    fatigue: bool = Field(True, description="False leaves out every feature about exposure, and keeps taste.")
    debias: bool = Field(True, description="Take position bias out of the item rates and out of training.")
    prior_clicks: float = Field(
        3, gt=0, description="The imagined clicks that draw a rate towards a broader one."
    )


@dataclass(frozen=True)
class FarPlusEncoder(Encoder):
    beyond: FarPlusFeatures
    attention: PositionBias
    upstream: ScoreRates
    terms: Mapping[str, float]
    """What is added to each feature of the regression before its log is taken."""
    weights: tuple[float, ...]
    """One for each term, then the intercept."""

    def measure(self, batch: Batch, retention: int) -> dict[str, np.ndarray]:
        columns = self.beyond.measure(batch, retention, self.wanted)
        columns |= self.context.columns(batch, columns["user_clicks_before"])
        if "base_score" in self.terms:
            columns["base_score"] = self.upstream(batch.candidates.base_score)
        return columns | self.given_columns(batch)

    def start(self, columns: np.ndarray) -> np.ndarray:
        weights = np.array(self.weights)
        return (weights[:-1, None] * self._logs(columns)).sum(axis=0) + weights[-1]

    def handicap(self, position: np.ndarray) -> np.ndarray:
        return np.log(self.attention(position))

    def fitted_to(self, examples: Examples) -> Self:
        """Newton's method, with a ridge that holds thin data near the weights that the encoder has."""
        rows = slice(None, None, len(examples.clicked) // _REGRESSION_ROWS + 1)
        logs = self._logs(examples.columns[:, rows])
        clicked, offsets = examples.clicked[rows], examples.start[rows]
        design, prior = np.vstack([logs, np.ones(len(clicked))]), np.array(self.weights)
        ridge, weights = np.append(np.full(len(logs), 10.0), 0.1), prior.copy()
        for _ in range(30):
            chance = 0.5 + 0.5 * np.tanh((weights @ design + offsets) / 2)
            curvature = (design * (chance * (1 - chance))) @ design.T + np.diag(ridge)
            step = np.linalg.solve(curvature, design @ (clicked - chance) - ridge * (weights - prior))
            weights += step / max(np.abs(step).max(), 1)
            if np.abs(step).max() < 1e-3:
                break
        # Rounded, so that the order of additions in the products above cannot show in a saved model.
        return replace(self, weights=tuple(weights.round(5).tolist()))

    def _logs(self, columns: np.ndarray) -> np.ndarray:
        """float32, whose logarithm is several times faster."""
        places, shifts = self._places_and_shifts
        terms = np.maximum(columns[places], 0)
        terms += shifts
        return np.log(terms, out=terms)

    @cached_property
    def _places_and_shifts(self) -> tuple[list[int], np.ndarray]:
        shifts = np.array([*self.terms.values()], np.float32)[:, None]
        return [self.features.index(name) for name in self.terms], shifts


class FarPlus(Trees):
    name = "far-plus"
    settings_type: ClassVar[type[FarPlusSettings]] = FarPlusSettings
    encoder_type = FarPlusEncoder
    rising = frozenset({"ctr", "base_score", "cat_affinity", *ITEM_RATES})
    settings: FarPlusSettings
    encoder: FarPlusEncoder

    @classmethod
    def prepare(
        cls, training: Training, settings: FarPlusSettings, context: Context
    ) -> tuple[FarPlusEncoder, frozenset[str]]:
        log, train = training.log, training.train
        attention = PositionBias.fit(training, settings.retention) if settings.debias else PositionBias()
        labels = {"category": context.categories} if log.category is not None else {}
        labels |= {name: LabelRates.fit(column, log.clicked, train) for name, column in log.groups.items()}
        given, prefixes = fit_given(log, train), [group_prefix(group) for group in labels]
        sample = np.flatnonzero(train)[:: np.count_nonzero(train) // 1_000_000 + 1]
        position = np.full(len(sample), np.nan, np.float32) if log.position is None else log.position[sample]

        rates = [*ITEM_RATES, *USER_RATES, *(prefix + "affinity" for prefix in prefixes)]
        rates += [GIVEN + name for name, label_rates in given.items() if label_rates is not None]
        upstream = ScoreRates()
        if log.base_score is not None:
            expected = context.click_rate * attention(position)
            upstream = ScoreRates.fit(log.base_score[sample], log.clicked[sample], expected)
            rates.append("base_score")
        counts, for_trees = _exposure_features(prefixes, settings.fatigue)
        others = ["item_views", *(GIVEN + name for name in given), *for_trees]
        far, inputs = supported(log, settings.groups if settings.fatigue else ("ctr", "context"))

        encoder = FarPlusEncoder(
            features=tuple(dict.fromkeys((*far, *rates, *counts, *others))),
            context=context,
            beyond=FarPlusFeatures(
                context.click_rate, _as_tallies(attention, position), labels, settings.prior_clicks
            ),
            attention=attention,
            upstream=upstream,
            given=given,
            terms=dict.fromkeys(rates, 1e-6) | dict.fromkeys(counts, 1.0),
            weights=(),
        )
        weights = (*(float(name == "item_rate") for name in encoder.terms), encoder.mean_log_odds)
        used = {*labels, *given, *({"base_score"} & log.columns), *(["position"] if attention.starts else [])}
        return replace(encoder, weights=weights), inputs | used

    def refit(self, training: Training) -> Self:
        """Keeps the position bias: a few more rows would hardly change it."""
        if self.settings.debias:
            training.memo.setdefault(PositionBias, self.encoder.attention)
        return super().refit(training)

    def without_fatigue(self) -> dict[str, Any]:
        return {"fatigue": False}


def _exposure_features(prefixes: list[str], fatigue: bool) -> tuple[list[str], list[str]]:
    """The counts that the regression takes, and what the trees alone see. `prefixes` name the groups."""
    if not fatigue:  # What the user has clicked is taste, and stays.
        return [prefix + name for prefix in prefixes for name in ("clicks_before", "clicks_decayed_120")], []
    counts = [prefix + name for prefix in ("", "user_", *prefixes) for name in _EXPOSURE]
    counts += [prefix + "clicks_before" for prefix in ("", *prefixes)]
    return counts, [prefix + name for prefix in ("user_", *prefixes) for name in _TOTALS_AND_RESTS]


def _as_tallies(attention: PositionBias, position: np.ndarray) -> tuple[float, float, float]:
    """The mix of an item's view tallies that comes closest to the attention paid at these positions."""
    if not attention.starts:
        return 1.0, 0.0, 0.0
    distinct, rows = np.unique(position, return_counts=True)
    wanted = attention(distinct)
    scale = np.sqrt(rows / wanted)
    mix = np.linalg.lstsq(view_tallies(distinct)[:, [0, 2, 3]] * scale[:, None], wanted * scale)[0]
    views, steep, gentle = mix.round(8).tolist()
    return views, steep, gentle
