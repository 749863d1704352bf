"""The sweep over part of a user's events, and over keys of which an item has several, such as its tags."""

from dataclasses import dataclass, replace

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import NEVER
from wearout.features import sweep
from wearout.features.batch import Batch, Candidates, Past


def with_own_past(batch: Batch) -> Batch:
    """The batch without the events before its first user's and after its last's. No array is copied."""
    first, stop = batch.past_start.min(initial=len(batch.past.time)), batch.past_stop.max(initial=0)
    if first == 0 and stop == len(batch.past.time):
        return batch
    bounds = {"past_start": batch.past_start - first, "past_stop": batch.past_stop - first}
    return replace(batch, past=batch.past[first:stop], **bounds)


def with_events(batch: Batch, kept: np.ndarray) -> Batch:
    """The batch with only the past events that the mask `kept` selects."""
    rows = np.flatnonzero(kept)
    start, stop = rows.searchsorted(batch.past_start), rows.searchsorted(batch.past_stop)
    return replace(batch, past=batch.past[rows], past_start=start, past_stop=stop)


def outcomes_as_clicks(batch: Batch, outcome: str) -> Batch:
    """The batch with only the events that had an outcome, which the sweep then counts in place of clicks."""
    times = batch.past.outcome_times.get(outcome, np.broadcast_to(NEVER, len(batch.past.time)))
    return with_events(replace(batch, past=replace(batch.past, click_time=times)), times != NEVER)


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
        return (
            by_candidate if self.offsets is None else np.repeat(by_candidate, np.diff(self.offsets), axis=0)
        )

    def reduce(self, function: np.ufunc, by_value: np.ndarray, empty: float) -> np.ndarray:
        """Combine each candidate's entries, along the first axis. One without a value gets `empty`."""
        if self.offsets is None:
            known = (self.keys != NO_KEY).reshape(-1, *(1,) * (by_value.ndim - 1))
            return np.where(known, by_value, by_value.dtype.type(empty))
        known = np.diff(self.offsets) > 0
        reduced = np.full((len(known), *by_value.shape[1:]), empty, by_value.dtype)
        reduced[known] = function.reduceat(by_value, self.offsets[:-1][known], axis=0)
        return reduced

    def mean(self, by_value: np.ndarray, empty: float) -> np.ndarray:
        """The mean of each candidate's rows of a matrix."""
        sums = self.reduce(np.add, by_value, empty)
        if self.offsets is not None:
            sums /= np.maximum(np.diff(self.offsets), 1).astype(sums.dtype)[:, None]
        return sums


def value_exposure(
    batch: Batch, name: str, values: KeyValues, every_value: bool, retention: int, *, fading: bool = False
) -> np.ndarray:
    """`sweep.exposure` of each of the candidates' `values`.

    With `every_value`, a past event counts for all of its own values, and not only for the first.
    """
    if values.offsets is not None:
        candidates = Candidates(values.spread(batch.candidates.time), values.keys)
        batch = replace(batch, candidates=candidates, offsets=values.offsets[batch.offsets])
    past = batch.past
    if not (every_value and name in past.lists):
        return sweep.exposure(batch, past.labels(name), values.keys, retention, fading=fading)
    offsets, keys = past.members(name)
    event = np.repeat(np.arange(len(past.time)), np.diff(offsets))
    by_value = Past(past.time[event], past.click_time[event], past.shown[event], keys)
    start, stop = offsets[batch.past_start], offsets[batch.past_stop]
    batch = replace(batch, past=by_value, past_start=start, past_stop=stop)
    return sweep.exposure(batch, keys, values.keys, retention, fading=fading)
