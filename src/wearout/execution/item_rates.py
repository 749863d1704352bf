"""Item click rates over all users of a bucketed log, computed with two shuffles.

Each item is owned by one partition. A bucket counts its own events by item and minute (a "cell"), and sends
the counts to their owners, with the items and minutes that it will query. It gets back the counts of all
users, summed between just those minutes. So no process ever holds the counts of all items.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from wearout.data.log import MINUTE, NEVER, Log, run_offsets
from wearout.data.ordering import sort_order
from wearout.features.items import TALLIES, ItemCounts, ItemRates, ItemRateSource, LogItemRates
from wearout.runtime.partitions import Inbox, Partitions, by_sender, partition_of

_MINUTE_BITS = 34
_CELLS_BEFORE_MERGING = 2_000_000


@dataclass(frozen=True, eq=False)
class PrecomputedRates:
    """An `ItemRateSource` that is exact for the rows and spans that it was computed for."""

    counts: ItemCounts
    spans: tuple[int, ...]
    """The lengths of the windows, in minutes. The first is the retention."""

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        assert retention // MINUTE == self.spans[0] and set(spans) <= set(self.spans), "not precomputed"
        return self.counts.rates(item, time, retention, spans)


@dataclass(frozen=True, eq=False)
class _Queries:
    """The items and minutes for which a bucket needs rates, laid out as in `ItemCounts`."""

    keys: np.ndarray
    offsets: np.ndarray
    minute: np.ndarray


def item_rates(
    pairs: Partitions[tuple[Log, Log]], retention: int, spans: tuple[int, ...], *, together: bool = False
) -> Partitions[ItemRateSource]:
    """As `precompute_rates`. A single bucket needs no shuffle, and is counted only if it is queried."""
    if len(pairs) == 1:
        return pairs.map(lambda pair: LogItemRates(pair[0]))
    return precompute_rates(pairs, retention, spans, together=together)


def precompute_rates(
    pairs: Partitions[tuple[Log, Log]], retention: int, spans: tuple[int, ...], *, together: bool = False
) -> Partitions[PrecomputedRates]:
    """The item rates that each bucket will query, counted over the events of all buckets.

    Each of the `pairs` holds a bucket's events and the rows that need rates. `retention` is in microseconds
    and `spans` are in minutes. The result has the same partitions or, with `together`, a single one.
    """
    count, spans = len(pairs), (retention // MINUTE, *spans)

    def send_to_owners(_: int, pair: tuple[Log, Log]) -> Iterator[tuple[int, Any]]:
        counts = ItemCounts.of(pair[0])
        asked = counts if pair[1] is pair[0] else ItemCounts.of(pair[1])
        for owner, (own, wanted) in enumerate(
            zip(_split_by_owner(counts, count), _split_by_owner(asked, count), strict=True)
        ):
            if len(own.minute) or len(wanted.minute):
                yield owner, (own, _Queries(wanted.keys, wanted.offsets, wanted.minute))

    def reply(_: int, inbox: Inbox) -> Iterator[tuple[int, Any]]:
        waiting: list[ItemCounts] = []
        queries: dict[int, list[_Queries]] = {}
        for sender, (counts, asked) in inbox:
            waiting.append(counts)
            queries.setdefault(0 if together else sender, []).append(asked)
            if sum(len(each.minute) for each in waiting[1:]) > _CELLS_BEFORE_MERGING:
                waiting = [_merge(waiting)]
        counts = _merge(waiting)
        del waiting
        cell_keys = _cell_keys(np.arange(len(counts.keys)), counts.offsets, counts.minute)
        for asker, asked in queries.items():
            yield asker, _coarsen(counts, cell_keys, asked, spans)

    answers = pairs.shuffle(send_to_owners, count).shuffle(reply, 1 if together else count)
    return answers.map(lambda inbox: PrecomputedRates(_concatenate(by_sender(inbox)), spans))


def _merge(parts: Sequence[ItemCounts]) -> ItemCounts:
    """The sum of the counts of several groups of users."""
    joined = _concatenate(parts)
    keys, codes = np.unique(joined.keys, return_inverse=True)
    first_shown = np.full(len(keys), NEVER)
    np.minimum.at(first_shown, codes, joined.first_shown)
    item = np.repeat(codes, np.diff(joined.offsets))
    order = sort_order(item, joined.minute)
    item, minute = item[order], joined.minute[order]
    cells = run_offsets(item, minute)
    totals = _running_totals(np.diff(joined.totals, axis=0).take(order, axis=0)).take(cells, axis=0)
    offsets = item[cells[:-1]].searchsorted(np.arange(len(keys) + 1))
    return ItemCounts(keys, first_shown, offsets, minute[cells[:-1]], totals)


def _coarsen(
    counts: ItemCounts, cell_keys: np.ndarray, queries: Iterable[_Queries], spans: Sequence[int]
) -> ItemCounts:
    """The counts of the queried items, with neighbouring cells summed unless a window's edge parts them."""
    if not len(counts.keys):
        return counts
    wanted = np.zeros(len(counts.keys), bool)  # The items that are queried.
    edges = np.zeros(len(cell_keys) + 1, bool)  # The cells at which a window begins or ends.
    for asked in queries:
        codes = np.minimum(counts.keys.searchsorted(asked.keys), len(counts.keys) - 1)
        known, sizes = counts.keys[codes] == asked.keys, np.diff(asked.offsets)
        wanted[codes[known & (sizes > 0)]] = True
        moments = _cell_keys(codes, asked.offsets, asked.minute)[np.repeat(known, sizes)]
        for span in {0, *(min(span, spans[0]) for span in spans)}:
            edges[cell_keys.searchsorted(moments - span)] = True
    items = np.flatnonzero(wanted)
    edges[counts.offsets[items]] = edges[counts.offsets[items + 1]] = True
    bounds = np.flatnonzero(edges)
    kept = np.flatnonzero(wanted[cell_keys[bounds[:-1]] >> _MINUTE_BITS])
    starts = bounds[kept]
    tallies = counts.totals.take(bounds[kept + 1], axis=0) - counts.totals.take(starts, axis=0)
    offsets = np.append(starts.searchsorted(counts.offsets[items]), len(starts))
    return ItemCounts(
        counts.keys[items],
        counts.first_shown[items],
        offsets,
        counts.minute[starts],
        _running_totals(tallies),
    )


