"""Keys, the things that a user can tire of, and each impression's earlier exposure to them.

An impression's exposure to a key is summed up in a *state*: `FIRST` if there was none, `MISSING` if the row
has no value for the key, and otherwise a pair of bins for the number of earlier impressions and for their
recency. The counts equal the feature sweep's. They are made here because the diagnosis must also leave an
item's own impressions out of its category's recency, and must count again without some surfaces.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl
from numba import boolean

from wearout.data.labels import Labels
from wearout.data.log import DAY, MINUTE, run_offsets
from wearout.diagnosis.bins import GAPS, VIEWS, WIDER_VIEWS, Bins, counts
from wearout.diagnosis.log_counts import LogCounts, values_of
from wearout.errors import InputError
from wearout.metrics.fatigue import user_sums
from wearout.runtime.compiled import kernel, reads, writes

ITEM, VOLUME = "item", "user"
"""The names of the two keys that every log has."""

# A recency is a bin of the time since the last impression, and a bin of the number within a recent window.
RECENT_WINDOWS = {120: counts(1, 2, 3, 5, 8, 13, 21), 4320: counts(1, 2, 4, 8)}
"""The bins of the count in each window, by the window's minutes."""
_WINDOW_OF_GAP = np.searchsorted(list(RECENT_WINDOWS), GAPS.starts, "right")
_RECENT_BINS = [*RECENT_WINDOWS.values(), counts(0)]
_RECENCY_GAPS = np.repeat(np.arange(len(GAPS)), [len(_RECENT_BINS[window]) for window in _WINDOW_OF_GAP])
RECENCIES = len(_RECENCY_GAPS)

FIRST, MISSING = 0, 1 + (len(VIEWS) - 1) * RECENCIES
STATES = MISSING + 1
STATE_VIEWS = np.array([0, *np.repeat(np.arange(1, len(VIEWS)), RECENCIES), -1], np.int16)
"""Each state's bin of earlier impressions: 0 for `FIRST` and -1 for `MISSING`."""
STATE_GAPS = np.array([-1, *np.tile(_RECENCY_GAPS, len(VIEWS) - 1), -1], np.int16)
"""Each state's bin of `GAPS`, or -1 if it is not a repeat."""
_RECENT_COUNTS = [count for window in _WINDOW_OF_GAP for count in _RECENT_BINS[window].starts]
STATE_RECENT = np.array([0, *_RECENT_COUNTS * (len(VIEWS) - 1), 0])
"""The fewest impressions that each state has in its recent window."""
IS_REPEAT = STATE_VIEWS > 0
RECENCY_ALONE = np.array(
    [RECENCIES, *np.tile(np.arange(1, RECENCIES + 1), len(VIEWS) - 1), MISSING], np.int16
)
"""For each state, one with the same recency and a fixed count. `FIRST` becomes the longest rest."""


@dataclass(frozen=True)
class FatigueKey:
    """Something that a user can tire of, and how exposure to it is counted."""

    name: str
    counts: Literal["impressions", "other items", "slates"]
    """What is counted among the user's earlier rows that share the row's value."""
    window: int
    """How long an impression counts, in microseconds."""
    views: Bins
    """The bins of the count. There are as many for every key."""
    crossed: frozenset[str] = frozenset()
    """The wider keys whose value varies among the items that share a value of this key."""


def keys_in(log_counts: LogCounts, retention: int) -> tuple[FatigueKey, ...]:
    """A log's keys from the narrowest to the widest: the item, the category and groups, and volume.

    Volume is the number of slates on the row's own surface in the last three days. Over longer times,
    tiring of volume cannot be told from drifting away for any other reason.
    """
    for name in {ITEM, VOLUME} & log_counts.item_values.keys():
        raise InputError(
            f"'{name}' names a key that every log has. To use your column under another name: "
            f"--group my_{name} --column my_{name}={name}"
        )
    sizes = {name: pairs.table["value"].n_unique() for name, pairs in log_counts.item_values.items()}
    groups = sorted((name for name in sizes if sizes[name]), key=lambda name: -sizes[name])
    return (
        FatigueKey(ITEM, "impressions", retention, VIEWS),
        *(
            FatigueKey(
                name, "other items", retention, WIDER_VIEWS, _crossed(log_counts, name, groups[index + 1 :])
            )
            for index, name in enumerate(groups)
        ),
        FatigueKey(VOLUME, "slates", min(3 * DAY, retention), VIEWS),
    )


def _crossed(log_counts: LogCounts, name: str, wider: list[str]) -> frozenset[str]:
    shared = log_counts.item_values[name].table.filter(pl.len().over("value") > 1)

    def varies(other: str) -> bool:
        pairs = shared.join(log_counts.item_values[other].table, on="item", suffix="_other")
        per_value = pairs.select("value", "value_other").n_unique() / max(pairs["value"].n_unique(), 1)
        per_item = len(pairs) / max(pairs.select("value", "item").n_unique(), 1)
        return per_value > 1.25 * per_item

    return frozenset(filter(varies, wider))


