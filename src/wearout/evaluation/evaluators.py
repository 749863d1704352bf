"""Evaluators: each scores some held-out rows with a ranker, and turns the scores into metrics."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from wearout.data.log import Log, run_offsets
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.sampled import catalogue_ranks, sampled_items, sampled_scores
from wearout.evaluation.selection_metric import SelectionMetric
from wearout.features.batch import Batch, LogHistory
from wearout.io.tables import log_frame
from wearout.metrics.ranking import has_slates, rank_metrics, reciprocal_ranks, slate_metrics
from wearout.metrics.users import UserSums, row_sums, slate_sums
from wearout.rankers.base import Ranker, Training, score_in_parts
from wearout.rankers.effects import PositionBias
from wearout.training.model_selector import ValidationScore

Metrics = dict[str, UserSums]

DEBIASED = "debiased_rr"
"""The mean 1 / rank of the clicks, each weighted by 1 / the bias of its position (Joachims et al., WSDM
2017). Unlike MRR, it gives nothing for guessing where the logging ranker put an item.
"""

_NEGATIVES_SEED = 0
"""Every ranker and every training seed is tested against the same negatives."""


@dataclass(eq=False)
class Evaluator(ABC):
    """Evaluates rankers on some rows of a log. Each row sees all earlier events, as in production."""

    history: LogHistory
    rows: np.ndarray
    """Ascending indices."""
    protocol: Protocol

    def __post_init__(self) -> None:
        self.log = self.history.log
        self.users, self.clicked = self.log.user.codes[self.rows], self.log.clicked[self.rows]

    @property
    def headline(self) -> str:
        """The metric that conclusions rest on."""
        return "mrr"

    @property
    @abstractmethod
    def negatives(self) -> str:
        """What a click is ranked against, in words."""

    @abstractmethod
    def predict(self, ranker: Ranker) -> np.ndarray:
        """The ranker's output for each row: a score, the scores of a sample, or a rank."""

    @abstractmethod
    def evaluate(self, ranker: Ranker, scores: np.ndarray) -> Metrics:
        """The metrics of what `predict` returned."""

    def headline_metric(self, ranker: Ranker) -> UserSums:
        return self.evaluate(ranker, self.predict(ranker))[self.headline]

    def selection_metric(self, ranker: Ranker, training: Training) -> ValidationScore:
        """The metric by which `auto` compares rankers that were fitted on `training`."""
        return self.headline_metric(ranker)

    def use_position_bias(self, position_bias: PositionBias | None) -> None:
        """Also report `DEBIASED` from now on, if the rows are slates with positions."""
        return

    def part(self, among: np.ndarray) -> Self:
        """The evaluator for `scores[among]`, where `among` is a mask of whole slates."""
        return replace(self, rows=self.rows[among])

    def slate_counts(self) -> tuple[int | None, dict[str, int]]:
        """How many slates there are, and how many each metric skips."""
        return len(self.rows), {}

    def frame(self, scores: dict[str, np.ndarray]) -> pl.DataFrame:
        """The rows, with a column for each model's scores."""
        wanted = ("user_id", "item_id", "timestamp", "impression_id", "position", "clicked")
        rows = log_frame(self.log.take(self.rows)).select(pl.selectors.by_name(*wanted, require_all=False))
        return self._with_scores(rows, scores)

    def _with_scores(self, rows: pl.DataFrame, scores: dict[str, np.ndarray]) -> pl.DataFrame:
        return rows.with_columns(pl.Series(name, own) for name, own in scores.items())


@dataclass(eq=False)
class ShownEvaluator(Evaluator):
    """Ranks clicks against the impressions that were ignored."""

    listwise: bool
    position_bias: PositionBias | None = None
    """The position bias found in training. With it, slates that have positions also get `DEBIASED`."""

    @property
    def headline(self) -> str:
        return "mrr" if self.listwise else "auc"

    @property
    def negatives(self) -> str:
        return "the items that were shown and ignored"

    @cached_property
    def offsets(self) -> np.ndarray:
        """The offsets of the slates among the rows."""
        return self.log.list_offsets(self.rows)

    def predict(self, ranker: Ranker) -> np.ndarray:
        return score_in_parts(ranker, self._batch)

    def evaluate(self, ranker: Ranker, scores: np.ndarray) -> Metrics:
        clicked, users = self.clicked, self.users
        if not self.listwise:
            return row_sums(scores, clicked, users, ranker.click_probability(scores))
        by_slate = slate_metrics(scores, clicked, self.offsets, self.protocol.cutoffs)
        metrics = slate_sums(by_slate, users[self.offsets[:-1]]) | row_sums(scores, clicked, users)
        if self.position_bias is not None and self.log.position is not None:
            ranks = reciprocal_ranks(scores, clicked, self.offsets)
            metrics[DEBIASED] = UserSums.of(
                ranks, run_offsets(users), self._click_weights(self.position_bias)
            )
        return metrics

    def selection_metric(self, ranker: Ranker, training: Training) -> ValidationScore:
        if not (self.listwise and len(self.rows)):
            return self.headline_metric(ranker)
        weights = self._click_weights(PositionBias.fit(training, ranker.settings.retention))
        return SelectionMetric.of(self.predict(ranker), self.offsets, run_offsets(self.users), weights)

    def use_position_bias(self, position_bias: PositionBias | None) -> None:
        self.position_bias = position_bias

    def slate_counts(self) -> tuple[int | None, dict[str, int]]:
        if not self.listwise:
            return None, {}
        clicks = np.add.reduceat(self.clicked, self.offsets[:-1], dtype=np.int64)
        no_click = int(np.count_nonzero(clicks == 0))
        all_clicked = int(np.count_nonzero(clicks == np.diff(self.offsets)))
        return len(clicks), {"mrr": no_click, "list_auc": no_click + all_clicked}

    @cached_property
    def _batch(self) -> Batch:
        return self.history.own(self.rows)

    def _click_weights(self, position_bias: PositionBias) -> np.ndarray:
        """1 / the bias of its position for each click, and 0 for the other rows."""
        weights = self.clicked.astype(np.float64)
        if self.log.position is not None:
            weights[self.clicked] /= position_bias(self.log.position[self.rows[self.clicked]])
        return weights


