"""The `Ranker` interface, which rules, trees and networks share, and the data that a ranker is fitted on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, Field

from wearout.data.log import DAY, Log
from wearout.data.schema import OPTIONAL_COLUMNS
from wearout.errors import InputError
from wearout.features.batch import Batch, Candidates, ItemVectors, LogHistory
from wearout.features.sweep import RETENTION_DAYS
from wearout.runtime.progress import task

ROWS_AT_ONCE = 500_000
"""About the most candidates that one call of `Ranker.score` is given, which bounds its memory."""


class Settings(BaseModel):
    """A ranker's settings. `--set`, TOML files and tuning ranges all derive from the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    retention_days: float = Field(
        default=RETENTION_DAYS, gt=0, le=36_500, description="How long an event is remembered."
    )

    @property
    def retention(self) -> int:
        """`retention_days` in microseconds."""
        return round(self.retention_days * DAY)


@dataclass(frozen=True, eq=False)
class Training:
    """The data that a ranker may learn from.

    The log holds no test rows. Any of its rows may serve as history for a later row.
    """

    log: Log
    train: np.ndarray
    """A mask of the rows to fit."""
    validation: np.ndarray
    """A mask of the rows for early stopping and model selection. It may select no row."""
    seed: int = 0
    checkpoints: Path | None = None
    """A folder in which a long fit may save its progress, so as to resume after a kill."""
    deadline: float = math.inf
    """The `time.monotonic()` at which an iterative fit should stop. Finite only under `--time-budget`."""

    def __post_init__(self) -> None:
        if not (isinstance(self.seed, int | np.integer) and 0 <= self.seed < 2**31):
            raise InputError(f"The seed must be a whole number from 0 to {2**31 - 1}, not {self.seed!r}.")

    @cached_property
    def memo(self) -> dict[object, Any]:
        """A cache for results that several rankers compute from the training rows, such as position bias."""
        return {}

    @cached_property
    def history(self) -> LogHistory:
        """The log, prepared for computing features."""
        return LogHistory(self.log)

    def sharing(self, **changes: Any) -> "Training":
        """A copy with some fields other than `log` changed, which shares this one's `history` and `memo`."""
        changed = replace(self, **changes)
        vars(changed).update(history=self.history, memo=self.memo)
        return changed

    def with_history(self, history: LogHistory) -> "Training":
        """A copy that reuses `history`, and so its item counts, if that is of the same log."""
        reusing = replace(self)
        if history.log is self.log:
            vars(reusing).update(history=history)
        return reusing

    def without_validation(self) -> "Training":
        """A copy that trains on the validation rows too. Its `memo` is a copy of this one's."""
        whole = self.sharing(train=self.train | self.validation, validation=np.zeros_like(self.validation))
        vars(whole).update(memo=dict(self.memo))
        return whole

    @property
    def click_rate(self) -> float:
        """The share of the training rows that were clicked."""
        return float(self.log.clicked[self.train].mean())


@dataclass(frozen=True)
class FitCosts:
    """What a fit cost, beyond its total time, for rankers that train in epochs."""

    epoch_seconds: tuple[float, ...] = ()
    peak_memory: int | None = None
    """In bytes. Known only if a separate process did the training."""


