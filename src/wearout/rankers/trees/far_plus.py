"""The `far-plus` ranker: FAR with taste, recent item rates and decayed counts, trained free of position bias.

It is a click classifier in two stages. A logistic regression on the logs of the rates and counts suits
effects that multiply, and needs few rows. Its weights for fatigue vary by label, such as the surface or the
creator. Boosted trees then start from the regression's score.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from wearout.data.log import Log
from wearout.data.schema import SCHEMA
from wearout.features.batch import Batch, Candidates
from wearout.features.encoding import EXTRA_PREFIX, Context, ScoreRates, fit_extra_features
from wearout.features.far_plus import ITEM_RATES, FarPlusFeatures
from wearout.features.key_exposure import KeyValues
from wearout.rankers.base import Training
from wearout.rankers.position_bias import PositionBias
from wearout.rankers.trees import far_plus_inputs as chosen
from wearout.rankers.trees.base import FeatureEncoder, Trees
from wearout.rankers.trees.boosting import TreeExamples
from wearout.rankers.trees.far import FarSettings, available_features
from wearout.rankers.trees.label_effects import LEVEL, LabelEffectFit, LabelEffects
from wearout.rankers.trees.regression import fit_regression

EFFECT_PREFIX = "effect:"
"""The prefix of the feature that holds what a row's labels add to a term's weight, or to the `LEVEL`."""

_SAMPLE_ROWS = 1_000_000
"""The most rows that fix the encodings."""
_FRESH_MINUTES = 60.0
"""The regression hardly tells apart the ages of items that are younger than this."""
_IDLE = 0.005
"""A standard deviation of the log odds that is too small to matter."""


class FarPlusSettings(FarSettings):
    objective: Literal["auto", "lambdarank", "pointwise"] = Field(
        "pointwise", description="What the trees minimise."
    )
    l2: float = Field(300, ge=0, description="The L2 penalty on leaf values.")
    max_rows: int = Field(600_000, ge=100, description="Beyond this, train on a seeded sample of the rows.")
    fatigue: bool = Field(
        True, description="False hides the impressions that a user ignored, and keeps clicks."
    )
    debias: bool = Field(True, description="Take position bias out of the item rates and out of training.")
    prior_clicks: float = Field(
        3, gt=0, description="The prior, in clicks, that shrinks each rate towards a broader one."
    )


@dataclass(frozen=True)
class FarPlusEncoder(FeatureEncoder):
    far_plus_features: FarPlusFeatures
    upstream: ScoreRates
    """The scale of `base_score` on a surface that has none of its own."""
    terms: Mapping[str, float]
    """The regression's terms, each with the constant that is added to its feature before the log is taken."""
    weights: tuple[float, ...]
    """The regression's weight for each term, and then its intercept."""
    second_terms: Mapping[str, str] = field(default_factory=dict)
    """The terms that give a count a second curve, each with its feature. Other terms are features."""
    upstream_by_surface: Mapping[int, ScoreRates] = field(default_factory=dict)
    label_effects: Mapping[str, LabelEffects] = field(default_factory=dict)
    """By the column's name."""

    def measure(self, batch: Batch, retention: int) -> dict[str, np.ndarray]:
        columns = self.far_plus_features.measure(batch, retention)
        columns |= self.context.columns(batch, columns["user_clicks_before"])
        if "base_score" in self.terms:
            columns["base_score"] = self._upstream_rates(batch.candidates)
        return columns | self.extra_columns(batch) | self.effect_columns(batch.candidates)

    def effect_columns(self, candidates: Candidates) -> dict[str, np.ndarray]:
        """For each term whose weight varies by label, the sum of the candidates' effects over all columns."""
        sums = np.zeros((len(self.varying_terms), len(candidates)), np.float32)
        for name, effects in self.label_effects.items():
            if effects.keys:
                sums[self._places_of_terms[name]] += effects(KeyValues.of(candidates, name, True)).T
        return {EFFECT_PREFIX + term: own for term, own in zip(self.varying_terms, sums, strict=True)}

    def init_score(self, columns: np.ndarray) -> np.ndarray:
        weights, logs = np.array(self.weights), self._logs(columns)
        scores = (weights[:-1, None] * logs).sum(axis=0) + weights[-1]
        for effect, term in self._effect_indices:
            scores += columns[effect] if term is None else columns[effect] * logs[term]
        return scores

    def fitted_to(self, examples: TreeExamples, candidates: Candidates) -> Self:
        """This encoder with its regression fitted. The weights are shrunk towards the current ones."""
        logs = self._logs(examples.columns)
        inputs = {LEVEL: np.ones(len(candidates), np.float32), **dict(zip(self.terms, logs, strict=True))}
        fits = {
            name: LabelEffectFit(
                effects.terms,
                np.column_stack([inputs[term] for term in effects.terms]),
                KeyValues.of(candidates, name, True),
            )
            for name, effects in self.label_effects.items()
        }
        weights = fit_regression(
            logs, examples.clicked, examples.init_score, np.array(self.weights), [*fits.values()]
        )
        # Rounded, so that the last bits, which differ between BLAS builds, stay out of the saved model.
        effects = {name: fit.result() for name, fit in fits.items()}
        return replace(self, weights=tuple(weights.round(4).tolist()), label_effects=effects)

    def idle_features(self, columns: np.ndarray) -> list[int]:
        """The indices of the terms and effects that hardly move the regression's score on these rows."""
        terms, _ = self._indices_and_shifts
        effects = [effect for effect, _ in self._effect_indices]
        spreads = (
            *(self._logs(columns).std(axis=1) * np.abs(self.weights[:-1])),
            *columns[effects].std(axis=1),
        )
        by_feature = np.bincount((*terms, *effects), spreads)
        return [index for index in {*terms, *effects} if by_feature[index] < _IDLE]

    @cached_property
    def varying_terms(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(term for own in self.label_effects.values() for term in own.terms))

    def _upstream_rates(self, candidates: Candidates) -> np.ndarray:
        rates, surface = self.upstream(candidates.base_score), candidates.labels("surface")
        for key, scale in self.upstream_by_surface.items():
            if (own := surface == key).any():
                rates[own] = scale(candidates.base_score[own])
        return rates

    def _logs(self, columns: np.ndarray) -> np.ndarray:
        """The regression's inputs [terms, rows]. They stay float32, whose log is several times faster."""
        indices, shifts = self._indices_and_shifts
        terms = np.maximum(columns[indices], 0)
        terms += shifts
        np.log(terms, out=terms)
        second, at_zero, at_one = self._second_curves
        terms[second] = (terms[second] - at_zero) / (at_one - at_zero)  # A count of 0 gives 0, and 1 gives 1.
        return terms

    @cached_property
    def _indices_and_shifts(self) -> tuple[list[int], np.ndarray]:
        shifts = np.array([*self.terms.values()], np.float32)[:, None]
        return [self.features.index(self.second_terms.get(name, name)) for name in self.terms], shifts

    @cached_property
    def _second_curves(self) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Where the `second_terms` stand among the terms, and their logs at counts of 0 and 1."""
        second = [index for index, name in enumerate(self.terms) if name in self.second_terms]
        shifts = self._indices_and_shifts[1][second]
        return second, np.log(shifts), np.log(shifts + 1)

    @cached_property
    def _places_of_terms(self) -> dict[str, list[int]]:
        """For each column, where its terms stand among `varying_terms`."""
        return {name: [*map(self.varying_terms.index, own.terms)] for name, own in self.label_effects.items()}

    @cached_property
    def _effect_indices(self) -> list[tuple[int, int | None]]:
        """For each of `varying_terms`: its effect's place among the features, and its own among `terms`."""
        terms = {term: index for index, term in enumerate(self.terms)}
        return [(self.features.index(EFFECT_PREFIX + term), terms.get(term)) for term in self.varying_terms]