def _cell_keys(codes: np.ndarray, offsets: np.ndarray, minute: np.ndarray) -> np.ndarray:
    """Each cell as one sortable number, by item and minute. Subtracting a window stays within the item."""
    return np.repeat(codes << _MINUTE_BITS, np.diff(offsets)) + (minute + (1 << _MINUTE_BITS - 2))


def _split_by_owner(counts: ItemCounts, count: int) -> Iterator[ItemCounts]:
    """The counts of the items that each of `count` partitions owns."""
    for first, stop in pairwise(partition_of(counts.keys, count).searchsorted(np.arange(count + 1))):
        offsets = counts.offsets[first : stop + 1]
        cells = counts.minute[offsets[0] : offsets[-1]], counts.totals[offsets[0] : offsets[-1] + 1]
        yield ItemCounts(
            counts.keys[first:stop], counts.first_shown[first:stop], offsets - offsets[0], *cells
        )


def _concatenate(parts: Sequence[ItemCounts]) -> ItemCounts:
    """The parts end to end. The result can be queried only if their keys ascend."""

    def end_to_end(columns: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *columns])

    cells = sum(len(part.minute) for part in parts)
    totals, end = np.zeros((cells + 1, len(TALLIES)), np.int64), 0
    for part in parts:
        np.add(part.totals, totals[end] - part.totals[0], out=totals[end : end + len(part.totals)])
        end += len(part.minute)
    return ItemCounts(
        end_to_end(part.keys for part in parts),
        end_to_end(part.first_shown for part in parts),
        np.append(0, end_to_end(np.diff(part.offsets) for part in parts).cumsum()),
        end_to_end(part.minute for part in parts),
        totals,
    )


def _running_totals(tallies: np.ndarray) -> np.ndarray:
    """Running totals, after a first row of zeros."""
    totals = np.zeros((len(tallies) + 1, len(TALLIES)), np.int64)
    np.cumsum(tallies, axis=0, out=totals[1:])
    return totals
