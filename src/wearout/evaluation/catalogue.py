"""Scoring items from the catalogue, rather than the items that a log shows.

A *request* here is a candidate that stands for a user at a time; its item is ignored.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wearout.data.log import run_offsets
from wearout.data.schema import RANKER_INPUTS, REQUEST_COLUMNS
from wearout.features.batch import Batch, Candidates
from wearout.rankers.base import ROWS_AT_ONCE, Ranker
from wearout.runtime.threads import row_spans

_QUERIES_AT_ONCE, _PRODUCTS_AT_ONCE = 4096, 4_000_000


def offering(requests: Batch, span: slice, items: Candidates, chosen: np.ndarray) -> Batch:
    """A batch in which each of the `requests` in `span` has a row of `chosen` (indices into `items`)."""
    count = chosen.shape[1]
    user = np.searchsorted(requests.offsets, np.arange(span.start, span.stop), "right") - 1
    offsets = run_offsets(user)
    users = user[offsets[:-1]]
    asking, offered = requests.candidates, items[chosen.ravel()]
    # Some columns, such as the user's age, describe the request and not the item.
    of_request = {
        name: np.repeat(asking.column(name)[span], count) for name in RANKER_INPUTS if name in REQUEST_COLUMNS
    }
    time = np.repeat(asking.time[span], count)
    by = {name: np.repeat(own[span], count) for name, own in asking.by.items() if name not in offered.by}
    candidates = replace(
        offered, time=time, optional={**offered.optional, **of_request}, by={**by, **offered.by}
    )
    return replace(
        requests,
        candidates=candidates,
        offsets=offsets * count,
        past_start=requests.past_start[users],
        past_stop=requests.past_stop[users],
        users=requests.users[users],
    )


class Catalogue:
    """A set of items, and a ranker that scores them."""

    def __init__(self, ranker: Ranker, items: Candidates):
        self.ranker, self.items = ranker, items
        self._item_vectors: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def scores(self, requests: Batch) -> Iterator[tuple[slice, np.ndarray]]:
        """Spans of the requests, each with the scores [span, items] of every item."""
        retriever = self.ranker.retriever
        if retriever is not None and retriever.is_exact:
            yield from self.retrieval_scores(requests)
            return
        everything = np.arange(len(self.items))
        for span in row_spans(len(requests), max(ROWS_AT_ONCE // 2 // len(everything), 2)):
            yield span, self.scores_of(requests, span, np.tile(everything, (span.stop - span.start, 1)))

    def scores_of(self, requests: Batch, span: slice, chosen: np.ndarray) -> np.ndarray:
        """The scores of the `chosen` items [span, n], for each of the requests in `span`."""
        return self.ranker.score(offering(requests, span, self.items, chosen)).reshape(chosen.shape)

    def retrieval_scores(self, requests: Batch) -> Iterator[tuple[slice, np.ndarray]]:
        """Like `scores`, but from the ranker's `retriever`, which it must have."""
        retriever = self.ranker.retriever
        assert retriever is not None
        if self._item_vectors is None:
            self._item_vectors = retriever.item_vectors(self.items, requests.embeddings)
        vectors, bias, index = self._item_vectors
        for block in row_spans(len(requests), _QUERIES_AT_ONCE):
            any_item = np.zeros((block.stop - block.start, 1), np.int64)  # Queries do not depend on it.
            queries = retriever.queries(offering(requests, block, self.items, any_item))
            rows_at_once = max(_PRODUCTS_AT_ONCE // len(self.items) // queries.shape[1], 1)
            for part in row_spans(len(queries), rows_at_once):
                products = queries[part].reshape(-1, vectors.shape[1]) @ vectors.T
                best = products.reshape(part.stop - part.start, -1, len(vectors)).max(axis=1) + bias
                yield slice(block.start + part.start, block.start + part.stop), best.take(index, axis=1)
