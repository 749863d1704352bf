"""Asking a ranker about items other than the ones that a log shows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from wearout.data.log import run_offsets
from wearout.data.schema import RANKER_INPUTS, REQUEST_COLUMNS
from wearout.features.batch import Batch, Candidates
from wearout.rankers.base import ROWS_AT_ONCE, Ranker
from wearout.rankers.neural.ranker import NeuralRanker
from wearout.runtime.threads import row_spans

_PRODUCTS_AT_ONCE = 4_000_000


def offering(occasions: Batch, span: slice, items: Candidates, chosen: np.ndarray) -> Batch:
    """A batch that offers, on each of the `occasions` in `span`, a row of `chosen` (places among `items`).

    An occasion is a candidate that stands for its user and time alone.
    """
    count = chosen.shape[1]
    user = np.searchsorted(occasions.offsets, np.arange(span.start, span.stop), "right") - 1
    offsets = run_offsets(user)
    users, given = user[offsets[:-1]], occasions.candidates
    chosen_items = items[chosen.ravel()]
    shared = {
        name: np.repeat(given.column(name)[span], count) for name in RANKER_INPUTS if name in REQUEST_COLUMNS
    }
    candidates = replace(
        chosen_items, time=np.repeat(given.time[span], count), optional={**chosen_items.optional, **shared}
    )
    return replace(
        occasions,
        candidates=candidates,
        offsets=offsets * count,
        past_start=occasions.past_start[users],
        past_stop=occasions.past_stop[users],
        users=occasions.users[users],
    )


class Catalogue:
    """Items as one ranker scores them."""

    def __init__(self, ranker: Ranker, items: Candidates):
        self.ranker, self.items = ranker, items

    def scores(self, occasions: Batch) -> Iterator[tuple[slice, np.ndarray]]:
        """Spans of the occasions, each with the scores [span, items] of every item."""
        if isinstance(self.ranker, NeuralRanker) and self.ranker.dot_product:
            yield from self.products(occasions)
            return
        everything = np.arange(len(self.items))
        for span in row_spans(len(occasions), max(ROWS_AT_ONCE // 10 // len(everything), 2)):
            yield span, self.scores_of(occasions, span, np.tile(everything, (span.stop - span.start, 1)))

    def scores_of(self, occasions: Batch, span: slice, chosen: np.ndarray) -> np.ndarray:
        return self.ranker.score(offering(occasions, span, self.items, chosen)).reshape(chosen.shape)

    def products(self, occasions: Batch) -> Iterator[tuple[slice, np.ndarray]]:
        """Like `scores`, but each item's best product with a network's queries, plus its correction."""
        assert isinstance(self.ranker, NeuralRanker)
        vectors, log_rate, places = self._vectors
        for many in row_spans(len(occasions), 4096):
            anything = np.zeros((many.stop - many.start, 1), np.int64)
            queries = self.ranker.scorer.queries(offering(occasions, many, self.items, anything))
            for few in row_spans(
                len(queries), max(_PRODUCTS_AT_ONCE // len(self.items) // queries.shape[1], 1)
            ):
                products = queries[few].reshape(-1, vectors.shape[1]) @ vectors.T
                best = products.reshape(few.stop - few.start, -1, len(vectors)).max(axis=1) + log_rate
                yield slice(many.start + few.start, many.start + few.stop), best.take(places, axis=1)

    @cached_property
    def _vectors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct vectors, their corrections, and each item's place there, so that equal items tie."""
        assert isinstance(self.ranker, NeuralRanker)
        tables = self.ranker.tables
        vectors, rows, category = tables.look_up(self.items.item, self.items.category)
        kinds = np.unique(category, return_inverse=True)[1]
        _, first, places = np.unique(kinds * len(tables.items) + rows, return_index=True, return_inverse=True)
        return vectors[first], tables.log_rate[rows[first]].astype(np.float32), places
