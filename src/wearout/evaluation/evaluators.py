"""Held-out rows, and how a ranker's answers to them are marked."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from wearout.data.log import Log, run_offsets
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.sampled import catalogue_ranks, sampled_items, sampled_scores
from wearout.evaluation.selection_metric import Standing
from wearout.features.batch import Batch, LogHistory
from wearout.io.tables import log_frame
from wearout.metrics.ranking import has_lists, list_metrics, rank_metrics, reciprocal_ranks
from wearout.metrics.users import UserSums, list_sums, row_sums
from wearout.rankers.base import Ranker, score_in_parts
from wearout.rankers.effects import PositionBias

Marks = dict[str, UserSums]

DEBIASED = "debiased_rr"
"""The mean 1 / rank of the clicks, each weighted by how little attention its slot got (Joachims et al.,
WSDM 2017). Unlike MRR, it gives nothing for guessing where the old ranker put an item.
"""

_NEGATIVES_SEED = 0
"""Every ranker and every training seed meets the same negatives."""


@dataclass(eq=False)
class Evaluator(ABC):
    """Some rows of a log. Each sees all of the log's earlier events, as it would in production."""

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
    def answers(self, ranker: Ranker) -> np.ndarray:
        """The ranker's answer for each row."""

    @abstractmethod
    def mark(self, ranker: Ranker, answers: np.ndarray) -> Marks:
        """The metrics of the ranker's `answers`."""

    def part(self, among: np.ndarray) -> Self:
        """The exam that marks `answers[among]`, for a mask of whole lists."""
        return replace(self, rows=self.rows[among])

    def lists(self) -> tuple[int | None, dict[str, int]]:
        """How many lists there are, and how many each metric skips."""
        return len(self.rows), {}

    def frame(self, answers: dict[str, np.ndarray]) -> pl.DataFrame:
        """The rows, with a column for each model's answers."""
        wanted = ("user_id", "item_id", "timestamp", "impression_id", "position", "clicked")
        rows = log_frame(self.log.take(self.rows)).select(pl.selectors.by_name(*wanted, require_all=False))
        return self._with_answers(rows, answers)

    def _with_answers(self, rows: pl.DataFrame, answers: dict[str, np.ndarray]) -> pl.DataFrame:
        return rows.with_columns(pl.Series(name, scores) for name, scores in answers.items())


@dataclass(eq=False)
class ShownEvaluator(Evaluator):
    """Clicks against what was shown and ignored."""

    listwise: bool
    attention: PositionBias | None = None
    """The position bias found in training. With it, lists that have positions also get `DEBIASED`."""

    @property
    def headline(self) -> str:
        return "mrr" if self.listwise else "auc"

    @property
    def negatives(self) -> str:
        return "the items that were shown and ignored"

    @cached_property
    def offsets(self) -> np.ndarray:
        """Of the lists."""
        return self.log.list_offsets(self.rows)

    def answers(self, ranker: Ranker) -> np.ndarray:
        return score_in_parts(ranker, self._batch)

    def mark(self, ranker: Ranker, answers: np.ndarray) -> Marks:
        clicked, users = self.clicked, self.users
        if not self.listwise:
            return row_sums(answers, clicked, users, ranker.click_probability(answers))
        by_list = list_metrics(answers, clicked, self.offsets, self.protocol.cutoffs)
        marks = list_sums(by_list, users[self.offsets[:-1]]) | row_sums(answers, clicked, users)
        if self.attention is not None and self.log.position is not None:
            ranks = reciprocal_ranks(answers, clicked, self.offsets)
            marks[DEBIASED] = UserSums.of(ranks, run_offsets(users), self._click_weights)
        return marks

    def standing(self, answers: np.ndarray) -> Standing:
        """Of the clicks, weighted as for `DEBIASED`."""
        return Standing.of(answers, self.offsets, run_offsets(self.users), self._click_weights)

    def lists(self) -> tuple[int | None, dict[str, int]]:
        if not self.listwise:
            return None, {}
        clicks = np.add.reduceat(self.clicked, self.offsets[:-1], dtype=np.int64)
        none, only = (int(np.count_nonzero(clicks == count)) for count in (0, np.diff(self.offsets)))
        return len(clicks), {"mrr": none, "list_auc": none + only}

    @cached_property
    def _batch(self) -> Batch:
        return self.history.own(self.rows)

    @cached_property
    def _click_weights(self) -> np.ndarray:
        weights = self.clicked.astype(np.float64)
        if self.attention is not None and self.log.position is not None:
            weights[self.clicked] /= self.attention(self.log.position[self.rows[self.clicked]])
        return weights


