"""Training trees with LightGBM: LambdaMART on slates, or a click classifier where slates hold one item."""

import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from wearout.rankers.base import Settings
from wearout.rankers.trees.forest import Forest
from wearout.runtime.progress import task
from wearout.runtime.threads import cores

LONGEST_SLATE = 10_000
"""LightGBM's limit on the size of a query group. A longer slate trains as several."""

_TREES_BETWEEN_CHECKS = 5
_SMALLEST_GAIN = 3e-4
"""More trees are kept only if they lower the log loss by this share of it."""
_FEWEST_CORES_FOR_THREADS = 4
"""With fewer cores, one thread boosts about as fast as several, and does not wait on busy neighbours."""
_MOST_EMPTY_ROUNDS = 10
"""Training ends after this many rounds in a row find no split, each with its own sample of the features."""

_BOOSTING = threading.Lock()
"""Held while LightGBM trains, because its number of threads is one setting for the whole process."""

PAPER = {
    "trees": 100,
    "leaves": 20,
    "leaf_rows": 10,
    "learning_rate": 0.2,
    "l2": 0,
    "feature_share": 1,
    "patience": 0,
    "anchored": False,
}
"""The FAR paper's settings, which `preset="paper"` applies."""


class TreeSettings(Settings):
    preset: Literal["default", "paper"] = Field(
        "default", description="'paper': 100 trees, 20 leaves, 10 rows a leaf, rate 0.2, no regularisation."
    )
    trees: int = Field(400, ge=1, le=100_000, description="The most trees to grow.")
    leaves: int = Field(24, ge=2, le=1024, description="Leaves a tree.")
    leaf_rows: int = Field(200, ge=1, le=10**9, description="The fewest rows in a leaf.")
    learning_rate: float = Field(0.2, gt=0, le=1, description="The weight of each new tree.")
    l2: float = Field(50, ge=0, description="The L2 penalty on leaf values.")
    feature_share: float = Field(
        0.8, gt=0, le=1, description="The share of the features that each tree may use."
    )
    patience: int = Field(
        15, ge=0, description="Stop after this many trees with no gain on validation; 0 never stops."
    )
    anchored: bool = Field(
        True, description="Start from the item's click rate, and never let a higher one lower a score."
    )
    objective: Literal["auto", "lambdarank", "pointwise"] = Field(
        "auto", description="'auto' is pointwise only where most slates hold one item."
    )
    max_rows: int = Field(
        1_000_000, ge=100, description="Beyond this, train on a seeded sample of the slates."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return PAPER | values if values.get("preset") == "paper" else values


@dataclass(frozen=True, eq=False)
class TreeExamples:
    """The rows that trees are trained or validated on."""

    columns: np.ndarray
    """The features, as float32 [features, rows] with no NaN."""
    init_score: np.ndarray
    """Each row's score before any tree."""
    clicked: np.ndarray
    slate_offsets: np.ndarray

    @property
    def has_both_outcomes(self) -> bool:
        return bool(self.clicked.any() and not self.clicked.all())


def train_booster(
    train: TreeExamples,
    validation: TreeExamples,
    *,
    settings: TreeSettings,
    most_trees: int,
    monotone: Sequence[bool],
    listwise: bool,
    seed: int,
    deadline: float,
) -> Forest:
    """Train up to `most_trees` trees, and keep as many as do best on `validation`.

    All the trees are kept if `settings.patience` is 0, or if the validation rows have only one outcome. A
    higher value of a feature that is `monotone` never lowers a score.
    """
    features = len(monotone)
    if not most_trees or not train.has_both_outcomes or not np.ptp(train.columns, axis=1).any():
        return Forest("", features)
    stopping = None
    if settings.patience and validation.has_both_outcomes:
        stopping = _EarlyStopping(validation, listwise, settings)
    parameters = _parameters(settings, listwise, monotone, seed)
    groups = _query_sizes(train.slate_offsets) if listwise else None
    with _BOOSTING, _sleeping_threads(), task("Training trees", most_trees) as advance:
        lightgbm = import_lightgbm()
        dataset = lightgbm.Dataset(
            train.columns.T, train.clicked, group=groups, init_score=train.init_score, params=parameters
        )
        booster = lightgbm.Booster(parameters | _boosting_threads(), dataset.construct())
        while booster.num_trees() < most_trees and _add_tree(booster, settings):
            advance(1)
            is_due = booster.num_trees() % _TREES_BETWEEN_CHECKS == 0
            if (stopping and is_due and stopping.check(booster)) or time.monotonic() > deadline:
                break
        if stopping:
            stopping.check(booster)
        kept = stopping.best_trees if stopping else booster.num_trees()
        text = booster.model_to_string(num_iteration=kept) if kept else ""
    # The text lists the parameters too, and the saved file must not depend on the machine.
    return Forest(re.sub(r"\[(num_threads|force_(col|row)_wise): \d+\]", r"[\1: 0]", text), features)


def _add_tree(booster: Any, settings: TreeSettings) -> bool:
    """Boost until a round finds a split, and return whether one did. LightGBM drops the other rounds."""
    for _ in range(_MOST_EMPTY_ROUNDS if settings.feature_share < 1 else 1):
        is_empty = booster.update()
        if not is_empty:
            return True
    return False


class _EarlyStopping:
    """Tracks how many trees do best on the validation rows.

    It goes by log loss, because a metric of ranks, such as NDCG, is too noisy on a few thousand slates. It
    scores with our own `Forest`, which needs no binned copy of the rows.
    """

    def __init__(self, examples: TreeExamples, listwise: bool, settings: TreeSettings):
        self._examples, self._listwise, self._patience = examples, listwise, settings.patience
        self._scores, self._scored_trees = examples.init_score, 0
        self.best_trees, self._first_losses = 0, self._losses(examples.init_score)
        # An anchored model ranks sensibly with no trees at all, so trees must beat that.
        self._best_quality = self._quality() if settings.anchored else -np.inf

    def check(self, booster: Any) -> bool:
        """Score the trees added since the last call, and return whether training should stop."""
        if booster.num_trees() > self._scored_trees:
            columns = self._examples.columns
            newest = Forest(booster.model_to_string(start_iteration=self._scored_trees), len(columns))
            self._scores, self._scored_trees = self._scores + newest.predict(columns), booster.num_trees()
            quality = self._quality()
            if quality > self._best_quality + _SMALLEST_GAIN:
                self.best_trees, self._best_quality = self._scored_trees, quality
        return self._scored_trees - self.best_trees >= self._patience

    def _quality(self) -> float:
        """The relative fall in log loss."""
        before, after = self._first_losses, self._losses(self._scores)
        gains = (before - after) / (before.mean() or 1)
        if self._listwise:  # LambdaMART does not minimise this loss, so the measure is cautious already.
            return float(gains.mean())
        # Less its standard error, because the best of many checks is otherwise often luck.
        return float(gains.mean() - gains.std() / np.sqrt(len(gains)))

    def _losses(self, scores: np.ndarray) -> np.ndarray:
        """Each row's log loss or, if listwise, each click's under a softmax over its slate."""
        clicked, offsets = self._examples.clicked, self._examples.slate_offsets
        if not self._listwise:
            return np.logaddexp(0, np.where(clicked, -scores, scores))
        return (np.repeat(np.logaddexp.reduceat(scores, offsets[:-1]), np.diff(offsets)) - scores)[clicked]


def import_lightgbm() -> ModuleType:
    """LightGBM, which is slow to import and needed only for training."""
    with _sleeping_threads():
        import lightgbm
    return lightgbm


@contextmanager
def _sleeping_threads() -> Iterator[None]:
    """Make LightGBM's idle threads sleep, unless the user has chosen a policy.

    By default OpenMP's threads spin between steps, which makes training several times slower when other
    processes need the cores. OpenMP reads this variable once, as it starts. It is removed afterwards, so that
    child processes do not inherit it.
    """
    is_ours = "OMP_WAIT_POLICY" not in os.environ
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop("OMP_WAIT_POLICY", None)


def _query_sizes(offsets: np.ndarray) -> np.ndarray:
    """The sizes of LightGBM's query groups: the slates, with any that is too long cut into several."""
    too_long = np.flatnonzero(np.diff(offsets) > LONGEST_SLATE)
    cuts = [cut for slate in too_long for cut in range(offsets[slate], offsets[slate + 1], LONGEST_SLATE)]
    return np.diff(np.union1d(offsets, np.array(cuts, np.int64)))


def _parameters(
    settings: TreeSettings, listwise: bool, monotone: Sequence[bool], seed: int
) -> dict[str, Any]:
    return {
        "objective": "lambdarank" if listwise else "binary",
        "metric": "none",
        "num_leaves": settings.leaves,
        "min_data_in_leaf": settings.leaf_rows,
        "learning_rate": settings.learning_rate,
        "lambda_l2": settings.l2,
        "feature_fraction": settings.feature_share,
        "monotone_constraints": list(map(int, monotone)),
        "max_bin": 127,
        "bin_construct_sample_cnt": 20_000,
        "use_missing": False,
        "feature_pre_filter": False,
        "seed": seed,
        "deterministic": True,
        "is_enable_sparse": False,  # Sparse histograms are summed in one block of rows for each thread.
        # With 0, OpenMP chooses: it obeys this variable, but not a container's CPU quota.
        "num_threads": 0 if "OMP_NUM_THREADS" in os.environ else cores(),
        "verbosity": -1,
    }


def boosts_on_one_thread() -> bool:
    return cores() < _FEWEST_CORES_FOR_THREADS


def _boosting_threads() -> dict[str, Any]:
    """How the work on histograms is shared out.

    Either way, one thread sums each bin in the order of the rows, so the number of cores cannot change the
    trees. Row-wise sums are faster, but several threads would each sum a block of the rows.
    """
    if boosts_on_one_thread():
        return {"force_row_wise": True, "num_threads": 1}
    return {"force_col_wise": True}
