"""Ranking metrics, such as MRR, NDCG and AUC. Tied scores earn the mean over all their possible orders."""

from collections.abc import Sequence

import numpy as np

from wearout.data.log import Log, run_offsets
from wearout.runtime.compiled import kernel, reads, sort_along, step, writes
from wearout.runtime.threads import group_spans, in_threads

CUTOFFS = (2, 4, 10)

_MOSTLY_ALONE = 2 / 3
_FEWEST_IN_SLATES = 0.1


def sent_alone(log: Log) -> np.ndarray:
    """A mask of the impressions on surfaces, such as push, that mostly show one item at a time.

    A log without a `surface` column counts as one surface.
    """
    codes, _, is_mostly_alone = _count_by_surface(log)
    return log.shown & is_mostly_alone[codes]


def has_slates(log: Log) -> bool:
    """Whether a tenth or more of the impressions are on surfaces that show several items together."""
    _, impressions, is_mostly_alone = _count_by_surface(log)
    in_slates = impressions[~is_mostly_alone].sum()
    return bool(in_slates and in_slates >= _FEWEST_IN_SLATES * impressions.sum())


def _count_by_surface(log: Log) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's surface, from 0; and for each surface its impressions, and whether most came alone.

    Without a `surface` column, a single 0 stands for all rows.
    """
    shown = slice(None) if log.shown.all() else log.shown
    offsets, surface = log.slate_offsets(shown), log.segments.get("surface")
    singles = offsets[:-1][np.diff(offsets) == 1]
    if surface is None:
        codes, impressions = np.zeros(1, np.int8), offsets[-1:]
        return codes, impressions, len(singles) > _MOSTLY_ALONE * impressions
    codes, surfaces = surface.codes + 1, len(surface.vocabulary) + 1
    impressions, alone = (
        np.bincount(own, minlength=surfaces) for own in (codes[shown], codes[shown][singles])
    )
    return codes, impressions, alone > _MOSTLY_ALONE * impressions


def slate_metrics(
    scores: np.ndarray, clicked: np.ndarray, offsets: np.ndarray, cutoffs: Sequence[int] = CUTOFFS
) -> dict[str, np.ndarray]:
    """`list_auc`, `mrr`, `map`, `ndcg@k` and `hr@k` of each slate that `offsets` delimit.

    A slate without a click has NaN throughout, and one without a non-click has NaN for `list_auc`.
    """
    scores, ks = np.asarray(scores, np.float64), np.array(cutoffs, np.int64)
    out = np.zeros((len(offsets) - 1, 3 + 2 * len(ks)))

    def measure(span: tuple[int, int]) -> None:
        first, stop = span
        _measure_slates(scores, clicked, offsets[first : stop + 1], ks, out[first:stop])

    in_threads(measure, group_spans(offsets))
    return _named(out, cutoffs)


def rank_metrics(
    higher: np.ndarray, tied: np.ndarray, total: np.ndarray, cutoffs: Sequence[int] = CUTOFFS
) -> dict[str, np.ndarray]:
    """`slate_metrics` of slates with one click, from the numbers of other items: higher, tied and in all."""
    out = np.zeros((len(higher), 3 + 2 * len(cutoffs)))
    counts = (np.broadcast_to(count, len(higher)).astype(np.int64) for count in (higher, tied, total))
    _measure_ranks(*counts, np.array(cutoffs, np.int64), out)
    return _named(out, cutoffs)


def reciprocal_ranks(scores: np.ndarray, clicked: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each click's expected 1 / rank within its slate; 0 for the other rows."""
    found = np.zeros(len(scores))
    _reciprocal_ranks(np.asarray(scores, np.float64), clicked, offsets, found)
    return found


def placements(scores: np.ndarray, clicked: np.ndarray) -> np.ndarray:
    """For each row, the share of the rows with the other outcome against which it is ordered correctly.

    The mean over the clicks is the AUC, and so is the mean over the rest. NaN unless both outcomes occur.
    """
    clicks = np.count_nonzero(clicked)
    if clicks in (0, len(clicked)):
        return np.full(len(clicked), np.nan)
    order = np.argsort(scores)
    ties, in_order = run_offsets(scores[order]), clicked[order]
    clicks_below = np.append(0, np.cumsum(in_order))[ties]
    others_below = ties - clicks_below
    of_click = (others_below[:-1] + others_below[1:]) / (2 * (len(clicked) - clicks))
    of_other = 1 - (clicks_below[:-1] + clicks_below[1:]) / (2 * clicks)
    placed = np.empty(len(clicked))
    placed[order] = np.where(in_order, np.repeat(of_click, np.diff(ties)), np.repeat(of_other, np.diff(ties)))
    return placed


def auc(scores: np.ndarray, clicked: np.ndarray) -> float:
    """The area under the ROC curve, over all rows."""
    return float(placements(scores, clicked)[clicked].mean()) if clicked.any() else np.nan


