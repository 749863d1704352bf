"""Each user's best items from the whole catalogue."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from wearout.api.output_columns import added_columns, held_by_column
from wearout.api.required_inputs import (
    check_inputs,
    check_policy_inputs,
    naming_the_rule,
    reading_with_policy,
)
from wearout.api.workspace import open_workspace, split_options
from wearout.data.attributes import with_attributes, with_columns
from wearout.data.labels import Labels
from wearout.data.log import MINUTE, NEVER, Log
from wearout.data.scalars import parse_label
from wearout.errors import InputError
from wearout.evaluation.catalogue import Catalogue, offering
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
from wearout.policies.engine import PolicyEngine
from wearout.policies.policy import Policy
from wearout.rankers.base import ROWS_AT_ONCE, Ranker
from wearout.runtime.progress import notes, task
from wearout.runtime.threads import row_spans

EXACT_ITEMS = 2000
"""A catalogue of up to this many items is always scored in full."""
SHORTLIST = 500
"""The fewest items that are retrieved for each user from a larger catalogue."""
_WIDENING = 8


def recommend(
    ranker: Ranker,
    history: Any,
    k: int = 10,
    *,
    skip_clicked: bool = False,
    exact: bool = False,
    surface: str | None = None,
    policy: Policy | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> Any:
    """See `Model.recommend`."""
    if k < 1:
        raise InputError(f"k is the number of items for each user, and must be at least 1, not {k}.")
    if needed := sorted(ranker.candidate_inputs & {"position", "base_score", *ranker.feature_kinds}):
        raise InputError(
            f"This model needs '{needed[0]}' for each candidate, which a catalogue does not have. "
            "Give it candidates with 'wearout rank', or use a model trained without that column."
        )
    policy, surface = policy or Policy(), parse_label(surface)
    if surface is None and "surface" in policy.inputs:
        raise InputError(
            f"The policy's {policy.first_use('surface')} names the surface. Say where the items will be "
            "shown, as in --surface push."
        )
    reading, resources = split_options(options)
    if out is not None:
        check_table_path(out)
        check_not_read(out, reading, history)
    reading = reading_with_policy(ranker, policy, reading)
    with open_workspace(resources, history) as space:
        with naming_the_rule(policy):
            (log,) = space.read(RANKING, Source(history, reading))
        table = _recommended(ranker, log, k, skip_clicked, exact, surface, policy)
        return space.table(table, log.outline.reading.table_kind) if out is None else table.write(out)


def _recommended(
    ranker: Ranker,
    log: BucketedLog,
    k: int,
    skip_clicked: bool,
    exact: bool,
    surface: str | None,
    policy: Policy,
) -> ResultTable:
    outline, shipped, embeddings = log.outline, PortableRanker(ranker), log.outline.embeddings
    if not len(outline):
        raise InputError("The history has no events, so there is nobody to recommend to.")
    check_inputs(ranker, outline, outline)  # The catalogue has the history's columns.
    check_policy_inputs(policy, _on_surface(outline, surface), outline)
    now = (max(log.buckets.map(_newest_time).collect().values()) // MINUTE + 1) * MINUTE
    known = replace(item_rows(log, now), item_table=outline.item_table, embeddings=outline.embeddings)
    known = replace(known, by=_item_segments(ranker, outline, known))
    offered = _items(ranker, known)
    items = _candidates_at(known.user[np.zeros(len(offered), np.int64)], offered, now, known)
    rates, candidates = _item_rates(log, items, ranker.settings.retention), Candidates.of(items)
    shortlist = None if exact else _shortlist_size(ranker, len(offered), k)
    user_id, item_id = outline.user.vocabulary.values.dtype, offered.vocabulary.values.dtype
    schema = pl.Schema({"user_id": user_id, "item_id": item_id, **added_columns(policy)})

    def work(bucket: Log) -> pl.DataFrame:
        if not len(bucket):
            return schema.to_frame()
        bucket, users = replace(bucket, embeddings=embeddings), bucket.user[bucket.user_offsets[:-1]]
        asking = _candidates_at(users, offered[np.zeros(len(users), np.int64)], now, bucket)
        # A partition has no user table of its own, so each user's segments come from their newest row.
        by = {name: column[bucket.user_offsets[1:] - 1] for name, column in bucket.by.items()}
        requests = LogHistory(bucket, rates).batch(
            _on_surface(replace(asking, by={**by, **asking.by}), surface)
        )
        catalogue, excluded = (
            Catalogue(shipped.ranker, candidates),
            _ExcludedItems.of(bucket, offered, skip_clicked),
        )
        engine = PolicyEngine(policy)
        user, item, score, rank, held = _best(catalogue, requests, excluded, k, shortlist, engine)
        columns = [users[user].decode(), offered[item].decode(), score, rank]
        if engine.names:
            columns.append(held_by_column(engine, held))
        return pl.DataFrame(dict(zip(schema, columns, strict=True)), schema)

    return sorted_by("user_id", log.buckets.sequential().map(work), schema)


def _item_segments(ranker: Ranker, outline: Log, items: Log) -> dict[str, Labels]:
    """The `by` columns of the catalogue's rows, with empty ones for those that the item table will fill."""
    of_items, of_users = (
        set(() if own is None else own.columns) for own in (outline.item_table, outline.user_table)
    )
    if unknown := sorted(ranker.segments - of_items - of_users):
        raise InputError(
            f"This model needs '{unknown[0]}' for each candidate, and the history does not say whether it "
            "describes the item or the user. Give it in --items or --users."
        )
    empty = Labels.encode(pl.repeat(None, len(items), dtype=pl.String, eager=True))
    return {**dict.fromkeys(sorted(ranker.segments & of_items), empty), **items.by}


