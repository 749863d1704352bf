"""The path of one rank request: read the store, score, apply the rules, and reserve what is returned."""

import threading
from collections.abc import Callable

import numpy as np

from wearout.features.batch import Candidates
from wearout.rankers.base import Ranker
from wearout.serving.ingest import RankRequest, now
from wearout.serving.live_store import LiveStore
from wearout.serving.messages import Ranking
from wearout.serving.online_features import OnlineFeatures
from wearout.serving.replies import ranking_of
from wearout.serving.served_model import ServedModel
from wearout.serving.state.reservations import new_reservations
from wearout.serving.stores.base import Conflict, StoreUnavailable

_MOST_RESERVE_ATTEMPTS = 200
_RESERVE_LOCKS = 64

RankObserver = Callable[[RankRequest, Ranker, np.ndarray, np.ndarray], None]
"""Called after each rank with the request, the model, its scores, and the rows that are returned."""
_Returned = tuple[Candidates, np.ndarray]
"""A request's candidates, and the rows of those that the reply returns."""


class LiveRanking:
    """Answers rank requests from one store. It is safe to share between threads."""

    def __init__(self, live: LiveStore):
        self._live = live
        self._reserving = [threading.Lock() for _ in range(_RESERVE_LOCKS)]

    def answer(self, request: RankRequest, served: ServedModel, observer: RankObserver | None) -> Ranking:
        """Rank with the store or, while that is down, from the request and the cache alone."""
        if not request.item_ids:
            return Ranking([], False, [], [])
        self._live.requested_columns.update(("item_id",), request.columns)
        try:
            if served.policy.reserve:
                return self._rank_and_reserve(request, served, observer)
            return self._rank_online(request, served, observer)[0]
        except StoreUnavailable:
            features = OnlineFeatures(request, served, None, self._live.cache)
            return self._rank(request, served, features, observer)[0]

    def _rank_and_reserve(
        self, request: RankRequest, served: ServedModel, observer: RankObserver | None
    ) -> Ranking:
        """Rank, and commit the reservations only if the user's record is still the one that the rank read."""
        policy = served.policy
        # The commit alone makes this atomic. The lock spares this process's threads a useless race.
        with self._reserving[hash(request.user) % _RESERVE_LOCKS]:
            for _ in range(_MOST_RESERVE_ATTEMPTS):
                ranking, returned, features = self._rank_online(request, served, observer)
                new = new_reservations(*returned, policy.history_inputs, policy.reserve_time, now())
                if not new or self._live.state.reserve(features.person, features.stored_user, new):
                    return ranking
        raise Conflict("Other requests keep changing this user.")

    def _rank_online(
        self, request: RankRequest, served: ServedModel, observer: RankObserver | None
    ) -> tuple[Ranking, _Returned, OnlineFeatures]:
        """`_rank` with the store, and what was read from it."""
        live = self._live
        try:
            features = OnlineFeatures(request, served, live.store, live.cache)
            if features.header.identity:
                live.state.header = features.header
            ranking, returned = self._rank(request, served, features, observer)
        except StoreUnavailable as error:
            live.state.monitor.read_failed(error)
            raise
        live.state.monitor.read_recovered()
        return ranking, returned, features

    def _rank(
        self,
        request: RankRequest,
        served: ServedModel,
        features: OnlineFeatures,
        observer: RankObserver | None,
    ) -> tuple[Ranking, _Returned]:
        batch, outage = features.batch(), not features.online
        scores = served.ranker.score(batch)
        ordering = served.engine.apply(
            batch, batch.offsets, scores, reserved=features.reserved(), outage=outage
        )
        ranking, best = ranking_of(request, served, batch, scores, ordering)
        ranking.degraded, ranking.missing = outage, features.missing
        if warning := features.warning():
            ranking.warning = warning
            self._live.warn_once(warning)
        if observer is not None:
            observer(request, served.ranker, scores, best)
        return ranking, (batch.candidates, best)
