"""Cutting the histories that networks read out of flat arrays of events."""

from dataclasses import dataclass

import numpy as np
from numba import boolean, int64

from wearout.features.batch import Batch
from wearout.features.sweep import MAX_EVENTS
from wearout.runtime.compiled import kernel, reads, step, writes


@dataclass(frozen=True, eq=False)
class HistoryRanges:
    """A batch's distinct histories. Consecutive candidates with the same user and time share one.

    History `h` is the past events `[start[h], stop[h])`.
    Its candidates are `[offsets[h], offsets[h + 1])`.
    """

    offsets: np.ndarray
    user: np.ndarray
    """The user's index in the batch."""
    time: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, batch: Batch, retention: int | None) -> "HistoryRanges":
        """`retention` is in microseconds; with None, only the number of events is bounded."""
        found = np.empty((5, len(batch) + 1), np.int64)
        users = (batch.past_start, batch.past_stop, batch.offsets)
        count = _find_ranges(
            *users, batch.past.time, batch.candidates.time, retention or 0, MAX_EVENTS, found
        )
        return cls(found[0, : count + 1], *found[1:, :count])

    def __len__(self) -> int:
        return len(self.time)


@dataclass(frozen=True, eq=False)
class Windows:
    """The newest events of some histories, as [histories, slots]: oldest first, padded before the oldest."""

    event: np.ndarray
    """int64 indices into the flat arrays; -1 on padding."""
    clicked: np.ndarray
    """float32: 1 where the event had been clicked by the history's time."""
    age: np.ndarray
    """float64 seconds since the event; 0 on padding."""


def cut_windows(
    time: np.ndarray,
    click_time: np.ndarray,
    shown: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    now: np.ndarray,
    length: int,
    *,
    clicks_only: bool = False,
    trim: bool = False,
) -> Windows:
    """The newest `length` of the events `[start[i], stop[i])`, as they were known at `now[i]`.

    `trim` leaves out the slots that are padding in every window, but always keeps one.
    """
    shape = (len(now), length)
    event, clicked, age = np.full(shape, -1), np.zeros(shape, np.float32), np.zeros(shape)
    longest = _cut(time, click_time, shown, start, stop, now, clicks_only, event, clicked, age)
    first = length - max(longest, 1) if trim else 0
    return Windows(event[:, first:], clicked[:, first:], age[:, first:])


@step
def _first_at_least(values: np.ndarray, low: int, high: int, bound: int) -> int:
    """The first index in `[low, high)` whose value is at least `bound`, or `high`. `values` is sorted."""
    return low + np.searchsorted(values[low:high], bound)  # type: ignore[return-value]


@kernel(*[reads(np.int64)] * 5, int64, int64, writes(np.int64, 2))
def _find_ranges(
    past_start: np.ndarray,
    past_stop: np.ndarray,
    offsets: np.ndarray,
    time: np.ndarray,
    candidate_time: np.ndarray,
    retention: int,
    most: int,
    found: np.ndarray,
) -> int:
    """Fill `found` with the five fields of `HistoryRanges`, one to a row, and return how many there are."""
    count = 0
    for user in range(len(past_start)):
        for row in range(offsets[user], offsets[user + 1]):
            now = candidate_time[row]
            if row > offsets[user] and now == candidate_time[row - 1]:
                continue
            start = past_start[user]
            stop = _first_at_least(time, start, past_stop[user], now)
            if retention:
                start = _first_at_least(time, start, stop, now - retention)
            if stop - start > most:  # Events with the same time are all kept or all dropped.
                start = _first_at_least(time, start, stop, time[stop - most - 1] + 1)
            found[0, count], found[1, count], found[2, count] = row, user, now
            found[3, count], found[4, count] = start, stop
            count += 1
    found[0, count] = len(candidate_time)
    return count


@kernel(
    *(reads(np.int64), reads(np.int64), reads(np.bool_)),
    *[reads(np.int64)] * 3,
    *(boolean, writes(np.int64, 2), writes(np.float32, 2), writes(np.float64, 2)),
)
def _cut(
    time: np.ndarray,
    click_time: np.ndarray,
    shown: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    now: np.ndarray,
    clicks_only: bool,
    event: np.ndarray,
    clicked: np.ndarray,
    age: np.ndarray,
) -> int:
    """Fill `event`, `clicked` and `age` from the right, and return the length of the longest window."""
    length = event.shape[1]
    longest = 0
    for window in range(len(now)):
        slot, place = length, stop[window]
        while slot > 0 and place > start[window]:
            place -= 1
            known_click = click_time[place] < now[window]
            if known_click or (shown[place] and not clicks_only):
                slot -= 1
                event[window, slot] = place
                clicked[window, slot] = known_click
                age[window, slot] = (now[window] - time[place]) / 1e6
        longest = max(longest, length - slot)
    return longest