def _on_surface(log: Log, surface: str | None) -> Log:
    if surface is None:
        return log
    return with_columns(
        log, {"surface": Labels.encode(pl.Series([surface]))[np.zeros(len(log), np.intp)]}, set()
    )


def _newest_time(log: Log) -> int:
    earliest = np.iinfo(np.int64).min
    return int(np.where(log.clicked, log.click_time, log.time).max(initial=earliest))


def _item_rates(log: BucketedLog, items: Log, retention: int) -> ItemRateSource | None:
    """The `items`' counts over all users, at their one time, if the log is in several partitions."""
    if log.is_whole:
        return None
    asked = replace(items, item_table=None, embeddings=None)
    pairs = log.buckets.map_with_index(
        lambda number, bucket: (bucket, bucket.take(slice(0)) if number else asked)
    )
    (answers,) = precompute_rates(pairs, retention, SPANS, together=True)
    return answers


def _shortlist_size(ranker: Ranker, items: int, k: int) -> int | None:
    """How many items the ranker retrieves for each user before it ranks them. None if it ranks them all."""
    keep = max(SHORTLIST, 5 * k)
    if ranker.retriever is None or ranker.retriever.is_exact or items <= max(EXACT_ITEMS, keep):
        return None
    notes.info("Ranking %d of the %s items for each user; --exact ranks them all.", keep, f"{items:,}")
    return keep


def _best(
    catalogue: Catalogue,
    requests: Batch,
    excluded: "_ExcludedItems",
    k: int,
    shortlist: int | None,
    engine: PolicyEngine,
) -> list[np.ndarray]:
    """Five columns: the request's index, the item's index, the score, the rank and `Ordering.held`.

    The policy is applied to each user's best items. Users for whom an item further down could still win a
    place are ranked again with more items, until the catalogue is used up.
    """
    is_plain = not engine.names and engine.policy.decay is None
    width, users, found = k if is_plain else _WIDENING * k, np.arange(len(requests)), []
    with task("Recommending", len(requests)) as advance:
        while len(users):
            asking, unsettled = _some_requests(requests, users), []
            retrieved = shortlist and max(shortlist, width)
            for span, chosen, scores in _shortlists(
                catalogue, asking, excluded.of_users(users), width, retrieved
            ):
                best = _top(scores, width)
                scores, chosen = (np.take_along_axis(part, best, axis=1) for part in (scores, chosen))
                row, column = np.nonzero(scores > -np.inf)
                item, score, rank = chosen[row, column], scores[row, column], column + 1
                held, settled = np.zeros((len(row), 0), bool), np.ones(len(scores), bool)
                if not is_plain:
                    batch = offering(asking, span, catalogue.items, chosen)
                    offsets = np.searchsorted(row, np.arange(len(scores) + 1))
                    batch = replace(
                        batch, candidates=batch.candidates[scores.ravel() > -np.inf], offsets=offsets
                    )
                    ordering = engine.apply(batch, np.unique(offsets), score)
                    score, rank, held = ordering.scores, ordering.ranks, ordering.held
                    settled = (scores[:, -1] == -np.inf) | (width >= len(catalogue.items))
                    settled[row[(rank == k) & ~held.any(axis=1) & (score >= scores[row, -1])]] = True
                    kept = np.flatnonzero(settled[row] & (rank <= k) & ~ordering.dropped)
                    kept = kept[np.lexsort((rank[kept], row[kept]))]
                    row, item, score, rank, held = (each[kept] for each in (row, item, score, rank, held))
                found.append((users[span][row], item, score, rank, held))
                unsettled.append(users[span][~settled])
                advance(int(settled.sum()))
            users, width = np.concatenate(unsettled), _WIDENING * width
    return list(map(np.concatenate, zip(*found, strict=True)))