class SampledEvaluator(Evaluator):
    """Each click against sampled items."""

    @property
    def negatives(self) -> str:
        return f"{self.protocol.negatives} items from the '{self.protocol.sampler}' sampler"

    def items(self) -> np.ndarray:
        """Item codes, in the shape of the answers: each row's own, then its negatives."""
        negatives, sampler = self.protocol.negatives, self.protocol.sampler
        return sampled_items(self.log, self.rows, negatives, sampler, _NEGATIVES_SEED)

    def answers(self, ranker: Ranker) -> np.ndarray:
        negatives, sampler = self.protocol.negatives, self.protocol.sampler
        return sampled_scores(ranker, self.log, self.rows, negatives, sampler, _NEGATIVES_SEED)

    def mark(self, ranker: Ranker, answers: np.ndarray) -> Marks:
        scores, users, size = answers.ravel(), self.users, answers.shape[1]
        clicked = np.arange(len(scores)) % size == 0
        by_list = list_metrics(scores, clicked, np.arange(len(users) + 1) * size, self.protocol.cutoffs)
        return list_sums(by_list, users) | row_sums(scores, clicked, np.repeat(users, size))

    def _with_answers(self, rows: pl.DataFrame, answers: dict[str, np.ndarray]) -> pl.DataFrame:
        """A list for each click: the click itself, then its negatives."""
        items = self.items()
        click, place = np.divmod(np.arange(items.size), items.shape[1])
        lists = rows[click].with_columns(
            item_id=self.log.item.vocabulary.values.gather(items.ravel()),
            impression_id=click,
            clicked=(place == 0).view(np.int8),
        )
        return super()._with_answers(lists, {name: scores.ravel() for name, scores in answers.items()})


class CatalogueEvaluator(Evaluator):
    """Each click against every other item."""

    @property
    def negatives(self) -> str:
        return "the whole catalogue" + (", less the user's earlier items" if self._unseen else "")

    @property
    def _unseen(self) -> bool:
        return self.protocol.sampler.startswith("unseen")

    def answers(self, ranker: Ranker) -> np.ndarray:
        counts = catalogue_ranks(ranker, self.log, self.rows, unseen=self._unseen)
        return np.column_stack(np.broadcast_arrays(*counts))

    def mark(self, ranker: Ranker, answers: np.ndarray) -> Marks:
        higher, tied, total = answers.T
        return list_sums(rank_metrics(higher, tied, total, self.protocol.cutoffs), self.users)

    def _with_answers(self, rows: pl.DataFrame, answers: dict[str, np.ndarray]) -> pl.DataFrame:
        """Each click's expected rank, in place of a score."""
        ranks = {f"{name}_rank": 1 + counts[:, 0] + counts[:, 1] / 2 for name, counts in answers.items()}
        return super()._with_answers(rows, ranks)


def evaluator_for(history: LogHistory, mask: np.ndarray, protocol: Protocol) -> Evaluator:
    """The exam that suits the log, on the masked rows."""
    log = history.log
    if log.has_non_clicks:
        return ShownEvaluator(history, np.flatnonzero(mask & log.shown), protocol, has_lists(log))
    rows = np.flatnonzero(mask & log.shown & _has_past(log))
    return (CatalogueEvaluator if protocol.catalogue else SampledEvaluator)(history, rows, protocol)


def _has_past(log: Log) -> np.ndarray:
    return log.time > np.repeat(log.time[log.user_offsets[:-1]], np.diff(log.user_offsets))
