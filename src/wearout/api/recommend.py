"""Each user's best items from the whole catalogue."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from wearout.api.rank import check_inputs
from wearout.api.workspace import open_workspace, split_options
from wearout.data.attributes import with_attributes
from wearout.data.labels import Labels
from wearout.data.log import MINUTE, NEVER, Log
from wearout.errors import InputError
from wearout.evaluation.catalogue import Catalogue
from wearout.execution.attribute_join import item_rows
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.budget import RANKING
from wearout.execution.item_rates import precompute_rates
from wearout.execution.local.workspace import Source
from wearout.execution.results import ResultTable, sorted_by
from wearout.execution.spark.shipping import PortableRanker
from wearout.features.batch import Batch, Candidates, LogHistory
from wearout.features.far_plus import SPANS
from wearout.features.items import ItemRateSource
from wearout.io.opening import check_not_read
from wearout.io.tables import check_table_path
from wearout.rankers.base import ROWS_AT_ONCE, Ranker
from wearout.rankers.neural.ranker import NeuralRanker
from wearout.rankers.rules.simple import Ctr, Popular
from wearout.runtime.progress import notes, task
from wearout.runtime.threads import row_spans

EXACT_ITEMS = 2000
"""A catalogue of up to this many items is always scored in full."""
SHORTLIST = 500


def recommend(
    ranker: Ranker,
    history: Any,
    k: int = 10,
    *,
    skip_clicked: bool = False,
    exact: bool = False,
    out: str | Path | None = None,
    **options: Any,
) -> Any:
    """A table of `user_id`, `item_id`, `score` and `rank`: the top `k` for each user in the history.

    The catalogue is every item in the history, in its `items` table, or known to a network. Scores are those
    that `rank` gives in the minute after the history ends. Past `EXACT_ITEMS` items, FRec ranks a shortlist
    that its interests retrieve, unless `exact` is set. `out` and further keywords are as for `Model.rank`.
    """
    if k < 1:
        raise InputError(f"k is the number of items for each user, and must be at least 1, not {k}.")
    if needed := sorted(ranker.candidate_inputs & {"position", "base_score", *ranker.feature_kinds}):
        raise InputError(
            f"This model needs '{needed[0]}' for each candidate, which a catalogue does not have. "
            "Give it candidates with 'wearout rank', or use a model trained without that column."
        )
    reading, resources = split_options(options)
    if out is not None:
        check_table_path(out)
        check_not_read(out, reading, history)
    reading = replace(reading, groups=tuple(sorted(ranker.groups.union(reading.groups))))
    with open_workspace(resources, history) as space:
        (log,) = space.read(RANKING, Source(history, reading))
        table = _recommended(ranker, log, k, skip_clicked, exact)
        return space.table(table, log.outline.reading.table_kind) if out is None else table.write(out)


def _recommended(ranker: Ranker, log: BucketedLog, k: int, skip_clicked: bool, exact: bool) -> ResultTable:
    outline, shipped = log.outline, PortableRanker(ranker)
    if not len(outline):
        raise InputError("The history has no events, so there is nobody to recommend to.")
    check_inputs(ranker, outline, outline)  # The catalogue has the history's columns.
    now = (max(log.buckets.map(_last_moment).collect().values()) // MINUTE + 1) * MINUTE
    known = replace(item_rows(log, now), item_table=outline.item_table)
    offered = _items(ranker, known)
    items = _bare(known.user[np.zeros(len(offered), np.int64)], offered, now, known)
    rates, candidates = _item_rates(log, items, ranker.settings.retention), Candidates.of(items)
    shortlist = None if exact else _shortlist(ranker, len(offered), k)
    user_id, item_id = outline.user.vocabulary.values.dtype, offered.vocabulary.values.dtype
    schema = pl.Schema({"user_id": user_id, "item_id": item_id, "score": pl.Float64(), "rank": pl.Int64()})

    def work(bucket: Log) -> pl.DataFrame:
        if not len(bucket):
            return schema.to_frame()
        users = bucket.user[bucket.user_offsets[:-1]]
        asking = _bare(users, offered[np.zeros(len(users), np.int64)], now, bucket)
        catalogue, occasions = Catalogue(shipped.ranker, candidates), LogHistory(bucket, rates).batch(asking)
        user, item, score, rank = _best(
            catalogue, occasions, _Barred(bucket, offered, skip_clicked), k, shortlist
        )
        columns = users[user].decode(), offered[item].decode(), score, rank
        return pl.DataFrame(dict(zip(schema, columns, strict=True)), schema)

    return sorted_by("user_id", log.buckets.sequential().map(work), schema)


def _last_moment(log: Log) -> int:
    earliest = np.iinfo(np.int64).min
    return int(np.where(log.clicked, log.click_time, log.time).max(initial=earliest))


def _item_rates(log: BucketedLog, items: Log, retention: int) -> ItemRateSource | None:
    """All users' counts of the `items`: a few numbers each, since all are asked about at one time."""
    if log.is_whole:
        return None
    asked = replace(items, item_table=None)
    pairs = log.buckets.map_with_index(
        lambda number, bucket: (bucket, bucket.take(slice(0)) if number else asked)
    )
    (answers,) = precompute_rates(pairs, retention, SPANS, together=True)
    return answers


