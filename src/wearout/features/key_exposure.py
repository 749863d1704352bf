"""The sweep over part of a user's events, and over keys of which an item has several, such as its tags."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import NEVER
from wearout.features import sweep
from wearout.features.batch import Batch, Candidates

_NO_POSITIONS = np.broadcast_to(np.float32(np.nan), 2**48)


def with_own_past(batch: Batch) -> Batch:
    """The batch without the events before its first user's and after its last's. No array is copied."""
    first, stop = batch.past_start.min(initial=len(batch.past.time)), batch.past_stop.max(initial=0)
    if first == 0 and stop == len(batch.past.time):
        return batch
    bounds = {"past_start": batch.past_start - first, "past_stop": batch.past_stop - first}
    return replace(batch, past=batch.past[first:stop], **bounds)


def with_events(batch: Batch, kept: np.ndarray) -> Batch:
    """The batch with only the past events that the mask `kept` selects."""
    rows = kept.nonzero()[0]
    start, stop = rows.searchsorted(batch.past_start), rows.searchsorted(batch.past_stop)
    return replace(batch, past=batch.past[rows], past_start=start, past_stop=stop)


def outcomes_as_clicks(batch: Batch, outcome: str) -> Batch:
    """The batch with only the events that had an outcome, which the sweep then counts in place of clicks."""
    if (times := batch.past.outcome_times.get(outcome)) is None:
        times = np.full(len(batch.past.time), NEVER)
    past = replace(batch.past, click_time=times, outcomes={}, outcome_times={})
    return with_events(replace(batch, past=past), times != NEVER)


@dataclass(frozen=True, eq=False)
class KeyValues:
    """The values that some candidates have for one key."""

    keys: np.ndarray
    offsets: np.ndarray | None
    """Candidate `c` has `keys[offsets[c] : offsets[c + 1]]`. None if each has one, which may be `NO_KEY`."""

    @classmethod
    def of(cls, candidates: Candidates, name: str, every_value: bool) -> "KeyValues":
        """Each candidate's first value or, with `every_value`, all of them."""
        if every_value and name in candidates.lists:
            offsets, keys = candidates.members(name)
            return cls(keys, offsets)
        return cls(candidates.labels(name), None)

    def spread(self, by_candidate: np.ndarray) -> np.ndarray:
        """Each candidate's entry, once for each of its values."""
        return by_candidate if self.offsets is None else by_candidate.repeat(self._sizes, axis=0)

    def reduce(self, function: np.ufunc, by_value: np.ndarray, empty: float) -> np.ndarray:
        """Combine each candidate's entries, along the first axis. One without a value gets `empty`.

        The result may be `by_value` itself.
        """
        known = self._known
        if self.offsets is not None:
            by_value = function.reduceat(by_value, self.offsets[:-1][known], axis=0)
        if isinstance(known, slice):
            return by_value
        reduced = np.full((len(known), *by_value.shape[1:]), empty, by_value.dtype)
        reduced[known] = by_value[known] if self.offsets is None else by_value
        return reduced

    def mean(self, by_value: np.ndarray, empty: float) -> np.ndarray:
        """The mean of each candidate's rows of a matrix."""
        sums = self.reduce(np.add, by_value, empty)
        if self.offsets is not None:
            sums /= np.maximum(self._sizes, 1).astype(sums.dtype)[:, None]
        return sums

    @cached_property
    def _sizes(self) -> np.ndarray:
        """How many values each candidate has."""
        return self.keys != NO_KEY if self.offsets is None else self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def _known(self) -> np.ndarray | slice:
        """The candidates that have a value: a mask, or a slice of all."""
        return slice(None) if self._sizes.all() else self._sizes > 0


def value_exposure(
    batch: Batch, name: str, values: KeyValues, every_value: bool, retention: int, *, fading: bool = False
) -> np.ndarray:
    """`sweep.exposure` of each of the candidates' `values`.

    With `every_value`, a past event counts for all of its own values, and not only for the first.
    """
    asking = batch.offsets if values.offsets is None else values.offsets[batch.offsets]
    queries = sweep.Queries(asking, values.spread(batch.candidates.time), values.keys)
    past, start, stop = batch.past, batch.past_start, batch.past_stop
    time, click_time, shown, keys = past.time, past.click_time, past.shown, past.labels(name)
    if every_value and name in past.lists:
        offsets, keys = past.members(name)
        start, stop, sizes = offsets[start], offsets[stop], offsets[1:] - offsets[:-1]
        time, click_time, shown = time.repeat(sizes), click_time.repeat(sizes), shown.repeat(sizes)
    events = sweep.Events(start, stop, time, click_time, shown, _NO_POSITIONS, keys)
    return sweep.answer(events, queries, retention, fading=fading)