def log_losses(probability: np.ndarray, clicked: np.ndarray) -> np.ndarray:
    """Each row's log loss. Probabilities are kept a millionth away from 0 and 1."""
    return -np.log(np.clip(np.where(clicked, probability, 1 - probability), 1e-6, 1 - 1e-6))


def _named(out: np.ndarray, cutoffs: Sequence[int]) -> dict[str, np.ndarray]:
    names = ["list_auc", "mrr", "map", *(f"{name}@{k}" for name in ("ndcg", "hr") for k in cutoffs)]
    return dict(zip(names, out.T, strict=True))


_AUC, _MRR, _MAP, _NDCG = range(4)


@step
def _add_tie(
    out: np.ndarray, row: int, ks: np.ndarray, above: int, clicks_above: int, size: int, clicks: int
) -> None:
    """Add what `clicks` clicks earn among `size` rows of equal score, below `above` rows."""
    out[row, _AUC] += clicks * (above - clicks_above + (size - clicks) / 2)  # Pairs in the wrong order.
    # The probability that no click has come yet, in a random order of the tied rows.
    none_yet = 0.0 if clicks_above else 1.0
    for place in range(size):
        rank = above + place + 1
        first_here = none_yet * min(clicks / (size - place), 1.0)
        none_yet -= first_here
        out[row, _MRR] += first_here / rank
        clicks_so_far = clicks_above + 1 + place * (clicks - 1) / max(size - 1, 1)
        out[row, _MAP] += clicks / size * clicks_so_far / rank
        for k in range(len(ks)):
            if rank <= ks[k]:
                out[row, _NDCG + k] += clicks / size / np.log2(rank + 1.0)
                out[row, _NDCG + len(ks) + k] += first_here


@step
def _normalise(out: np.ndarray, row: int, ks: np.ndarray, size: int, clicks: int) -> None:
    """Turn the sums that `_add_tie` made into the metrics of a slate of `size` rows."""
    out[row, _AUC] = 1 - out[row, _AUC] / (clicks * (size - clicks)) if clicks < size else np.nan
    out[row, _MAP] /= clicks
    for k in range(len(ks)):
        ideal = 1.0
        for rank in range(2, min(clicks, ks[k]) + 1):
            ideal += 1 / np.log2(rank + 1.0)
        out[row, _NDCG + k] /= ideal


@kernel(reads(np.float64), reads(np.bool_), reads(np.int64), reads(np.int64), writes(np.float64, 2))
def _measure_slates(
    scores: np.ndarray, clicked: np.ndarray, offsets: np.ndarray, ks: np.ndarray, out: np.ndarray
) -> None:
    # Only the clicks are sorted: `levels` holds their negated scores, best first. A binary search then
    # finds each row's nearest click at or below it, and counts the row as `level` with it or `above` it.
    room = offsets[-1] - offsets[0] + 1
    levels, above, level = np.empty(room), np.empty(room, np.int64), np.empty(room, np.int64)
    for row in range(len(offsets) - 1):
        clicks = 0
        for i in range(offsets[row], offsets[row + 1]):
            levels[clicks] = -scores[i]
            clicks += clicked[i]
        if clicks == 0:
            for column in range(out.shape[1]):
                out[row, column] = np.nan
            continue
        sort_along(levels, above, 0, clicks)  # `above` is only scratch space here.
        for i in range(clicks + 1):
            above[i] = level[i] = 0
        for i in range(offsets[row], offsets[row + 1]):
            low, size, own = 0, clicks, -scores[i]
            while size > 1:
                low += (size >> 1) * (levels[low + (size >> 1)] < own)
                size -= size >> 1
            low += levels[low] < own
            equal = (low < clicks) & (levels[low] == own)
            level[low] += equal
            above[low] += 1 - equal
        rows_above = first = 0
        while first < clicks:
            stop = first + 1
            while stop < clicks and levels[stop] == levels[first]:
                stop += 1
            rows_above += above[first]
            _add_tie(out, row, ks, rows_above, first, level[first], stop - first)
            rows_above += level[first]
            first = stop
        _normalise(out, row, ks, offsets[row + 1] - offsets[row], clicks)


@kernel(*[reads(np.int64)] * 4, writes(np.float64, 2))
def _measure_ranks(
    higher: np.ndarray, tied: np.ndarray, total: np.ndarray, ks: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(higher)):
        _add_tie(out, row, ks, higher[row], 0, tied[row] + 1, 1)
        _normalise(out, row, ks, total[row] + 1, 1)


@kernel(reads(np.float64), reads(np.bool_), reads(np.int64), writes(np.float64))
def _reciprocal_ranks(scores: np.ndarray, clicked: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for slate in range(len(offsets) - 1):
        for click in range(offsets[slate], offsets[slate + 1]):
            if clicked[click]:
                above = level = 0
                for other in range(offsets[slate], offsets[slate + 1]):
                    above += scores[other] > scores[click]
                    level += scores[other] == scores[click]
                for place in range(level):
                    out[click] += 1 / (level * (above + place + 1))
