"""The item pass across buckets. No process ever holds the counts of all items.

Each bucket counts its own events, and sends them to the parts that own the items, with the minutes that it
will ask about. It gets back the counts of all users, summed as coarsely as its questions allow.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from wearout.data.log import MINUTE, NEVER, Log, run_offsets
from wearout.data.ordering import sort_order
from wearout.features.items import TALLIES, ItemCounts, ItemRates, ItemRateSource, LogItemRates
from wearout.runtime.partitions import Partitions, by_sender, partition_of

_MINUTE_BITS = 34
_CELLS_BEFORE_MERGING = 2_000_000


@dataclass(frozen=True, eq=False)
class PrecomputedRates:
    """An `ItemRateSource` that is exact for the rows and spans that were asked about."""

    counts: ItemCounts
    spans: tuple[int, ...]
    """Minutes; the first is the retention."""

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        assert retention // MINUTE == self.spans[0] and set(spans) <= set(self.spans), "not asked beforehand"
        return self.counts.rates(item, time, retention, spans)


@dataclass(frozen=True, eq=False)
class _Queries:
    """Items and minutes, laid out as in `ItemCounts`."""

    keys: np.ndarray
    offsets: np.ndarray
    minute: np.ndarray


def item_rates(
    pairs: Partitions[tuple[Log, Log]], retention: int, spans: tuple[int, ...]
) -> Partitions[ItemRateSource]:
    """As `precompute_rates`. A single bucket needs no help, and is counted only if its rates are used."""
    if len(pairs) == 1:
        return pairs.map(lambda pair: LogItemRates(pair[0]))
    return precompute_rates(pairs, retention, spans)


def precompute_rates(
    pairs: Partitions[tuple[Log, Log]], retention: int, spans: tuple[int, ...], *, together: bool = False
) -> Partitions[PrecomputedRates]:
    """Each part has a bucket's events, and the rows that it asks about. `retention` is in microseconds.

    The answers come in the same parts, or `together` in one.
    """
    count, spans = len(pairs), (retention // MINUTE, *spans)

    def ask(_: int, pair: tuple[Log, Log]) -> Iterator[tuple[int, Any]]:
        counts = ItemCounts.of(pair[0])
        asked = counts if pair[1] is pair[0] else ItemCounts.of(pair[1])
        for owner, (own, wanted) in enumerate(zip(_cut(counts, count), _cut(asked, count), strict=True)):
            if len(own.minute) or len(wanted.minute):
                yield owner, (own, _Queries(wanted.keys, wanted.offsets, wanted.minute))

    def answer(_: int, inbox: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        waiting: list[ItemCounts] = []
        questions: dict[int, list[_Queries]] = {}
        for sender, (counts, asked) in inbox:
            waiting.append(counts)
            questions.setdefault(0 if together else sender, []).append(asked)
            if sum(len(each.minute) for each in waiting[1:]) > _CELLS_BEFORE_MERGING:
                waiting = [merged(waiting)]
        counts = merged(waiting)
        del waiting
        marks = _marks(np.arange(len(counts.keys)), counts.offsets, counts.minute)
        for asker, asked in questions.items():
            yield asker, _coarsened(counts, marks, asked, spans)

    answers = pairs.shuffle(ask, count).shuffle(answer, 1 if together else count)
    return answers.map(lambda inbox: PrecomputedRates(_joined(by_sender(inbox)), spans))


def merged(parts: Sequence[ItemCounts]) -> ItemCounts:
    """The counts of several groups of users as one."""
    joined = _joined(parts)
    keys, codes = np.unique(joined.keys, return_inverse=True)
    first_shown = np.full(len(keys), NEVER)
    np.minimum.at(first_shown, codes, joined.first_shown)
    item = np.repeat(codes, np.diff(joined.offsets))
    order = sort_order(item, joined.minute)
    item, minute = item[order], joined.minute[order]
    cells = run_offsets(item, minute)
    totals = _accumulated(np.diff(joined.totals, axis=0).take(order, axis=0)).take(cells, axis=0)
    offsets = item[cells[:-1]].searchsorted(np.arange(len(keys) + 1))
    return ItemCounts(keys, first_shown, offsets, minute[cells[:-1]], totals)


def _coarsened(
    counts: ItemCounts, marks: np.ndarray, questions: Iterable[_Queries], spans: Sequence[int]
) -> ItemCounts:
    """The items asked about, with their cells summed wherever no question's window begins or ends."""
    wanted, edges = np.zeros(len(counts.keys), bool), np.zeros(len(marks) + 1, bool)
    for asked in questions if len(counts.keys) else ():
        codes = np.minimum(counts.keys.searchsorted(asked.keys), len(counts.keys) - 1)
        known, sizes = counts.keys[codes] == asked.keys, np.diff(asked.offsets)
        wanted[codes[known & (sizes > 0)]] = True
        moments = _marks(codes, asked.offsets, asked.minute)[np.repeat(known, sizes)]
        for span in {0, *(min(span, spans[0]) for span in spans)}:
            edges[marks.searchsorted(moments - span)] = True
    items = np.flatnonzero(wanted)
    edges[counts.offsets[items]] = edges[counts.offsets[items + 1]] = True
    bounds = np.flatnonzero(edges)
    kept = np.flatnonzero(wanted[marks[bounds[:-1]] >> _MINUTE_BITS])
    starts = bounds[kept]
    tallies = counts.totals.take(bounds[kept + 1], axis=0) - counts.totals.take(starts, axis=0)
    offsets = np.append(starts.searchsorted(counts.offsets[items]), len(starts))
    return ItemCounts(
        counts.keys[items], counts.first_shown[items], offsets, counts.minute[starts], _accumulated(tallies)
    )


def _marks(codes: np.ndarray, offsets: np.ndarray, minute: np.ndarray) -> np.ndarray:
    """Item and minute in one number, with room below for any retention."""
    return np.repeat(codes << _MINUTE_BITS, np.diff(offsets)) + (minute + (1 << _MINUTE_BITS - 2))


def _cut(counts: ItemCounts, count: int) -> Iterator[ItemCounts]:
    """The items of each of `count` owners."""
    for first, stop in pairwise(partition_of(counts.keys, count).searchsorted(np.arange(count + 1))):
        offsets = counts.offsets[first : stop + 1]
        cells = counts.minute[offsets[0] : offsets[-1]], counts.totals[offsets[0] : offsets[-1] + 1]
        yield ItemCounts(
            counts.keys[first:stop], counts.first_shown[first:stop], offsets - offsets[0], *cells
        )


def _joined(parts: Sequence[ItemCounts]) -> ItemCounts:
    """One after another. It is valid if their keys ascend."""

    def end_to_end(columns: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *columns])

    totals, end = np.zeros((sum(len(part.minute) for part in parts) + 1, len(TALLIES)), np.int64), 0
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


def _accumulated(tallies: np.ndarray) -> np.ndarray:
    totals = np.zeros((len(tallies) + 1, len(TALLIES)), np.int64)
    np.cumsum(tallies, axis=0, out=totals[1:])
    return totals
