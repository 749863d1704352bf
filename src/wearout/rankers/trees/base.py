"""The base class of the tree rankers, and of the encoders that turn a batch into their features."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import TypeAdapter

from wearout.features.batch import ROWS_IN_CACHE, Batch, Candidates
from wearout.features.encoding import EXTRA_PREFIX, Context, ExtraFeatures
from wearout.features.sweep import DETAILED, FADING
from wearout.metrics.groups import recent_click_thresholds
from wearout.metrics.ranking import has_slates
from wearout.rankers.base import Ranker, Training
from wearout.rankers.trees.boosting import TreeExamples, TreeSettings, train_booster
from wearout.rankers.trees.forest import Forest
from wearout.rankers.trees.migration import upgraded_state
from wearout.rankers.trees.sampling import sample_rows
from wearout.runtime.progress import task
from wearout.runtime.threads import in_threads, one_blas_thread, row_spans

_TREES_FILE = "trees.txt"
_EXPLAINED_FEATURES = ("views_before", "clicks_before", "time_since_last_view", "cat_views_before", "ctr")


@dataclass(frozen=True)
class FeatureEncoder(ABC):
    """Computes a tree model's features and its initial score. Its fields are saved in the manifest."""

    features: tuple[str, ...]
    """The features' names, in the order in which the trees number them."""
    context: Context
    extra_features: ExtraFeatures = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def measure(self, batch: Batch, retention: int) -> Mapping[str, np.ndarray]:
        """A column for each of the `features`, and perhaps others, with NaN for a missing value."""

    @abstractmethod
    def init_score(self, columns: np.ndarray) -> np.ndarray:
        """The log odds of a click before any tree, from the features [features, rows]."""

    def extra_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        """The features that come from `--feature` columns."""
        columns = batch.candidates.features
        return {
            EXTRA_PREFIX + name: columns[name] if rates is None else rates(columns[name])
            for name, rates in self.extra_features.items()
        }

    @cached_property
    def feature_set(self) -> frozenset[str]:
        return frozenset(self.features)

    @cached_property
    def mean_log_odds(self) -> float:
        mean = min(max(self.context.click_rate, 1e-6), 1 - 1e-6)
        return float(np.log(mean / (1 - mean)))


