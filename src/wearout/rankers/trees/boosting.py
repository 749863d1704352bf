"""Growing trees with LightGBM: LambdaMART on lists, or a click classifier where lists hold one item."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from wearout.metrics.ranking import auc, list_metrics
from wearout.rankers.base import Settings, Training
from wearout.rankers.trees.forest import Forest
from wearout.runtime.progress import notes, task

LONGEST_LIST = 10_000
"""LightGBM's limit. A longer list trains as several."""
_TREES_BETWEEN_CHECKS = 10
_NON_CLICKS_A_CLICK, _FEW_ROWS = 5, 100_000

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


class TreeSettings(Settings):
    preset: Literal["default", "paper"] = Field(
        "default", description="'paper': 100 trees, 20 leaves, 10 rows a leaf, rate 0.2, no regularisation."
    )
    trees: int = Field(400, ge=1, le=100_000, description="The most trees to grow.")
    leaves: int = Field(24, ge=2, le=1024, description="Leaves a tree.")
    leaf_rows: int = Field(200, ge=1, le=10**9, description="The fewest rows in a leaf.")
    learning_rate: float = Field(0.1, gt=0, le=1, description="The weight of each new tree.")
    l2: float = Field(50, ge=0, description="The L2 penalty on leaf values.")
    feature_share: float = Field(
        0.8, gt=0, le=1, description="The share of the features that each tree may use."
    )
    patience: int = Field(
        30, ge=0, description="Stop after this many trees with no gain on validation; 0 never stops."
    )
    anchored: bool = Field(
        True, description="Start from the item's click rate, and never let a higher one lower a score."
    )
    objective: Literal["auto", "lambdarank", "pointwise"] = Field(
        "auto", description="'auto' is pointwise only where most lists hold one item."
    )
    max_rows: int = Field(
        1_000_000, ge=100, description="Beyond this, train on a seeded sample of the lists."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return PAPER | values if values.get("preset") == "paper" else values


@dataclass(frozen=True, eq=False)
class Examples:
    columns: np.ndarray
    """float32 [features, rows], with no NaN."""
    start: np.ndarray
    """The score before any tree."""
    clicked: np.ndarray
    lists: np.ndarray
    """Offsets."""


def sample_rows(training: Training, mask: np.ndarray, listwise: bool, limit: int) -> tuple[np.ndarray, float]:
    """Indices of the masked rows that are worth training on, about `limit` at most.

    Also returns the log odds by which the sample overstates clicks.
    """
    log, rows, random = training.log, np.flatnonzero(mask), np.random.default_rng(training.seed)
    clicked, excess = log.clicked[rows], 0.0
    if listwise:  # Whole lists; only one with both outcomes has a gradient.
        offsets = log.list_offsets(rows)
        sizes, clicks = np.diff(offsets), np.add.reduceat(clicked, offsets[:-1], dtype=np.int64)
        chance = ((clicks > 0) & (clicks < sizes)).astype(np.float32)
    else:  # Beyond a few for each click, non-clicks add time but little knowledge.
        others = len(rows) - int(np.count_nonzero(clicked))
        share = min(max(_NON_CLICKS_A_CLICK * (len(rows) - others), _FEW_ROWS) / max(others, 1), 1)
        sizes, excess = np.ones(len(rows), np.int8), -np.log(share)
        chance = np.where(clicked, np.float32(1), np.float32(share))
    if (useful := round(np.sum(sizes * chance, dtype=np.float64))) > limit:
        chance *= limit / useful
        if sample_rows not in training.memo:
            notes.info("Trees learn from a seeded sample of about %s rows (max_rows).", f"{limit:,}")
        training.memo[sample_rows] = True
    return rows[np.repeat(random.random(len(chance), np.float32) < chance, sizes)], float(excess)


def grow(
    train: Examples,
    validation: Examples,
    rising: Sequence[bool],
    settings: TreeSettings,
    listwise: bool,
    training: Training,
    trees: int,
) -> Forest:
    """Up to `trees` trees: as many as do best on `validation`. No `rising` feature can lower a score."""
    if not trees or train.clicked.all() or not train.clicked.any() or not np.ptp(train.columns, axis=1).any():
        return Forest("", len(rising))
    import lightgbm

    parameters = _parameters(settings, listwise, rising, training.seed)
    groups = np.diff(np.union1d(train.lists, _cuts_in_long_lists(train.lists))) if listwise else None
    rows = lightgbm.Dataset(
        train.columns.T, train.clicked, group=groups, init_score=train.start, params=parameters
    )
    booster = lightgbm.Booster(parameters, rows)
    judge = _judge(validation, listwise) if settings.patience else None
    scores, scored = validation.start, 0  # By our own kernel, which needs no binned copy of the rows.
    best, best_quality = (0, judge(scores)) if judge and settings.anchored else (trees, -np.inf)
    with task("Growing trees", trees) as advance:
        for grown in range(1, trees + 1):
            exhausted = booster.update() and settings.feature_share == 1
            advance(1)
            if judge is not None and (exhausted or grown % _TREES_BETWEEN_CHECKS == 0 or grown == trees):
                if booster.num_trees() > scored:
                    newest = Forest(booster.model_to_string(start_iteration=scored), len(rising))
                    scores, scored = scores + newest.predict(validation.columns), booster.num_trees()
                if (quality := judge(scores)) > best_quality:
                    best, best_quality = grown, quality
                exhausted |= grown - best >= settings.patience
            if time.monotonic() > training.deadline and not exhausted:
                notes.info("The time budget ended the fit after %d trees.", grown)
                exhausted = True
            if exhausted:
                break
    return Forest(booster.model_to_string(num_iteration=best) if best else "", len(rising))


def _judge(examples: Examples, listwise: bool) -> Callable[[np.ndarray], float] | None:
    """Our own metric, since LightGBM's NDCG breaks ties by row order. None if the rows cannot judge."""
    if examples.clicked.all() or not examples.clicked.any():
        return None
    if listwise:
        return lambda scores: float(list_metrics(scores, examples.clicked, examples.lists, ())["map"].mean())
    return lambda scores: auc(scores, examples.clicked)


def _cuts_in_long_lists(offsets: np.ndarray) -> np.ndarray:
    long = np.flatnonzero(np.diff(offsets) > LONGEST_LIST)
    return np.array([cut for i in long for cut in range(offsets[i], offsets[i + 1], LONGEST_LIST)], np.int64)


def _parameters(settings: TreeSettings, listwise: bool, rising: Sequence[bool], seed: int) -> dict[str, Any]:
    return {
        "objective": "lambdarank" if listwise else "binary",
        "metric": "none",
        "num_leaves": settings.leaves,
        "min_data_in_leaf": settings.leaf_rows,
        "learning_rate": settings.learning_rate,
        "lambda_l2": settings.l2,
        "feature_fraction": settings.feature_share,
        "monotone_constraints": list(map(int, rising)),
        "max_bin": 127,
        "bin_construct_sample_cnt": 50_000,
        "use_missing": False,
        "feature_pre_filter": False,
        "seed": seed,
        "deterministic": True,
        "force_row_wise": True,
        "verbosity": -1,
    }
