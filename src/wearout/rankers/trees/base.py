"""What the tree rankers share. Each brings an `Encoder`, which turns a batch into features."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import TypeAdapter

from wearout.features.batch import ROWS_IN_CACHE, Batch
from wearout.features.encoding import GIVEN, Context, Given
from wearout.features.sweep import DETAILED, FADING
from wearout.metrics.groups import recent_click_thresholds
from wearout.metrics.ranking import has_lists
from wearout.rankers.base import Ranker, Training
from wearout.rankers.trees.boosting import Examples, TreeSettings, grow, sample_rows
from wearout.rankers.trees.forest import Forest
from wearout.runtime.progress import task
from wearout.runtime.threads import in_threads, row_spans

_TREES_FILE = "trees.txt"
_CAUSES = ("views_before", "clicks_before", "time_since_last_view", "cat_views_before", "ctr")


@dataclass(frozen=True)
class Encoder(ABC):
    """Saved in the manifest, field by field."""

    features: tuple[str, ...]
    """In the order that the trees know them."""
    context: Context
    given: Given = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def measure(self, batch: Batch, retention: int) -> Mapping[str, np.ndarray]:
        """At least the `features`, by name, with NaN where there is nothing to measure."""

    @abstractmethod
    def start(self, columns: np.ndarray) -> np.ndarray:
        """The log odds of a click before any tree, from [features, rows]."""

    def given_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        columns = batch.candidates.features
        return {
            GIVEN + name: columns[name] if rates is None else rates(columns[name])
            for name, rates in self.given.items()
        }

    def handicap(self, position: np.ndarray) -> np.ndarray | float:
        """The log odds that training puts down to each row's position, and keeps out of the score."""
        return 0.0

    def fitted_to(self, examples: Examples) -> Self:
        """With anything that `start` learns from the training rows. `examples.start` holds their offsets."""
        return self

    @cached_property
    def wanted(self) -> frozenset[str]:
        return frozenset(self.features)

    @cached_property
    def mean_log_odds(self) -> float:
        mean = min(max(self.context.click_rate, 1e-6), 1 - 1e-6)
        return float(np.log(mean / (1 - mean)))