def _some_requests(requests: Batch, users: np.ndarray) -> Batch:
    """Some users of a batch that has one candidate for each."""
    return replace(
        requests,
        candidates=requests.candidates[users],
        offsets=np.arange(len(users) + 1),
        past_start=requests.past_start[users],
        past_stop=requests.past_stop[users],
        users=requests.users[users],
    )


@dataclass(frozen=True, eq=False)
class _ExcludedItems:
    """The items that users must not get, as pairs of indices in the order of the users."""

    user: np.ndarray
    item: np.ndarray

    @classmethod
    def of(cls, log: Log, offered: Labels, skip_clicked: bool) -> "_ExcludedItems":
        rows = np.flatnonzero(log.clicked & skip_clicked)
        user = np.searchsorted(log.user_offsets, rows, "right") - 1
        return cls(user, offered.vocabulary.codes_of(log.item[rows].keys()))

    def of_users(self, users: np.ndarray) -> "_ExcludedItems":
        """The pairs of some users, who are numbered anew."""
        kept = np.isin(self.user, users)
        return _ExcludedItems(np.searchsorted(users, self.user[kept]), self.item[kept])

    def mask(self, span: slice, scores: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        """Set their scores to -inf. The columns are all items, or the ascending indices `among`."""
        rows = slice(*np.searchsorted(self.user, (span.start, span.stop)))
        row, column = self.user[rows] - span.start, self.item[rows]
        if among is not None:
            listed = np.isin(column, among)
            row, column = row[listed], np.searchsorted(among, column[listed])
        scores[row, column] = -np.inf
        return scores


def _shortlists(
    catalogue: Catalogue, requests: Batch, excluded: _ExcludedItems, k: int, shortlist: int | None
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Spans of users, with the items [users, n] that may be among their best, and those items' scores."""
    ranker, items = catalogue.ranker, len(catalogue.items)
    if not ranker.personalised:  # Score the items once, and keep enough to replace any excluded ones.
        everyone = catalogue.scores_of(requests, slice(0, 1), np.arange(items)[None])
        best = np.sort(_top(everyone, k + int(np.bincount(excluded.user).max(initial=0)))[0])
        for span in row_spans(len(requests), max(ROWS_AT_ONCE // len(best), 1)):
            scores = np.tile(everyone[:, best], (span.stop - span.start, 1))
            yield span, np.broadcast_to(best, scores.shape), excluded.mask(span, scores, best)
        return
    if ranker.retriever is not None and ranker.retriever.is_exact:
        shortlist = k
    if shortlist is None:
        for span, scores in catalogue.scores(requests):
            yield span, np.broadcast_to(np.arange(items), scores.shape), excluded.mask(span, scores)
        return
    for span, products in catalogue.retrieval_scores(requests):
        chosen = np.sort(_top(excluded.mask(span, products), shortlist), axis=1)
        allowed = np.take_along_axis(products, chosen, axis=1) > -np.inf
        yield span, chosen, np.where(allowed, catalogue.scores_of(requests, span, chosen), -np.inf)


def _top(scores: np.ndarray, k: int) -> np.ndarray:
    """The indices of each row's best `k`, best first. Of equal scores the earlier wins."""
    k = min(k, scores.shape[1])
    row, column = np.nonzero(scores >= np.partition(scores, -k, axis=1)[:, [-k]])
    order = np.lexsort((-scores[row, column], row))
    return column[order][np.searchsorted(row, np.arange(len(scores)))[:, None] + np.arange(k)]


def _items(ranker: Ranker, log: Log) -> Labels:
    """Each item once, in the order of its key. Ids keep the history's type if they all fit it."""
    own = log.item.vocabulary.values.gather(np.unique(log.item.codes))
    others = [] if log.item_table is None else [log.item_table["item_id"]]
    if ranker.known_items is not None:
        others.append(ranker.known_items)
    names = pl.concat([ids.cast(pl.String).alias("item_id") for ids in (own, *others)])
    typed = names.cast(own.dtype, strict=False)
    vocabulary = Labels.encode(typed if typed.cast(pl.String).equals(names) else names).vocabulary
    return Labels(np.arange(len(vocabulary), dtype=np.int32), vocabulary)


def _candidates_at(user: Labels, item: Labels, now: int, source: Log) -> Log:
    """Candidates at one time, with whatever attributes `source` knows."""
    count = len(user)
    times = np.full(count, now), np.full(count, NEVER)
    return with_attributes(
        Log("candidates", user, item, *times, np.ones(count, bool), np.arange(count)), source
    )
