"""Tests on a log with only clicks: each click against sampled items, or against the whole catalogue."""

import numpy as np

from wearout.data.log import Log
from wearout.data.samplers import Sampler
from wearout.data.sampling import item_rows, sample_negatives
from wearout.evaluation.catalogue import Catalogue, offering
from wearout.features.batch import Batch, Candidates
from wearout.rankers.base import ROWS_AT_ONCE, Ranker
from wearout.runtime.progress import task
from wearout.runtime.threads import row_spans


def sampled_items(log: Log, rows: np.ndarray, negatives: int, sampler: Sampler, seed: int) -> np.ndarray:
    """Item codes [rows, 1 + negatives]: each row's own, then its negatives. `rows` are ascending indices."""
    return np.column_stack((log.item.codes[rows], sample_negatives(log, rows, negatives, sampler, seed)))


def sampled_scores(
    ranker: Ranker, log: Log, rows: np.ndarray, negatives: int, sampler: Sampler, seed: int
) -> np.ndarray:
    """The scores of `sampled_items`, as float64 [rows, 1 + negatives].

    Against negatives drawn by popularity, any popularity correction is left out.
    """
    items, index = _catalogue(log)
    chosen = index[sampled_items(log, rows, negatives, sampler, seed)]
    score = ranker.uncorrected_score if sampler.endswith("popularity") else ranker.score
    requests, scores = Batch.of(log, rows), np.empty(chosen.shape)
    with task("Scoring", len(rows)) as advance:
        for span in row_spans(len(rows), max(ROWS_AT_ONCE // 10 // (1 + negatives), 1)):
            scores[span] = score(offering(requests, span, items, chosen[span])).reshape(-1, 1 + negatives)
            advance(span.stop - span.start)
    return scores


def catalogue_ranks(
    ranker: Ranker, log: Log, rows: np.ndarray, *, unseen: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row, how many of the log's other items score higher, score the same, and exist in all.

    `unseen` leaves out the items that the row's user had seen before its time.
    """
    items, index = _catalogue(log)
    requests, own = Batch.of(log, rows), index[log.item.codes[rows]]
    first = np.repeat(requests.past_start, np.diff(requests.offsets))
    higher, tied, total = np.zeros((3, len(rows)), np.int64)
    total += len(items) - 1
    with task("Scoring the catalogue", len(rows)) as advance:
        for span, scores in Catalogue(ranker, items).scores(requests):
            own_score = scores[np.arange(len(scores)), own[span]][:, None]
            if unseen:
                for request in range(span.start, span.stop):
                    start, row = first[request], rows[request]
                    stop = start + np.searchsorted(log.time[start:row], log.time[row])
                    seen = np.setdiff1d(index[log.item.codes[start:stop]], own[request])
                    scores[request - span.start, seen] = -np.inf
                    total[request] -= len(seen)
            higher[span] = np.count_nonzero(scores > own_score, axis=1)
            tied[span] = np.count_nonzero(scores == own_score, axis=1) - 1
            advance(len(scores))
    return higher, tied, total


def _catalogue(log: Log) -> tuple[Candidates, np.ndarray]:
    """The items that have rows in the log, and each item code's index among them.

    Positives take their attributes from here too, so that only the item itself tells them from negatives.
    """
    rows = item_rows(log)
    items = Candidates.of(log)[rows[rows >= 0]]
    return items.without("position", "base_score"), np.cumsum(rows >= 0) - 1