class Trees(Ranker):
    encoder_type: ClassVar[type[Encoder]]
    rising: ClassVar[frozenset[str]]
    """The features that, under `anchored`, never lower a score as they rise."""
    settings: TreeSettings

    def __init__(
        self, settings: TreeSettings, inputs: frozenset[str], encoder: Encoder, listwise: bool, forest: Forest
    ):
        super().__init__(settings, inputs)
        self.encoder, self.listwise, self.forest = encoder, listwise, forest
        self._stand_ins = encoder.context.stand_ins(encoder.features)[:, None]

    @classmethod
    @abstractmethod
    def prepare(cls, training: Training, settings: Any, context: Context) -> tuple[Encoder, frozenset[str]]:
        """The encoder for this log, and the optional columns that it reads."""

    @abstractmethod
    def without_fatigue(self) -> dict[str, Any]:
        """The changes of settings that give the same model, blind to what the user has been shown."""

    @classmethod
    def fit(cls, training: Training, settings: TreeSettings) -> Self:
        ranker = cls._bare(training, settings)
        ranker._grow(training, settings.trees)
        return ranker

    def refit(self, training: Training) -> Self:
        """Grows as many trees as before, on the validation rows too."""
        whole = training.without_validation()
        ranker = self._bare(whole, self.settings)
        ranker._grow(whole, len(self.forest))
        return ranker

    def score(self, batch: Batch) -> np.ndarray:
        scores = np.empty(len(batch))

        def score_part(rows: slice, part: Batch) -> None:
            scores[rows] = self._predict(self._filled(self._measure(part)))

        batch.in_parts(score_part)
        return scores

    def click_probability(self, scores: np.ndarray) -> np.ndarray | None:
        return None if self.listwise else 0.5 + 0.5 * np.tanh(scores / 2)

    def explain(self, batch: Batch) -> dict[str, np.ndarray]:
        """`fatigue`, the score less what it would be had the user never met the item, and its causes."""
        measured = self._measure(batch)
        columns = self._filled(measured)
        scores = self._predict(columns)
        own = [
            place for place, name in enumerate(self.encoder.features) if name in DETAILED or name in FADING
        ]
        columns[own] = np.maximum(self._stand_ins[own], 0)
        causes = {name: measured[name] for name in _CAUSES if name in self.encoder.features}
        return {"fatigue": scores - self._predict(columns), **causes}

    @property
    def feature_kinds(self) -> Mapping[str, Literal["number", "label"]]:
        return {name: "number" if rates is None else "label" for name, rates in self.encoder.given.items()}

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / _TREES_FILE).write_bytes(self.forest.text.encode())
        return {"listwise": self.listwise, **asdict(self.encoder)}

    @classmethod
    def load(
        cls, folder: Path, settings: TreeSettings, inputs: frozenset[str], state: dict[str, Any]
    ) -> Self:
        encoder = TypeAdapter(cls.encoder_type).validate_python(state)
        forest = Forest((folder / _TREES_FILE).read_bytes().decode(), len(encoder.features))
        return cls(settings, inputs, encoder, bool(state["listwise"]), forest)

    def permutation_changes(self, batch: Batch, donors: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each feature, and how far the scores move when every row takes its donor's value of it."""
        columns = self._filled(self._measure(batch))
        scores = self._predict(columns)
        for name, column in zip(self.encoder.features, columns, strict=True):
            kept = column.copy()
            column[:] = kept[donors]
            yield name, self._predict(columns) - scores
            column[:] = kept

    @classmethod
    def _bare(cls, training: Training, settings: TreeSettings) -> Self:
        """A ranker with no trees yet."""
        log = training.log
        thresholds = recent_click_thresholds(log, training.train, settings.retention)
        encoder, inputs = cls.prepare(training, settings, Context.fit(log, training.train, thresholds))
        listwise = has_lists(log) if settings.objective == "auto" else settings.objective == "lambdarank"
        return cls(settings, inputs, encoder, listwise, Forest("", len(encoder.features)))

    def _grow(self, training: Training, trees: int) -> None:
        settings = self.settings
        train = self._examples(training, training.train, settings.max_rows)
        judged = training.validation if trees and settings.patience else np.zeros_like(training.validation)
        validation = self._examples(training, judged, settings.max_rows // 3)
        self.encoder = self.encoder.fitted_to(train)
        train, validation = self._started(train), self._started(validation)
        rising = [settings.anchored and name in self.rising for name in self.encoder.features]
        self.forest = grow(train, validation, rising, settings, self.listwise, training, trees)

    def _examples(self, training: Training, mask: np.ndarray, limit: int) -> Examples:
        log = training.log
        rows, excess = sample_rows(training, mask, self.listwise, limit)
        batch = training.history.own(rows)
        columns = np.empty((len(self.encoder.features), len(rows)), np.float32)
        with task("Computing features", len(rows)) as advance:

            def fill(span: slice, part: Batch) -> None:
                columns[:, span] = self._filled(self._measure(part))
                advance(len(part))

            batch.in_parts(fill)
        offsets = np.full(len(rows), excess) + self.encoder.handicap(batch.candidates.position)
        return Examples(columns, offsets, log.clicked[rows], log.list_offsets(rows))

    def _started(self, examples: Examples) -> Examples:
        """With the encoder's `start` added to the offsets."""
        spans = row_spans(len(examples.start), ROWS_IN_CACHE)
        starts = in_threads(lambda rows: self.encoder.start(examples.columns[:, rows]), spans)
        return replace(examples, start=examples.start + np.concatenate([np.empty(0), *starts]))

    def _measure(self, batch: Batch) -> Mapping[str, np.ndarray]:
        return self.encoder.measure(self.encoder.context.as_in_training(batch), self.settings.retention)

    def _filled(self, measured: Mapping[str, np.ndarray]) -> np.ndarray:
        columns = np.array([measured[name] for name in self.encoder.features], np.float32)
        np.copyto(columns, self._stand_ins, where=np.isnan(columns))
        return columns

    def _predict(self, columns: np.ndarray) -> np.ndarray:
        return self.encoder.start(columns) + self.forest.predict(columns)