class SampledEvaluator(Evaluator):
    """Ranks each click against sampled items."""

    @property
    def negatives(self) -> str:
        return f"{self.protocol.negatives} items from the '{self.protocol.sampler}' sampler"

    def items(self) -> np.ndarray:
        """Item codes, in the shape of the scores: each row's own, then its negatives."""
        negatives, sampler = self.protocol.negatives, self.protocol.sampler
        return sampled_items(self.log, self.rows, negatives, sampler, _NEGATIVES_SEED)

    def predict(self, ranker: Ranker) -> np.ndarray:
        negatives, sampler = self.protocol.negatives, self.protocol.sampler
        return sampled_scores(ranker, self.log, self.rows, negatives, sampler, _NEGATIVES_SEED)

    def evaluate(self, ranker: Ranker, scores: np.ndarray) -> Metrics:
        users, size = self.users, scores.shape[1]
        scores = scores.ravel()
        clicked = np.arange(len(scores)) % size == 0
        by_slate = slate_metrics(scores, clicked, np.arange(len(users) + 1) * size, self.protocol.cutoffs)
        return slate_sums(by_slate, users) | row_sums(scores, clicked, np.repeat(users, size))

    def _with_scores(self, rows: pl.DataFrame, scores: dict[str, np.ndarray]) -> pl.DataFrame:
        """A slate for each click: the click itself, then its negatives."""
        items = self.items()
        click, place = np.divmod(np.arange(items.size), items.shape[1])
        slates = rows[click].with_columns(
            item_id=self.log.item.vocabulary.values.gather(items.ravel()),
            impression_id=click,
            clicked=(place == 0).view(np.int8),
        )
        return super()._with_scores(slates, {name: own.ravel() for name, own in scores.items()})


class CatalogueEvaluator(Evaluator):
    """Ranks each click against every other item. It predicts counts: higher, tied and in all."""

    @property
    def negatives(self) -> str:
        return "the whole catalogue" + (", less the user's earlier items" if self._unseen else "")

    @property
    def _unseen(self) -> bool:
        return self.protocol.sampler.startswith("unseen")

    def predict(self, ranker: Ranker) -> np.ndarray:
        counts = catalogue_ranks(ranker, self.log, self.rows, unseen=self._unseen)
        return np.column_stack(np.broadcast_arrays(*counts))

    def evaluate(self, ranker: Ranker, scores: np.ndarray) -> Metrics:
        higher, tied, total = scores.T
        return slate_sums(rank_metrics(higher, tied, total, self.protocol.cutoffs), self.users)

    def _with_scores(self, rows: pl.DataFrame, scores: dict[str, np.ndarray]) -> pl.DataFrame:
        """Each click's expected rank, in place of a score."""
        ranks = {f"{name}_rank": 1 + counts[:, 0] + counts[:, 1] / 2 for name, counts in scores.items()}
        return super()._with_scores(rows, ranks)


def evaluator_for(history: LogHistory, mask: np.ndarray, protocol: Protocol) -> Evaluator:
    """The evaluator that suits the log, on the masked rows."""
    log = history.log
    if log.has_non_clicks:
        return ShownEvaluator(history, np.flatnonzero(mask & log.shown), protocol, has_slates(log))
    rows = np.flatnonzero(mask & log.shown & _has_past(log))
    return (CatalogueEvaluator if protocol.catalogue else SampledEvaluator)(history, rows, protocol)


def _has_past(log: Log) -> np.ndarray:
    """A mask of the rows that come after their user's first event."""
    return log.time > np.repeat(log.time[log.user_offsets[:-1]], np.diff(log.user_offsets))
