"""The interface that rules, trees and networks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from wearout.data.log import DAY, OPTIONAL_COLUMNS, Log
from wearout.errors import InputError
from wearout.features.batch import Batch, LogHistory
from wearout.features.sweep import RETENTION_DAYS
from wearout.rankers.leaks import refuse_leaks
from wearout.runtime.progress import task

ROWS_AT_ONCE = 500_000


class Settings(BaseModel):
    """A ranker's settings. `--set`, TOML files and the docs all derive from the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    retention_days: float = Field(
        default=RETENTION_DAYS, gt=0, le=36_500, description="How long an event is remembered."
    )

    @property
    def retention(self) -> int:
        """In microseconds."""
        return round(self.retention_days * DAY)


@dataclass(frozen=True, eq=False)
class Training:
    """What a ranker may learn from. The log has no test rows; any row may serve as a later row's past."""

    log: Log
    train: np.ndarray
    """A mask of the rows to fit."""
    validation: np.ndarray
    """A mask of the rows for early stopping and for choosing. It may be empty."""
    seed: int = 0
    checkpoints: Path | None = None
    """Where a long fit may keep what it needs to resume."""
    deadline: float = math.inf
    """The `time.monotonic()` at which a fit that can stop early should do so."""

    def __post_init__(self) -> None:
        if not (isinstance(self.seed, int | np.integer) and 0 <= self.seed < 2**31):
            raise InputError(f"The seed must be a whole number from 0 to {2**31 - 1}, not {self.seed!r}.")

    @cached_property
    def memo(self) -> dict[object, Any]:
        """For what several rankers work out from the rows to fit."""
        return {}

    @cached_property
    def history(self) -> LogHistory:
        return LogHistory(self.log)

    def sharing(self, **changes: Any) -> "Training":
        """With some fields other than `log` changed. What has been prepared is taken to hold still."""
        changed = replace(self, **changes)
        vars(changed).update(history=self.history, memo=self.memo)
        return changed

    def without_validation(self) -> "Training":
        """With the validation rows among those to fit. What it adds to `memo` stays its own."""
        whole = self.sharing(train=self.train | self.validation, validation=np.zeros_like(self.validation))
        vars(whole).update(memo=dict(self.memo))
        return whole

    @property
    def click_rate(self) -> float:
        """Of the rows to fit."""
        return float(self.log.clicked[self.train].mean())


class Ranker(ABC):
    """Scores candidates given a past. A score depends on no other candidate, and only on earlier events."""

    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    needs_non_clicks: ClassVar[bool] = True

    def __init__(self, settings: Settings, inputs: frozenset[str] = frozenset()):
        self.settings = settings
        self.inputs = inputs
        """The optional log columns that it was fitted with, and so must be given."""

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        """The log's optional columns that a fit may take as inputs."""
        return log.columns

    @classmethod
    def check(cls, log: Log) -> None:
        """Raise `InputError` if this ranker cannot learn from such a log."""
        if cls.needs_non_clicks and not log.has_non_clicks:
            raise InputError(
                f"'{cls.name}' learns from items that were shown and ignored, and this log has only clicks. "
                "Give a log with a 'clicked' or 'event' column, or choose another model."
            )
        refuse_leaks(log, cls.reads(log))

    @classmethod
    @abstractmethod
    def fit(cls, training: Training, settings: Any) -> "Ranker":
        """Learn from a log that passed `check`. `settings` is a `settings_type`."""

    def refit(self, training: Training) -> "Ranker":
        """The same kind of ranker, fitted anew on a log that has grown, its validation rows included."""
        return self.fit(training.without_validation(), self.settings)

    @abstractmethod
    def score(self, batch: Batch) -> np.ndarray:
        """One finite float64 for each candidate; higher is better. Safe to call from several threads."""

    def click_probability(self, scores: np.ndarray) -> np.ndarray | None:
        """The chance of a click that each score stands for, if scores have that meaning."""
        return None

    def explain(self, batch: Batch) -> dict[str, np.ndarray]:
        """Named quantities behind the scores, each with a row for each candidate."""
        return {}

    @property
    def feature_kinds(self) -> Mapping[str, Literal["number", "label"]]:
        """Which of `inputs` are `--feature` columns."""
        return {}

    @property
    def groups(self) -> frozenset[str]:
        """Which of `inputs` are `--group` columns."""
        return self.inputs.difference(OPTIONAL_COLUMNS, self.feature_kinds)

    @property
    def candidate_inputs(self) -> frozenset[str]:
        """The `inputs` that candidates must have."""
        return self.inputs - {"position"}

    @property
    def history_inputs(self) -> frozenset[str]:
        """The `inputs` that past events must have."""
        return self.inputs & {"position", "category"} | self.groups

    @property
    def clicks_only(self) -> bool:
        """Whether it was fitted on a log of nothing but clicks."""
        return False

    @property
    def memory(self) -> int | None:
        """How far back it looks, in microseconds; None if only the number of events is bounded."""
        return self.settings.retention

    @abstractmethod
    def save(self, folder: Path) -> dict[str, Any]:
        """Write any data files into `folder`, and return the rest of what was learned as JSON values."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, settings: Any, inputs: frozenset[str], state: dict[str, Any]) -> Self:
        """Undo `save`. The files have passed their checksums; the folder may vanish once this returns."""


def score_in_parts(ranker: Ranker, batch: Batch) -> np.ndarray:
    """Score any number of candidates, in bounded memory and with a progress bar."""
    scores = np.empty(len(batch))
    with task("Scoring", len(batch)) as advance:
        for rows, part in batch.parts(ROWS_AT_ONCE) if len(batch) else ():
            scores[rows] = ranker.score(part)
            advance(len(part))
    return scores