class Trees(Ranker):
    """A ranker whose score is its encoder's initial score plus the sum of boosted trees."""

    encoder_type: ClassVar[type[FeatureEncoder]]
    monotone_features: ClassVar[frozenset[str]]
    """With the setting `anchored`, a higher value of these features never lowers a score."""
    settings: TreeSettings

    def __init__(
        self,
        settings: TreeSettings,
        inputs: frozenset[str],
        encoder: FeatureEncoder,
        listwise: bool,
        forest: Forest,
    ):
        super().__init__(settings, inputs)
        self.encoder, self.listwise, self.forest = encoder, listwise, forest
        self._fill_values = encoder.context.fill_values(encoder.features)[:, None]

    @classmethod
    @abstractmethod
    def prepare(
        cls, training: Training, settings: Any, context: Context
    ) -> tuple[FeatureEncoder, frozenset[str]]:
        """The encoder for this log, and the optional columns that it reads."""

    @classmethod
    def fit(cls, training: Training, settings: TreeSettings) -> Self:
        ranker = cls._untrained(training, settings)
        ranker._train(training, settings.trees)
        return ranker

    def refit(self, training: Training) -> Self:
        """Train as many trees as early stopping kept, on the validation rows too."""
        whole = training.without_validation()
        ranker = self._untrained(whole, self.settings)
        ranker._train(whole, len(self.forest))
        return ranker

    def score(self, batch: Batch) -> np.ndarray:
        scores = np.empty(len(batch))

        def score_part(rows: slice, part: Batch) -> None:
            scores[rows] = self._predict(self._matrix(self._measure(part)))

        batch.in_parts(score_part)
        return scores

    def click_probability(self, scores: np.ndarray) -> np.ndarray | None:
        return None if self.listwise else sigmoid(scores)

    def explain(self, batch: Batch) -> dict[str, np.ndarray]:
        """A few features, and `fatigue`: the score less what it would be if the item were new to the user."""
        measured, features = self._measure(batch), self.encoder.features
        columns = self._matrix(measured)
        scores = self._predict(columns)
        item_exposure = [index for index, name in enumerate(features) if name in DETAILED or name in FADING]
        columns[item_exposure] = np.maximum(self._fill_values[item_exposure], 0)  # No counts, no last time.
        shown = {name: measured[name] for name in _EXPLAINED_FEATURES if name in features}
        return {"fatigue": scores - self._predict(columns), **shown}

    def feature_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        measured = self._measure(batch)
        return {name: measured[name] for name in self.encoder.features}

    def permutation_changes(self, batch: Batch, donors: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        columns = self._matrix(self._measure(batch))
        scores = self._predict(columns)
        for name, column in zip(self.encoder.features, columns, strict=True):
            original = column.copy()
            column[:] = original[donors]
            yield name, self._predict(columns) - scores
            column[:] = original

    @property
    def click_thresholds(self) -> tuple[int, int]:
        return self.encoder.context.click_thresholds

    @property
    def feature_kinds(self) -> Mapping[str, Literal["number", "label"]]:
        extras = self.encoder.extra_features
        return {name: "number" if rates is None else "label" for name, rates in extras.items()}

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / _TREES_FILE).write_bytes(self.forest.text.encode())
        return {"listwise": self.listwise, **_adapter(self.encoder_type).dump_python(self.encoder)}

    @classmethod
    def load(
        cls, folder: Path, settings: TreeSettings, inputs: frozenset[str], state: dict[str, Any]
    ) -> Self:
        encoder = _adapter(cls.encoder_type).validate_python(upgraded_state(state))
        forest = Forest((folder / _TREES_FILE).read_bytes().decode(), len(encoder.features))
        return cls(settings, inputs, encoder, bool(state["listwise"]), forest)

    @classmethod
    def _untrained(cls, training: Training, settings: TreeSettings) -> Self:
        """A ranker that has an encoder but no trees yet."""
        log = training.log
        thresholds = recent_click_thresholds(log, training.train, settings.retention)
        encoder, inputs = cls.prepare(training, settings, Context.fit(log, training.train, thresholds))
        listwise = has_slates(log) if settings.objective == "auto" else settings.objective == "lambdarank"
        return cls(settings, inputs, encoder, listwise, Forest("", len(encoder.features)))

    def _train(self, training: Training, most_trees: int) -> None:
        settings = self.settings
        stops_early = most_trees > 0 and settings.patience > 0
        with one_blas_thread():
            train, candidates = self._examples(training, training.train, settings.max_rows)
            self._fit_init_score(train, candidates)
            validation, _ = self._examples(
                training, training.validation & stops_early, settings.max_rows // 3
            )
        train = self._with_init_score(train)
        train.columns[self._useless_features(train)] = 0  # LightGBM skips a constant feature.
        self.forest = train_booster(
            train,
            self._with_init_score(validation),
            settings=settings,
            most_trees=most_trees,
            monotone=[settings.anchored and name in self.monotone_features for name in self.encoder.features],
            listwise=self.listwise,
            seed=training.seed,
            deadline=training.deadline,
        )

    def _examples(self, training: Training, mask: np.ndarray, limit: int) -> tuple[TreeExamples, Candidates]:
        """A sample of the masked rows. Its `init_score` holds only the offsets for sampling and position."""
        log = training.log
        rows, sampling_bias = sample_rows(training, mask, self.listwise, limit)
        batch = training.history.own(rows)
        columns = np.empty((len(self.encoder.features), len(rows)), np.float32)
        with task("Computing features", len(rows)) as advance:

            def fill(span: slice, part: Batch) -> None:
                columns[:, span] = self._matrix(self._measure(part))
                advance(len(part))

            batch.in_parts(fill)
        offsets = np.full(len(rows), sampling_bias) + self._position_offsets(training, rows)
        return TreeExamples(columns, offsets, log.clicked[rows], log.slate_offsets(rows)), batch.candidates

    def _fit_init_score(self, examples: TreeExamples, candidates: Candidates) -> None:
        """Fit the encoder's `init_score`, if it has parameters, and update the features that depend on it."""
        return

    def _useless_features(self, examples: TreeExamples) -> list[int]:
        """The indices of the features that the trees need not consider."""
        return []

    def _position_offsets(self, training: Training, rows: np.ndarray) -> np.ndarray | float:
        """The log odds due to each row's position. Training adds them to the score; ranking does not."""
        return 0.0

    def _with_init_score(self, examples: TreeExamples) -> TreeExamples:
        """The examples, with the encoder's initial score added to their offsets."""
        spans = row_spans(len(examples.clicked), ROWS_IN_CACHE)
        parts = in_threads(lambda rows: self.encoder.init_score(examples.columns[:, rows]), spans)
        return replace(examples, init_score=examples.init_score + np.concatenate([np.empty(0), *parts]))

    def _measure(self, batch: Batch) -> Mapping[str, np.ndarray]:
        return self.encoder.measure(self.encoder.context.as_in_training(batch), self.settings.retention)

    def _matrix(self, measured: Mapping[str, np.ndarray]) -> np.ndarray:
        """The features as float32 [features, rows], with missing values filled in."""
        columns = np.array([measured[name] for name in self.encoder.features], np.float32)
        np.copyto(columns, self._fill_values, where=np.isnan(columns))
        return columns

    def _predict(self, columns: np.ndarray) -> np.ndarray:
        return self.encoder.init_score(columns) + self.forest.predict(columns)


@cache
def _adapter(encoder_type: type[FeatureEncoder]) -> TypeAdapter[FeatureEncoder]:
    """What turns an encoder into plain values, and back."""
    return TypeAdapter(encoder_type)


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    """The logistic function, in a form that cannot overflow."""
    return 0.5 + 0.5 * np.tanh(log_odds / 2)