class FarPlus(Trees):
    """Its score is the log odds of a click at an average position of the candidate's surface."""

    name = "far-plus"
    settings_type: ClassVar[type[FarPlusSettings]] = FarPlusSettings
    encoder_type = FarPlusEncoder
    monotone_features = frozenset({"ctr", "base_score", "cat_affinity", *ITEM_RATES})
    settings: FarPlusSettings
    encoder: FarPlusEncoder

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return log.columns.difference(log.outcomes)  # Outcomes are read only from earlier events.

    @classmethod
    def prepare(
        cls, training: Training, settings: FarPlusSettings, context: Context
    ) -> tuple[FarPlusEncoder, frozenset[str]]:
        log, train = training.log, training.train
        sample = np.flatnonzero(train)[:: np.count_nonzero(train) // _SAMPLE_ROWS + 1]
        position_bias = PositionBias.fit(training) if settings.debias else PositionBias()
        measurer = chosen.fit_features(
            training, sample, context, position_bias, settings.prior_clicks, settings.fatigue
        )
        extra_features = fit_extra_features(log, train)
        upstream, upstream_by_surface = chosen.fit_score_scales(log, sample)

        far, inputs = available_features(log, settings.groups if settings.fatigue else ("ctr", "context"))
        rates, counts, for_trees = chosen.feature_names(measurer)
        rates += [EXTRA_PREFIX + name for name, labels in extra_features.items() if labels is not None]
        rates += ["base_score"] if log.base_score is not None else []
        terms = dict.fromkeys(rates, 1e-6) | dict.fromkeys(counts, 1.0)
        terms |= {"item_age": _FRESH_MINUTES} if "item_age" in far else {}
        second_terms, second_shifts = chosen.second_terms(counts)
        terms |= second_shifts
        label_effects = chosen.varying_weights(log, measurer, terms)
        effects = [EFFECT_PREFIX + term for own in label_effects.values() for term in own.terms]
        extras = [EXTRA_PREFIX + name for name in extra_features]

        encoder = FarPlusEncoder(
            features=tuple(dict.fromkeys((*far, *rates, *counts, *extras, *for_trees, *effects))),
            context=context,
            far_plus_features=measurer,
            upstream=upstream,
            upstream_by_surface=upstream_by_surface,
            extra_features=extra_features,
            terms=terms,
            weights=(),
            second_terms=second_terms,
            label_effects=label_effects,
        )
        # The regression's first guess: the mean click rate, times the item's rate and the score's.
        weights = (*(float(name in ("item_rate", "base_score")) for name in terms), encoder.mean_log_odds)
        used = {*measurer.labels, *measurer.outcomes, *label_effects, *extra_features, "base_score"}
        used |= {"position"} if position_bias.curves else set()
        used |= {"embedding"} if measurer.embedding_taste else set()
        return replace(encoder, weights=weights), inputs | (used & log.columns)

    def without_fatigue(self) -> dict[str, Any]:
        return {"fatigue": False}

    @property
    def many_valued(self) -> frozenset[str]:
        return self.groups if self.encoder.far_plus_features.every_value else frozenset()

    @property
    def segments(self) -> frozenset[str]:
        keys = self.encoder.far_plus_features.labels
        return frozenset(self.encoder.label_effects).difference(keys, SCHEMA, [chosen.ITEM])

    @property
    def outcomes(self) -> frozenset[str]:
        return frozenset(self.encoder.far_plus_features.outcomes)

    def _position_offsets(self, training: Training, rows: np.ndarray) -> np.ndarray | float:
        return np.log(PositionBias.fit(training).at(training.log, rows)) if self.settings.debias else 0.0

    def _useless_features(self, examples: TreeExamples) -> list[int]:
        """The terms and effects that hardly move the regression's score. Trees would only fit their noise."""
        return self.encoder.idle_features(examples.columns[:, :: len(examples.clicked) // 20_000 + 1])

    def _fit_init_score(self, examples: TreeExamples, candidates: Candidates) -> None:
        self.encoder = self.encoder.fitted_to(examples, candidates)
        for name, column in self.encoder.effect_columns(candidates).items():
            examples.columns[self.encoder.features.index(name)] = column