class Retriever(Protocol):
    """Scores a whole catalogue quickly: an item gets its best dot product with a user's queries."""

    @property
    def is_exact(self) -> bool:
        """Whether these scores order items as the ranker's do. If not, they serve to pick a shortlist."""

    def queries(self, batch: Batch) -> np.ndarray:
        """The query vectors [candidates, queries, width] of each candidate's user, at its time."""

    def item_vectors(
        self, items: Candidates, embeddings: ItemVectors | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct item vectors, a bias to add to each one's score, and each item's index among them."""


class Ranker(ABC):
    """Scores candidates given a history. A score depends only on earlier events, not on other candidates.

    A subclass must write `fit`, `score`, `save` and `load`. Everything else has a default.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    needs_non_clicks: ClassVar[bool] = True
    """Whether it can learn only from a log that also records the impressions that were ignored."""
    personalised: ClassVar[bool] = True
    """False if every user gets the same score for an item at a given time."""
    training_notes: tuple[str, ...] = ()
    """What the saved model should record about its training, such as that a time budget cut it short."""
    model_id: str | None = None
    """The id of the saved model that it was loaded from, if any."""
    trained_until: int | None = None
    """The time of the newest event in the log that it was trained on, in microseconds, if that is known."""
    similar_threshold: float | None = None
    """The threshold of the near-duplicates that it was trained with, if embeddings gave its `similar`."""

    def __init__(self, settings: Settings, inputs: frozenset[str] = frozenset()):
        self.settings = settings
        self.inputs = inputs
        """The optional log columns that it was fitted with, and so must be given."""

    # Fitting

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        """The log's optional columns that a fit may take as inputs. These are checked for label leaks."""
        return log.columns

    @classmethod
    def check(cls, log: Log) -> None:
        """Raise `InputError` if this ranker cannot learn from such a log."""
        if cls.needs_non_clicks and not log.has_non_clicks:
            raise InputError(
                f"'{cls.name}' learns from items that were shown and ignored, and this log has only clicks. "
                "Give a log with a 'clicked' or 'event' column, or choose another model."
            )

    @classmethod
    @abstractmethod
    def fit(cls, training: Training, settings: Any) -> "Ranker":
        """Learn from a log that passed `check`. `settings` is a `settings_type`."""

    def refit(self, training: Training) -> "Ranker":
        """The same kind of ranker, fitted again on all rows of a log, its validation rows included."""
        return self.fit(training.without_validation(), self.settings)

    @property
    def fit_costs(self) -> FitCosts:
        """What the fit cost. A saved model does not record this."""
        return FitCosts()

    # Scoring

    @abstractmethod
    def score(self, batch: Batch) -> np.ndarray:
        """One finite float64 for each candidate; higher is better. Safe to call from several threads."""

    def uncorrected_score(self, batch: Batch) -> np.ndarray:
        """The score without any popularity correction, for tests against negatives sampled by popularity."""
        return self.score(batch)

    def click_probability(self, scores: np.ndarray) -> np.ndarray | None:
        """The probability of a click that each score stands for, or None if scores have no such meaning."""
        return None

    @property
    def retriever(self) -> Retriever | None:
        """A faster way to search a catalogue than scoring every item, if the ranker has one."""
        return None

    @property
    def known_items(self) -> pl.Series | None:
        """The ids of the items that the model itself holds, which `recommend` adds to the catalogue."""
        return None

    # Explaining

    def explain(self, batch: Batch) -> dict[str, np.ndarray]:
        """Named quantities behind the scores, each with a row for each candidate."""
        return {}

    def feature_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        """Every input that the model computes, by name, with NaN for a missing value."""
        return {}

    def permutation_changes(self, batch: Batch, donors: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each feature's name, and how the scores change when row `i` takes its value from `donors[i]`."""
        return iter(())

    def without_fatigue(self) -> dict[str, Any] | None:
        """The changes to the settings that give the same model without its fatigue features, if any do."""
        return None

    @property
    def click_thresholds(self) -> tuple[int, int] | None:
        """The fewest earlier clicks of a medium and of a heavy user, if the model groups users so."""
        return None

    # Inputs

    @property
    def feature_kinds(self) -> Mapping[str, Literal["number", "label"]]:
        """The `inputs` that are `--feature` columns, and what each holds."""
        return {}

    @property
    def groups(self) -> frozenset[str]:
        """The `inputs` that are `--group` columns."""
        others = (*OPTIONAL_COLUMNS, *self.feature_kinds, *self.segments, *self.outcomes, "embedding")
        return self.inputs.difference(others)

    @property
    def many_valued(self) -> frozenset[str]:
        """The `groups` of which it counts every value of a list. Of the others it counts the first."""
        return frozenset()

    @property
    def segments(self) -> frozenset[str]:
        """The `inputs` that are `--by` columns."""
        return frozenset()

    @property
    def outcomes(self) -> frozenset[str]:
        """The `inputs` that are `--outcome` columns, which only past events have."""
        return frozenset()

    @property
    def candidate_inputs(self) -> frozenset[str]:
        """The `inputs` that candidates must have."""
        return self.inputs - {"position"} - self.outcomes

    @property
    def history_inputs(self) -> frozenset[str]:
        """The `inputs` that past events must have."""
        return (self.inputs & {"position", "category", "surface"}) | self.groups | self.outcomes

    @property
    def essential_inputs(self) -> frozenset[str]:
        """The `inputs` without which it cannot rank at all. A live request may lack any of the others."""
        return frozenset()

    @property
    def clicks_only(self) -> bool:
        """Whether it was fitted on a log of nothing but clicks."""
        return False

    @property
    def memory(self) -> int | None:
        """How far back it looks, in microseconds; None if only the number of events is bounded."""
        return self.settings.retention

    # Saving

    @abstractmethod
    def save(self, folder: Path) -> dict[str, Any]:
        """Write any data files into `folder`, and return the rest of what was learned as JSON values."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, settings: Any, inputs: frozenset[str], state: dict[str, Any]) -> Self:
        """Undo `save`. The files have passed their checksums; the folder may vanish once this returns."""

    def save_training_state(self, folder: Path) -> None:
        """Add to a checkpoint whatever `refit` and `fit_costs` need and `save` leaves out."""
        return

    def load_training_state(self, folder: Path) -> None:
        """Undo `save_training_state`, on a ranker that `load` returned."""
        return

    def score_cache_key(self) -> tuple[np.ndarray, ...] | None:
        """The learned parameters, if scoring is so slow that test scores are worth a checkpoint."""
        return None


def score_in_parts(ranker: Ranker, batch: Batch) -> np.ndarray:
    """Score any number of candidates, in bounded memory and with a progress bar."""
    scores = np.empty(len(batch))
    if not len(batch):
        return scores
    with task("Scoring", len(batch)) as advance:
        for rows, part in batch.parts(ROWS_AT_ONCE):
            scores[rows] = ranker.score(part)
            advance(len(part))
    return scores
