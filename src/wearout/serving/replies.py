"""Turning the order of a request's candidates into its reply."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wearout.features import sweep
from wearout.features.batch import Batch
from wearout.policies.engine import Ordering, PolicyEngine
from wearout.policies.policy import Policy
from wearout.serving.ingest import RankRequest
from wearout.serving.messages import DroppedItem, Explanation, RankedItem, Ranking
from wearout.serving.served_model import ServedModel


def ranking_of(
    request: RankRequest, served: ServedModel, batch: Batch, scores: np.ndarray, ordering: Ordering
) -> tuple[Ranking, np.ndarray]:
    """The reply, and the rows of the candidates that it returns. `scores` are the model's own."""
    engine, order = served.engine, ordering.ranks.argsort()
    kept = len(order) - np.count_nonzero(ordering.dropped)
    best, dropped = order[:kept][: request.k], order[kept:]

    def ids(rows: np.ndarray) -> Iterator[Any]:
        return map(request.item_ids.__getitem__, rows.tolist())

    columns = ordering.scores[best].tolist(), range(1, len(best) + 1), engine.held_by(ordering.held[best])
    ranking = Ranking(list(map(RankedItem, ids(best), *columns)), degraded=False, missing=[], dropped=[])
    if np.count_nonzero(ordering.held):
        ranking.dropped = list(map(DroppedItem, ids(dropped), engine.held_by(ordering.held[dropped])))
        counts = zip(engine.names, ordering.held.sum(axis=0).tolist(), strict=True)
        ranking.held = {name: count for name, count in counts if count}
    if request.explain:
        for item, why in zip(ranking, _explanations(served, batch, scores, ordering, best), strict=True):
            item.explain = why
    return ranking, best


def _explanations(
    served: ServedModel, batch: Batch, scores: np.ndarray, ordering: Ordering, rows: np.ndarray
) -> list[Explanation]:
    retention = served.needs.retention or sweep.RETENTION
    exposure = sweep.exposure(batch, batch.past.item, batch.candidates.item, retention)
    factors = {name: exposure[:, place] for place, name in enumerate(sweep.BASIC[:3])}
    factors |= served.ranker.explain(batch)
    values = {
        name: np.where(np.isnan(column), np.array(None), column)[rows].tolist()
        for name, column in factors.items()
    }
    model_ranks = PolicyEngine(Policy()).apply(batch, batch.offsets, scores).ranks
    held_by = served.engine.held_by(ordering.held[rows])
    return [
        Explanation(
            float(scores[row]),
            int(model_ranks[row]),
            [*held_by[place], "decay"] if ordering.decayed[row] else held_by[place],
            {name: column[place] for name, column in values.items()},
        )
        for place, row in enumerate(rows.tolist())
    ]