@dataclass(frozen=True, eq=False)
class Timeline:
    """What exposure is counted from: one partition's impressions, in the order of a `Log`."""

    user_offsets: np.ndarray
    time: np.ndarray
    slate: np.ndarray
    """int32: a number for each row's slate, ascending."""
    item: np.ndarray
    """int32: each row's item code."""
    coarse_clock: bool
    """If true, slates that share a time happened in an unknown order, so half of them count as earlier."""


@dataclass(frozen=True, eq=False)
class Histories:
    """A partition's rows, grouped into one history for each pair of a user and a value of a key.

    A row has one *entry* for each of its values, so an item with three tags is in three histories.
    """

    rows: np.ndarray
    """int32: each entry's row. A history's entries are together and in time order."""
    offsets: np.ndarray
    """History `h` has the entries `[offsets[h], offsets[h + 1])`."""
    values: np.ndarray
    """int32: each history's index in `value_keys`."""
    value_keys: np.ndarray

    @classmethod
    def of(cls, user_offsets: np.ndarray, labels: Labels) -> "Histories":
        rows, codes = values_of(labels)
        keys = labels.members()[2].keys
        order, offsets = np.empty(len(rows), np.int32), np.zeros(len(rows) + 2, np.int32)
        latest, history = np.full(len(keys), -1, np.int32), np.empty(len(rows), np.int32)
        count = _group(np.searchsorted(rows, user_offsets), codes, latest, history, offsets, order)
        offsets = offsets[: count + 1].copy()
        return cls(rows[order], offsets, codes[order[offsets[:-1]]], keys)

    def take(self, entries: np.ndarray) -> "Histories":
        """The masked entries, without the histories that are left empty."""
        sizes = self.sums(entries).astype(np.int32)
        offsets = np.cumsum(np.append(np.int32(0), sizes[sizes > 0]), dtype=np.int32)
        return replace(self, rows=self.rows[entries], offsets=offsets, values=self.values[sizes > 0])

    def sums(self, values: np.ndarray) -> np.ndarray:
        """float64: each history's sum of one value for each entry."""
        return user_sums(self.offsets, values)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One value for each history, repeated for each of its entries."""
        return np.repeat(values, np.diff(self.offsets))

    def earlier_sums(self, values: np.ndarray, time: np.ndarray) -> np.ndarray:
        """For each entry, the sum of `values` over the strictly earlier entries of its history."""
        before, first = np.append(0.0, np.cumsum(values)), self.spread(self.offsets[:-1])
        moments = run_offsets(first, time)
        return before[np.repeat(moments[:-1], np.diff(moments))] - before[first]

    def states(self, key: FatigueKey, timeline: Timeline, counted: np.ndarray | None = None) -> np.ndarray:
        """int16: each entry's state. `counted` masks the entries that are an exposure; by default, all."""
        slate = timeline.slate[self.rows]
        counted = np.ones(len(slate), bool) if counted is None else counted
        if key.counts == "slates":
            counted = counted & (np.diff(slate, prepend=-1) != 0)
        windows = [key.window, *(min(minutes * MINUTE, key.window) for minutes in RECENT_WINDOWS)]
        own_item = np.zeros((timeline.item.max(initial=0) + 1, len(windows) + 1), np.int32)
        count, recent = np.zeros((2, len(slate)), np.float32)
        gap = np.full(len(slate), np.nan, np.float32)
        entries = (self.offsets, timeline.time[self.rows], slate, timeline.item[self.rows], counted)
        flags = (key.counts == "other items", timeline.coarse_clock)
        _count_earlier(*entries, np.array(windows), *flags, own_item, count, gap, recent)
        return states_of(key, count, gap, recent)

    def by_row(self, states: np.ndarray, row_count: int) -> np.ndarray:
        """Each row's state. A row with several values takes that of one which the user had seen before."""
        row_states = np.full(row_count, MISSING, np.int16)
        row_states[self.rows] = FIRST
        repeats = np.flatnonzero(states)
        rows = self.rows[repeats]
        if np.bincount(rows).max(initial=0) > 1:
            # The lowest hash wins, so that the choice favours neither common nor rare values.
            order = np.argsort(-self.spread(self.values)[repeats], kind="stable")
            rows, repeats = rows[order], repeats[order]
        row_states[rows] = states[repeats]
        return row_states


