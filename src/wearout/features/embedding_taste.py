"""How near a candidate's embedding is to those of the items that its user has clicked, or been shown."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numba import float32, float64, int64, types

from wearout.data.log import NEVER
from wearout.errors import InputError
from wearout.features.batch import Batch, ItemVectors
from wearout.features.sweep import MAX_EVENTS
from wearout.runtime.compiled import kernel, reads, sort_along, step, writes

EMBEDDING_FEATURES = ("embedding_clicked", "embedding_shown")

_PRIOR_CLICKS = 10
_SAMPLE_ITEMS = 1000


@dataclass(frozen=True)
class EmbeddingTaste:
    """Computes `EMBEDDING_FEATURES`, from constants that were fixed in training."""

    centre: tuple[float, ...]
    """The mean embedding. It is subtracted, because a text model gives all items much in common."""
    spread: float
    """The standard deviation of the dot product of two items' centred embeddings."""

    @classmethod
    def fit(cls, embeddings: ItemVectors, item_keys: np.ndarray) -> Self | None:
        """Learn from the items of some rows. None if under three of them have an embedding."""
        rows = embeddings.rows_of(np.unique(item_keys))  # Keys are hashes, so their order is random.
        vectors = embeddings.vectors[rows[rows >= 0][:_SAMPLE_ITEMS]].astype(np.float64)
        if len(vectors) < 3:
            return None
        centre = vectors.mean(axis=0).round(5)
        products = (vectors - centre) @ (vectors - centre).T
        spread = products[np.triu_indices(len(vectors), 1)].std()
        return cls(tuple(centre.tolist()), max(round(float(spread), 5), 1e-3))

    def measure(
        self, batch: Batch, retention: int, click_rate: float, own_counts: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Each feature is the exponential of a shrunken mean dot product, in units of `spread`; 1 is neutral.

        `own_counts` [2, candidates] are the user's clicks and impressions of the candidate itself. They are
        left out, since other features count them.
        """
        products, counts, squares = np.zeros((2, len(batch))), np.zeros((2, len(batch))), np.zeros(len(batch))
        if (embeddings := batch.embeddings) is not None and len(embeddings.vectors):
            if embeddings.vectors.shape[1] != len(self.centre):
                raise InputError(
                    f"The model was trained on embeddings of {len(self.centre)} numbers, and these have "
                    f"{embeddings.vectors.shape[1]}. Give the same kind, or train the model again."
                )
            past, candidates = batch.past, batch.candidates
            _sum_products(
                *(batch.past_start, batch.past_stop, batch.offsets),
                *(past.time, past.click_time, past.shown, embeddings.rows_of(past.item).astype(np.int64)),
                *(candidates.time, embeddings.rows_of(candidates.item).astype(np.int64)),
                *(
                    np.ascontiguousarray(embeddings.vectors),
                    self._centre,
                    retention,
                    products,
                    counts,
                    squares,
                ),
            )
        priors = _PRIOR_CLICKS / np.array([[1], [max(click_rate, 1e-6)]])
        means = (products - own_counts * squares) / (np.maximum(counts - own_counts, 0) + priors)
        # Rounded, to hide the floating-point residue that subtracting expired events leaves.
        features = np.exp(np.clip(means / self.spread, -10, 10).round(4))
        return dict(zip(EMBEDDING_FEATURES, features, strict=True))

    @cached_property
    def _centre(self) -> np.ndarray:
        return np.array(self.centre)


@step
def _add_vector(
    sums: np.ndarray, kind: int, vectors: np.ndarray, row: int, centre: np.ndarray, sign: int
) -> None:
    """Add a centred vector to the sum of clicks (kind 0) or impressions (1). The last entry counts them."""
    for place in range(len(centre)):
        sums[kind, place] += sign * (vectors[row, place] - centre[place])
    sums[kind, len(centre)] += sign


@kernel(
    *[reads(np.int64)] * 5,
    reads(np.bool_),
    *[reads(np.int64)] * 3,
    *(types.Array(float32, 2, "C", readonly=True), float64[::1], int64),
    *(writes(np.float64, 2), writes(np.float64, 2), writes(np.float64)),
    fastmath={"reassoc"},  # Lets the dot products use vector instructions.
)
def _sum_products(
    past_start: np.ndarray,
    past_stop: np.ndarray,
    offsets: np.ndarray,
    time: np.ndarray,
    click_time: np.ndarray,
    shown: np.ndarray,
    past_vector: np.ndarray,
    candidate_time: np.ndarray,
    candidate_vector: np.ndarray,
    vectors: np.ndarray,
    centre: np.ndarray,
    retention: int,
    products: np.ndarray,
    counts: np.ndarray,
    squares: np.ndarray,
) -> None:
    """For each candidate: its dot products with the sums of the clicked and of the shown vectors, how many
    vectors each sum holds, and its own squared length. Events count by the rules of the sweep.
    """
    width = len(centre)
    sums = np.empty((2, width + 1))
    click_times, click_events = np.empty(len(time), np.int64), np.empty(len(time), np.int64)
    for user in range(len(past_start)):
        stop, clicks = past_stop[user], 0
        for event in range(past_start[user], stop):
            if click_time[event] != NEVER and past_vector[event] >= 0:
                click_times[clicks], click_events[clicks] = click_time[event], event
                clicks += 1
        sort_along(click_times, click_events, 0, clicks)
        for place in range(width + 1):
            sums[0, place] = sums[1, place] = 0.0
        oldest = earlier = past_start[user]  # The sums hold the events [oldest, earlier).
        next_click = 0
        for row in range(offsets[user], offsets[user + 1]):
            now = candidate_time[row]
            while earlier < stop and time[earlier] < now:
                if shown[earlier] and past_vector[earlier] >= 0:
                    _add_vector(sums, 1, vectors, past_vector[earlier], centre, 1)
                earlier += 1
            while next_click < clicks and click_times[next_click] < now:
                if click_events[next_click] >= oldest:
                    _add_vector(sums, 0, vectors, past_vector[click_events[next_click]], centre, 1)
                next_click += 1
            horizon = now - retention
            if earlier - past_start[user] > MAX_EVENTS:
                horizon = max(horizon, time[earlier - MAX_EVENTS - 1] + 1)
            while oldest < earlier and time[oldest] < horizon:
                if past_vector[oldest] >= 0:
                    for kind in range(2):
                        if shown[oldest] if kind else click_time[oldest] < now:
                            _add_vector(sums, kind, vectors, past_vector[oldest], centre, -1)
                oldest += 1
            if candidate_vector[row] >= 0:
                with_clicked = with_shown = square = 0.0
                for place in range(width):
                    value = vectors[candidate_vector[row], place] - centre[place]
                    with_clicked += value * sums[0, place]
                    with_shown += value * sums[1, place]
                    square += value * value
                products[0, row], products[1, row], squares[row] = with_clicked, with_shown, square
                counts[0, row], counts[1, row] = sums[0, width], sums[1, width]
