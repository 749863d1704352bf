"""Merging new events with stored ones, by the same rules (`data.merge`) as the rows of a file."""

from dataclasses import dataclass

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import NEVER, run_offsets
from wearout.data.merge import Merged, event_order, merge_events
from wearout.data.ordering import sortable
from wearout.data.schema import LABEL_KINDS
from wearout.serving.state import cells
from wearout.serving.state.key_tables import rows_among
from wearout.serving.state.records import (
    CLICK_TIME,
    IMPRESSION,
    ITEM,
    OWN_CLICK_TIME,
    TIME,
    Records,
)

_LEAST = np.iinfo(np.int64).min
_ODD_MULTIPLIER = np.int64(0x1E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class MergeResult:
    """What new events change in a store.

    Attributes:
        added: The new events that are no exact copies, by user and then in the order of a `Log`.
        added_owner: The user of each.
        changed: The stored events that the new ones have changed, as they are now.
        changed_rows: Where those stand among the stored events.
        unmatched_clicks: The user, item and time of each click whose `impression_id` no impression has.
        count_changes: The cells that bring the items' counts up to date.
    """

    added: Records
    added_owner: np.ndarray
    changed: Records
    changed_rows: np.ndarray
    unmatched_clicks: list[tuple[int, int, int]]
    count_changes: np.ndarray

    def slate_times(self) -> np.ndarray:
        """One time for each user and time among the added events."""
        return self.added[TIME][run_offsets(self.added_owner, self.added[TIME])[:-1]]


def merge_with_stored(
    stored: Records, stored_owner: np.ndarray, new: Records, owner: np.ndarray
) -> MergeResult:
    """Merge new events with each other and with stored ones. `owner` and `stored_owner` number the users."""
    related = _related_rows(stored, stored_owner, new, owner)
    if not len(related) and _are_distinct_impressions(new, owner):
        return _without_merging(new, owner)
    before = stored.take(related)
    events, owners = before.followed_by(new), np.concatenate((stored_owner[related], owner))
    raw = events.as_events(owners if np.count_nonzero(owners) else None)
    merged = merge_events(raw)

    order = merged.rows if len(merged.rows) == len(events) else event_order(raw)
    if len(merged.copies):
        order = _absorb_copies(events, owners, order, merged)
    events[CLICK_TIME][:] = events[OWN_CLICK_TIME]
    events[CLICK_TIME][merged.rows] = merged.click_time
    events.merged[:] = True
    counts = merged.viewed(raw) & (events.shown[merged.rows] | (merged.click_time != NEVER))
    events.merged[merged.rows[counts]] = False
    _merge_outcomes(events, merged)

    added_rows = order[order >= len(before)]
    added = events.take(added_rows)
    changed_rows = np.flatnonzero((events.words[: len(before)] != before.words).any(axis=1))
    changed = events.take(changed_rows)
    count_changes = cells.counts_of(added, 1)
    if len(changed):
        recounted = (cells.counts_of(before.take(changed_rows), -1), cells.counts_of(changed, 1))
        count_changes = np.concatenate((count_changes, cells.summed(np.concatenate(recounted))))
    unmatched = _unmatched_clicks(events, owners, merged)
    return MergeResult(added, owners[added_rows], changed, related[changed_rows], unmatched, count_changes)


def impression_hashes(events: Records, owner: np.ndarray) -> np.ndarray:
    """A hash of each impression that all of its copies share. Other impressions may share it by chance."""
    slate = np.where(events[IMPRESSION] == NO_KEY, events[TIME], events[IMPRESSION])
    return (slate + owner * _ODD_MULTIPLIER) * _ODD_MULTIPLIER + events[ITEM]


def _related_rows(stored: Records, stored_owner: np.ndarray, new: Records, owner: np.ndarray) -> np.ndarray:
    """The stored events that share their user and item with a new one. Only those can be merged with it."""
    if not len(stored):
        return stored_owner
    item = np.ascontiguousarray(stored[ITEM])
    # A chance match of the hashes does no harm.
    related = rows_among(item + stored_owner * _ODD_MULTIPLIER, new[ITEM] + owner * _ODD_MULTIPLIER)
    # An outcome that names no item may belong to any impression of its user.
    if len(itemless := np.append(stored_owner[item == NO_KEY], owner[new[ITEM] == NO_KEY])):
        return np.union1d(related, np.flatnonzero(np.isin(stored_owner, itemless)))
    return related


def _are_distinct_impressions(events: Records, owner: np.ndarray) -> bool:
    hashes = np.sort(impression_hashes(events, owner))
    return np.count_nonzero(events.shown) == len(events) and not np.count_nonzero(hashes[1:] == hashes[:-1])


def _without_merging(new: Records, owner: np.ndarray) -> MergeResult:
    """The usual case, in which the events only need to be put in order."""
    order = event_order(new.as_events(owner))
    added, nothing = new.take(order), order[:0]
    added[CLICK_TIME][:] = added[OWN_CLICK_TIME]
    added.merged[:] = added.unviewed & (added[CLICK_TIME] == NEVER)
    _merge_outcomes(added, Merged(np.arange(len(added)), added[CLICK_TIME], *[nothing] * 4))
    return MergeResult(added, owner[order], added.take(nothing), nothing, [], cells.counts_of(added, 1))


def _merge_outcomes(events: Records, merged: Merged) -> None:
    for name in events.outcomes:
        own, (total, time) = events.column(name), events.outcome(name)
        assert own is not None
        total[:], time[:] = 0, NEVER
        total[merged.rows], time[merged.rows] = merged.outcome(own, events[TIME])


def _absorb_copies(events: Records, owners: np.ndarray, order: np.ndarray, merged: Merged) -> np.ndarray:
    """Give each event what its copies add to it. Returns `order` without the exact copies.

    A copy at a slightly different time stays, because a late event may make it the original.
    """
    identity = (
        owners,
        events[TIME],
        events[IMPRESSION],
        sortable(events.position),
        events[ITEM],
        events.shown,
    )
    offsets = run_offsets(*(column[order] for column in identity))
    distinct = order[offsets[:-1]]  # The order is stable, so a stored event comes before its new copies.
    first_of_equals = distinct.repeat(np.diff(offsets))
    np.minimum.at(events[OWN_CLICK_TIME], first_of_equals, events[OWN_CLICK_TIME][order])
    events.unviewed[first_of_equals[~events.unviewed[order]]] = False

    # As in a file, the earliest time wins where copies disagree, and otherwise the greatest known value.
    targets, sources = (
        np.concatenate((first_of_equals, merged.originals)),
        np.concatenate((order, merged.copies)),
    )
    for name, kind in events.columns:
        column = events.column(name)
        assert column is not None
        if kind in LABEL_KINDS:
            column[column == NO_KEY] = _LEAST
            np.maximum.at(column, targets, column[sources])
            column[column == _LEAST] = NO_KEY
        else:
            if kind == "outcome":  # Zero says that nothing happened, so a refund must win over it.
                column[column == 0] = np.nan
            (np.minimum if kind == "time" else np.fmax).at(column, targets, column[sources])
    return distinct


def _unmatched_clicks(events: Records, owners: np.ndarray, merged: Merged) -> list[tuple[int, int, int]]:
    slate = events[IMPRESSION]
    unmatched = ~events.shown & (slate != NO_KEY)
    if not unmatched.any():
        return []
    unmatched[merged.copies] = False
    unmatched[merged.clicks[slate[merged.clicks] == slate[merged.targets]]] = False
    columns = (owners, events[ITEM], events[TIME])
    return list(zip(*(column[unmatched].tolist() for column in columns), strict=True))