def states_of(key: FatigueKey, count: np.ndarray, gap: np.ndarray, recent: np.ndarray) -> np.ndarray:
    """int16: the state for each count of earlier impressions, minutes since the last, and recent count.

    The recent count is over the shortest of `RECENT_WINDOWS` that is longer than the gap.
    """
    repeats = np.flatnonzero(count)
    states = np.zeros(len(count), np.int16)
    recency = _RECENCY_OF[GAPS(gap[repeats]), np.minimum(recent[repeats], _MOST_RECENT).astype(np.intp)]
    states[repeats] = 1 + (key.views(count[repeats]) - 1) * RECENCIES + recency
    return states


_MOST_RECENT = 21
_RECENCY_OF = np.array(
    [
        np.searchsorted(_RECENCY_GAPS, gap)
        + np.digitize(range(_MOST_RECENT + 1), _RECENT_BINS[window].starts[1:])
        for gap, window in enumerate(_WINDOW_OF_GAP)
    ],
    np.int16,
)
"""The recency for a bin of `GAPS` and a count in the recent window."""


@kernel(reads(np.int64), reads(np.int32), *[writes(np.int32)] * 4)
def _group(
    user_offsets: np.ndarray,
    codes: np.ndarray,
    latest: np.ndarray,
    history: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
) -> int:
    """A stable counting sort of the entries by user and code. Returns the number of histories.

    It fills `offsets` and `order`. `latest` (each code's newest history) and `history` are scratch space.
    """
    count = 0
    for user in range(len(user_offsets) - 1):
        users_first = count
        for entry in range(user_offsets[user], user_offsets[user + 1]):
            if latest[codes[entry]] < users_first:
                latest[codes[entry]] = count
                count += 1
            history[entry] = latest[codes[entry]]
            offsets[history[entry] + 2] += 1
    for place in range(2, count + 2):
        offsets[place] += offsets[place - 1]
    for entry in range(len(codes)):
        order[offsets[history[entry] + 1]] = entry
        offsets[history[entry] + 1] += 1
    return count


@kernel(
    *(reads(np.int32), reads(np.int64), reads(np.int32), reads(np.int32), reads(np.bool_)),
    *(reads(np.int64), boolean, boolean, writes(np.int32, 2)),
    *[writes(np.float32)] * 3,
)
def _count_earlier(
    offsets: np.ndarray,
    time: np.ndarray,
    slate: np.ndarray,
    item: np.ndarray,
    counted: np.ndarray,
    windows: np.ndarray,
    other_items: bool,
    coarse_clock: bool,
    own_item: np.ndarray,
    count: np.ndarray,
    gap: np.ndarray,
    recent: np.ndarray,
) -> None:
    """Write each entry's count within `windows[0]`, minutes since the last, and count in a recent window.

    `own_item` is zeroed scratch space: each item's count in each window, and last at the current time.
    """
    tails, totals = np.empty(3, np.int64), np.empty(3, np.int64)
    for history in range(len(offsets) - 1):
        first, stop = offsets[history], offsets[history + 1]
        if stop - first == 1:
            continue
        for window in range(3):
            tails[window], totals[window] = first, 0
        # The newest counted entry, and the newest that is of another item than that one.
        newest = newest_other = -1
        start = first
        while start < stop:
            # The entries [start, end) share a time, so none of them is earlier than another.
            now, end, tied = time[start], start, 0
            while end < stop and time[end] == now:
                tied += counted[end]
                own_item[item[end], 3] += counted[end]
                end += 1
            for window in range(3):
                while time[tails[window]] < now - windows[window]:
                    totals[window] -= counted[tails[window]]
                    own_item[item[tails[window]], window] -= counted[tails[window]]
                    tails[window] += 1

            in_slate = 0
            for entry in range(start, end):
                own = item[entry]
                last = newest_other if other_items and newest >= 0 and item[newest] == own else newest
                earlier = totals[0] - other_items * own_item[own, 0]
                rest = now - time[last] if earlier else 0
                unordered = 0
                if coarse_clock:
                    if entry == start or slate[entry] != slate[entry - 1]:
                        in_slate, other = 0, entry
                        while other < end and slate[other] == slate[entry]:
                            in_slate += counted[other]
                            other += 1
                    elsewhere = tied - in_slate - other_items * (own_item[own, 3] - counted[entry])
                    unordered = (max(elsewhere, 0) + 1) // 2
                if earlier + unordered:
                    rest = 0 if unordered else rest
                    window = 1 if rest < windows[1] else 2
                    count[entry], gap[entry] = earlier + unordered, rest / MINUTE
                    recent[entry] = totals[window] - other_items * own_item[own, window] + unordered

            for entry in range(start, end):
                own_item[item[entry], 3] = 0
                if counted[entry]:
                    for window in range(3):
                        totals[window] += 1
                        own_item[item[entry], window] += 1
                    if newest >= 0 and item[newest] != item[entry]:
                        newest_other = newest
                    newest = entry
            start = end
        for entry in range(first, stop):
            for window in range(3):
                own_item[item[entry], window] = 0
