"""Evaluators: each scores some held-out rows with a ranker, and turns the scores into metrics."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from wearout.data.log import Log, run_offsets
from wearout.evaluation.item_choice import ItemChoice
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.sampled import catalogue_ranks, sampled_items, sampled_scores
from wearout.evaluation.selection_metric import SelectionMetric
from wearout.features.batch import Batch, LogHistory
from wearout.io.tables import log_frame
from wearout.metrics.ranking import has_slates, rank_metrics, reciprocal_ranks, sent_alone, slate_metrics
from wearout.metrics.users import UserSums, row_sums, slate_sums
from wearout.rankers.base import Ranker, Training, score_in_parts
from wearout.rankers.position_bias import PositionBias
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

    def selection_metric(self, ranker: Ranker) -> ValidationScore:
        """The metric by which `auto` compares rankers."""
        return self.headline_metric(ranker)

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

    training: Training
    """The rows from which position bias is estimated."""
    listwise: bool
    """Whether the rows are judged as slates."""
    alone: np.ndarray
    """A mask of the log's rows on surfaces that show one item at a time. Metrics within slates skip them."""
    item_choice: ItemChoice | None
    """Those of the rows that are `alone`, if there are any."""

    @property
    def headline(self) -> str:
        return "mrr" if self.listwise else "item_auc"

    @property
    def fairest_metric(self) -> str:
        """The headline metric, or `DEBIASED` if position bias would distort that."""
        return DEBIASED if self.listwise and self.log.position is not None else self.headline

    def surface(self, among: np.ndarray) -> Self:
        """Like `part`, for the rows of one surface, which are judged in the way that suits them."""
        if self.alone[self.rows[among]].any():
            return replace(self, rows=self.rows[among], listwise=False)
        return replace(self, rows=self.rows[among], listwise=True, item_choice=None)

    @property
    def negatives(self) -> str:
        return "the items that were shown and ignored"

    @cached_property
    def offsets(self) -> np.ndarray:
        """The offsets of the slates among the rows."""
        return self.log.slate_offsets(self.rows)

    def predict(self, ranker: Ranker) -> np.ndarray:
        return score_in_parts(ranker, self._batch)

    def evaluate(self, ranker: Ranker, scores: np.ndarray) -> Metrics:
        metrics = self._slate_metrics(scores, self.protocol.cutoffs) if self.listwise else {}
        if self.item_choice is not None:
            metrics["item_auc"] = self.item_choice.auc(ranker, self.rows)
        probability = None if self.listwise else ranker.click_probability(scores)
        metrics |= row_sums(scores, self.clicked, self.users, probability)
        if self.fairest_metric == DEBIASED:
            metrics[DEBIASED] = self._debiased_rr(scores)
        return metrics

    def evaluate_fairest(self, ranker: Ranker, scores: np.ndarray) -> UserSums:
        """The `fairest_metric` alone."""
        if self.item_choice is not None and not self.listwise:
            return self.item_choice.auc(ranker, self.rows)
        return self._debiased_rr(scores) if self.fairest_metric == DEBIASED else self._mrr(scores)

    def headline_metric(self, ranker: Ranker) -> UserSums:
        if self.item_choice is not None and not self.listwise:
            return self.item_choice.auc(ranker, self.rows)
        return self._mrr(self.predict(ranker))

    def selection_metric(self, ranker: Ranker) -> ValidationScore:
        if not (self.listwise and len(self.rows)):
            return self.headline_metric(ranker)
        scores = self.predict(ranker)
        return SelectionMetric.of(scores, self.offsets, run_offsets(self.users), self._click_weights)

    def slate_counts(self) -> tuple[int | None, dict[str, int]]:
        if not self.listwise:
            return None, {}
        clicks = np.add.reduceat(self.clicked, self.offsets[:-1], dtype=np.int64)[self._is_slate]
        no_click = int(np.count_nonzero(clicks == 0))
        all_clicked = int(np.count_nonzero(clicks == np.diff(self.offsets)[self._is_slate]))
        return len(clicks), {"mrr": no_click, "list_auc": no_click + all_clicked}

    def _slate_metrics(self, scores: np.ndarray, cutoffs: Sequence[int]) -> Metrics:
        by_slate = slate_metrics(scores, self.clicked, self.offsets, cutoffs)
        by_slate = {name: values[self._is_slate] for name, values in by_slate.items()}
        return slate_sums(by_slate, self.users[self.offsets[:-1]][self._is_slate])

    def _mrr(self, scores: np.ndarray) -> UserSums:
        return self._slate_metrics(scores, ())["mrr"]

    def _debiased_rr(self, scores: np.ndarray) -> UserSums:
        ranks = reciprocal_ranks(scores, self.clicked, self.offsets)
        return UserSums.of(ranks, run_offsets(self.users), self._click_weights)

    @cached_property
    def _is_slate(self) -> np.ndarray:
        """For each run of `offsets`, whether it is on a surface that shows several items together."""
        return ~self.alone[self.rows[self.offsets[:-1]]]

    @cached_property
    def _batch(self) -> Batch:
        return self.history.own(self.rows)

    @cached_property
    def _click_weights(self) -> np.ndarray:
        """1 / the bias of its position for each click in a slate, and 0 for the other rows."""
        counted = self.clicked & ~self.alone[self.rows]
        weights = counted.astype(np.float64)
        weights[counted] /= PositionBias.fit(self.training).at(self.log, self.rows[counted])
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


def evaluator_for(history: LogHistory, mask: np.ndarray, protocol: Protocol, training: Training) -> Evaluator:
    """The evaluator that suits the log, on the masked rows, for rankers that were fitted on `training`."""
    log = history.log
    if log.has_non_clicks:
        rows, listwise, alone = np.flatnonzero(mask & log.shown), has_slates(log), sent_alone(log)
        singles = rows[alone[rows]]
        item_choice = ItemChoice(history, singles) if len(singles) or not listwise else None
        return ShownEvaluator(history, rows, protocol, training, listwise, alone, item_choice)
    rows = np.flatnonzero(mask & log.shown & _has_past(log))
    return (CatalogueEvaluator if protocol.catalogue else SampledEvaluator)(history, rows, protocol)


def _has_past(log: Log) -> np.ndarray:
    """A mask of the rows that come after their user's first event."""
    return log.time > np.repeat(log.time[log.user_offsets[:-1]], np.diff(log.user_offsets))
