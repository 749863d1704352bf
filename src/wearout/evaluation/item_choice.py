"""Item AUC: judging the choice of item where slates hold one, so that knowing only the user earns nothing.

Pooled AUC rewards telling keen users from the rest. GAUC fails too: a user's running click rate is highest
just after their clicks, so it scores far from 0.5 without knowing any item. Here a few of a user's
consecutive impressions on one surface form a slate, and all are scored at the time of the first. Whatever a
ranker knows about the user is then the same for all of them.
"""

from dataclasses import replace

import numpy as np

from wearout.data.log import run_offsets
from wearout.features.batch import LogHistory
from wearout.metrics.ranking import slate_metrics
from wearout.metrics.users import UserSums
from wearout.rankers.base import Ranker, score_in_parts
from wearout.rankers.position_bias import surface_keys

SLATE_SIZE = 4
"""Larger slates would give more pairs to compare, but score their last items on an older history."""


class ItemChoice:
    """Some impressions that were sent alone, gathered into slates."""

    def __init__(self, history: LogHistory, rows: np.ndarray):
        """`rows` are ascending indices of the history's log."""
        log = history.log
        users, surface = log.user.codes[rows], surface_keys(log, rows)
        order = np.lexsort((surface, users))
        runs = run_offsets(users[order], surface[order])
        place = np.arange(len(rows)) - np.repeat(runs[:-1], np.diff(runs))
        first = np.empty(len(rows), np.int64)  # For each row, the first row of its slate.
        first[order] = order[np.arange(len(rows)) - place % SLATE_SIZE]

        order = np.argsort(first, kind="stable")  # By user and then by the slate's time, as a batch must be.
        batch = history.own(rows)
        candidates = replace(batch.candidates[order], time=batch.candidates.time[first[order]])
        self._batch, self._clicked = replace(batch, candidates=candidates), log.clicked[rows[order]]
        self._offsets = run_offsets(first[order])
        self._first_rows = rows[first[order][self._offsets[:-1]]]
        self._users = log.user.codes[self._first_rows]
        self._by_ranker: dict[Ranker, np.ndarray] = {}

    def auc(self, ranker: Ranker, among: np.ndarray) -> UserSums:
        """The mean AUC within the slates that have both outcomes, and whose first row is `among` these."""
        if ranker not in self._by_ranker:
            scores = score_in_parts(ranker, self._batch)
            self._by_ranker[ranker] = slate_metrics(scores, self._clicked, self._offsets, ())["list_auc"]
        own = np.isin(self._first_rows, among)
        return UserSums.of(self._by_ranker[ranker][own], run_offsets(self._users[own]))
