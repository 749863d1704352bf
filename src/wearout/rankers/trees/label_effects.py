"""Random effects: what each label of a column adds to a regression's intercept and to some of its weights.

This is how `far-plus` learns that music never wears out, that one country tires faster, or that users tire of
a few creators. The labels' effects share a learned prior, so a column that makes no difference gets none.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.features.encoding import places_of
from wearout.features.key_exposure import KeyValues
from wearout.rankers.trees.shrinkage import LearnedPrior
from wearout.runtime.compiled import kernel, reads, writes

LEVEL = "level"
"""The name of the term that is always 1, whose weight is the intercept."""

_FEWEST_ROWS, _MOST_LABELS = 30, 2000


@dataclass(frozen=True)
class LabelEffects:
    """The effects of one column's labels. A rare, unseen or missing label has none."""

    terms: tuple[str, ...]
    """The regression's terms whose weights the labels change, and perhaps `LEVEL`."""
    keys: tuple[int, ...] = ()
    """The labels' keys, in ascending order."""
    effects: tuple[tuple[float, ...], ...] = ()
    """By label, then by term."""

    def __call__(self, values: KeyValues) -> np.ndarray:
        """[candidates, terms]: the mean effects of each candidate's labels."""
        keys, effects = self._arrays
        return values.mean(effects[places_of(keys, values.keys)], 0)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        effects = np.array((*self.effects, (0,) * len(self.terms)), np.float32)
        return np.array(self.keys, np.int64), effects.reshape(len(self.keys) + 1, len(self.terms))


class LabelEffectFit:
    """One column's effects while they are being fitted, in turns with the rest of a regression.

    Attributes:
        log_odds: What the effects add to each row's score.
    """

    def __init__(self, terms: tuple[str, ...], inputs: np.ndarray, values: KeyValues):
        """`inputs` holds the terms' values, as float32 [rows, terms]."""
        self._terms, self._inputs, self._values = terms, inputs, values
        keys, counts = np.unique(values.keys[values.keys != NO_KEY], return_counts=True)
        common = np.argsort(-counts, kind="stable")[:_MOST_LABELS]
        self._keys = np.sort(keys[common[counts[common] >= _FEWEST_ROWS]])
        self._labels = places_of(self._keys, values.keys)
        self._rows = values.spread(np.arange(len(inputs)))
        self._effects = np.zeros((len(self._keys) + 1, len(terms)), np.float32)
        self._prior = LearnedPrior(len(terms))
        self.log_odds = np.zeros(len(inputs))

    def update(self, clicked: np.ndarray, probability: np.ndarray) -> None:
        """Take one Newton step from the whole regression's current `probability` of each click."""
        if len(self._keys) < 2:
            return
        weights = probability * (1 - probability)
        labels, terms = len(self._keys), len(self._terms)
        gradients, curvatures = np.zeros((labels, terms)), np.zeros((labels, terms, terms))
        # The gradient at effects of 0, so that the step gives the effects themselves.
        residuals = clicked - probability + weights * self.log_odds
        _sum_by_label(self._labels, self._rows, self._inputs, residuals, weights, gradients, curvatures)
        effects = self._prior.weights(gradients, curvatures)
        # A Newton step overshoots where a label's clicks are far above the prediction.
        self._effects[:-1] += np.clip(effects - self._effects[:-1], -1, 1)
        self.log_odds = np.einsum("rt,rt->r", self._values.mean(self._effects[self._labels], 0), self._inputs)

    def result(self) -> LabelEffects:
        """The effects, rounded, without the labels whose effects are all 0."""
        effects = self._effects[:-1].astype(np.float64).round(3) + 0.0  # Adding 0 turns -0.0 into 0.0.
        kept = effects.any(axis=1)
        rows = tuple(map(tuple, effects[kept].tolist()))
        return LabelEffects(self._terms, tuple(self._keys[kept].tolist()), rows)


@kernel(
    *(reads(np.int64), reads(np.int64), reads(np.float32, 2), reads(np.float64), reads(np.float64)),
    *(writes(np.float64, 2), writes(np.float64, 3)),
)
def _sum_by_label(
    labels: np.ndarray,
    rows: np.ndarray,
    inputs: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    gradients: np.ndarray,
    curvatures: np.ndarray,
) -> None:
    """Add each row to the gradient and the curvature of each of its labels. Label -1 is skipped."""
    for place in range(len(labels)):
        label, row = labels[place], rows[place]
        if label >= 0:
            for term in range(inputs.shape[1]):
                value = inputs[row, term]
                if value:
                    gradients[label, term] += value * residuals[row]
                    for other in range(inputs.shape[1]):
                        curvatures[label, term, other] += value * weights[row] * inputs[row, other]