def _shortlist(ranker: Ranker, items: int, k: int) -> int | None:
    """How many items a network retrieves for each user before it ranks them. None if it ranks them all."""
    keep = max(SHORTLIST, 5 * k)
    narrows = isinstance(ranker, NeuralRanker) and ranker.retrieves and not ranker.dot_product
    if not narrows or items <= max(EXACT_ITEMS, keep):
        return None
    notes.info("Ranking %d of the %s items for each user; --exact ranks them all.", keep, f"{items:,}")
    return keep


def _best(
    catalogue: Catalogue, occasions: Batch, barred: "_Barred", k: int, shortlist: int | None
) -> Iterator[np.ndarray]:
    """Four columns: the place of the occasion and of the item, the score and the rank."""
    found = []
    with task("Recommending", len(occasions)) as advance:
        for span, chosen, scores in _contenders(catalogue, occasions, barred, k, shortlist):
            best = _top(scores, k)
            scores, chosen = (np.take_along_axis(part, best, axis=1) for part in (scores, chosen))
            line, place = np.nonzero(scores > -np.inf)
            found.append((line + span.start, chosen[line, place], scores[line, place], place + 1))
            advance(len(best))
    return map(np.concatenate, zip(*found, strict=True))


class _Barred:
    """The items that each user must not get."""

    def __init__(self, log: Log, offered: Labels, skip_clicked: bool):
        rows = np.flatnonzero(log.clicked & skip_clicked)
        self.user = np.searchsorted(log.user_offsets, rows, "right") - 1
        self.item = offered.vocabulary.codes_of(log.item[rows].keys())

    def strike(self, span: slice, scores: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        """Set their scores to -inf. The columns are all items, or the ascending places `among`."""
        rows = slice(*np.searchsorted(self.user, (span.start, span.stop)))
        line, column = self.user[rows] - span.start, self.item[rows]
        if among is not None:
            listed = np.isin(column, among)
            line, column = line[listed], np.searchsorted(among, column[listed])
        scores[line, column] = -np.inf
        return scores


def _contenders(
    catalogue: Catalogue, occasions: Batch, barred: _Barred, k: int, shortlist: int | None
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Spans of users, with the items [users, n] that may be among their best, and those items' scores."""
    ranker, items = catalogue.ranker, len(catalogue.items)
    if isinstance(ranker, Popular | Ctr):  # The same scores for everyone.
        everyone = catalogue.scores_of(occasions, slice(0, 1), np.arange(items)[None])
        best = np.sort(_top(everyone, k + int(np.bincount(barred.user).max(initial=0)))[0])
        for span in row_spans(len(occasions), max(ROWS_AT_ONCE // len(best), 1)):
            scores = np.tile(everyone[:, best], (span.stop - span.start, 1))
            yield span, np.broadcast_to(best, scores.shape), barred.strike(span, scores, best)
        return
    if isinstance(ranker, NeuralRanker) and ranker.dot_product:
        shortlist = k  # The products are in the order of the scores.
    if shortlist is None:
        for span, scores in catalogue.scores(occasions):
            yield span, np.broadcast_to(np.arange(items), scores.shape), barred.strike(span, scores)
        return
    for span, products in catalogue.products(occasions):
        chosen = np.sort(_top(barred.strike(span, products), shortlist), axis=1)
        allowed = np.take_along_axis(products, chosen, axis=1) > -np.inf
        yield span, chosen, np.where(allowed, catalogue.scores_of(occasions, span, chosen), -np.inf)


def _top(scores: np.ndarray, k: int) -> np.ndarray:
    """The places of each row's best `k`, best first. Of equal scores the earlier wins."""
    k = min(k, scores.shape[1])
    line, place = np.nonzero(scores >= np.partition(scores, -k, axis=1)[:, [-k]])
    order = np.lexsort((-scores[line, place], line))
    return place[order][np.searchsorted(line, np.arange(len(scores)))[:, None] + np.arange(k)]


def _items(ranker: Ranker, log: Log) -> Labels:
    """Each item once, in the order of its key. Ids keep the history's type if they all fit it."""
    own = log.item.vocabulary.values.gather(np.unique(log.item.codes))
    others = [] if log.item_table is None else [log.item_table["item_id"]]
    others += [ranker.item_ids] if isinstance(ranker, NeuralRanker) else []
    names = pl.concat([ids.cast(pl.String).alias("item_id") for ids in (own, *others)])
    typed = names.cast(own.dtype, strict=False)
    vocabulary = Labels.encode(typed if typed.cast(pl.String).equals(names) else names).vocabulary
    return Labels(np.arange(len(vocabulary), dtype=np.int32), vocabulary)


def _bare(user: Labels, item: Labels, now: int, source: Log) -> Log:
    """Candidates at one time, with whatever attributes `source` knows."""
    count = len(user)
    times = np.full(count, now), np.full(count, NEVER)
    return with_attributes(
        Log("candidates", user, item, *times, np.ones(count, bool), np.arange(count)), source
    )
