"""Merging raw events into impressions: duplicates become one, and clicks find their impression.

Files and the server's store both go through here, so they agree whatever order events arrive in. In this
module `impression` is the column `impression_id`, and an event that is `shown` is an impression. Any other
event is a click, or else reports an outcome; it then has no click time, but is attached just as a click is.
"""

from typing import NamedTuple

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import HOUR, NEVER, run_offsets
from wearout.data.ordering import gather, sort_order, sortable
from wearout.runtime.threads import group_spans, in_threads

DOUBLE_FIRE_WINDOW = 2_000_000
"""Microseconds. A client that logs the same impression again this soon has not shown it again."""
LATE_VIEW_WINDOW = HOUR
"""A view that is reported later than this after its row was served is an impression at its own time."""

_NONE = np.empty(0, np.int64)


class Events(NamedTuple):
    """Raw events as columns, in any order."""

    time: np.ndarray
    """int64. For a click that is an event of its own: when it happened."""
    item: np.ndarray
    """Integers: keys or codes."""
    click_time: np.ndarray
    """int64, `NEVER` without a click."""
    shown: np.ndarray
    """bool: false for a click that is an event of its own."""
    impression: np.ndarray | None = None
    """Integers, `NO_KEY` where missing."""
    position: np.ndarray | None = None
    """Floats, NaN where missing."""
    user: np.ndarray | None = None
    """Integers; None when all events are one user's."""
    history: np.ndarray | None = None
    """bool: clicks that came with a data set as history. They never turn an impression into a click."""
    viewed: np.ndarray | None = None
    """bool: false for an impression that was served, and not on screen when it was logged."""
    itemless: np.ndarray | None = None
    """bool: outcomes that name no item, such as an unsubscribe."""

    def take(self, rows: np.ndarray) -> "Events":
        return Events._make(None if column is None else column[rows] for column in self)


class Merged(NamedTuple):
    """What became of the events. All but `click_time` are indices into them."""

    rows: np.ndarray
    """The events that remain, by user, time, impression (missing first), position (missing last) and item."""
    click_time: np.ndarray
    """One for each of `rows`: its earliest click, never before its time."""
    copies: np.ndarray
    """Events that repeat the one at the same place in `originals`. A double-fired copy has a later time."""
    originals: np.ndarray
    clicks: np.ndarray
    """Click events that now belong to the impression at the same place in `targets`."""
    targets: np.ndarray

    def attribute(self, column: np.ndarray, *, outcome: bool = False) -> np.ndarray:
        """Another column of the events, for `rows`. Where copies disagree, the greatest known value wins.

        Missing must be NaN or the least value. Only an `outcome`, such as dwell, is taken from clicks too.
        """
        if len(self.copies) or (outcome and len(self.clicks)):
            column = column.copy()
            np.fmax.at(column, self.originals, column[self.copies])
            if outcome:
                np.fmax.at(column, self.targets, column[self.clicks])
        return gather(column, self.rows)

    def viewed(self, events: Events) -> np.ndarray:
        """Which of `rows` were on screen: some copy says so, or a click or an outcome event proves it."""
        if events.viewed is None:
            return np.ones(len(self.rows), bool)
        return self.attribute(events.viewed | ~events.shown, outcome=True) | (self.click_time != NEVER)

    def outcome(self, column: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An `--outcome` column of the events, for `rows`: its value or 0, and when it happened or `NEVER`.

        The values of the events that were attached to an impression add up, and replace its own. The time
        is that of the first of them.
        """
        column = np.where(column == 0, np.float32(np.nan), column)
        np.fmax.at(column, self.originals, column[self.copies])
        has_value = ~np.isnan(column[self.clicks])
        reports, owners = self.clicks[has_value], self.targets[has_value]
        column[owners], reported = 0, np.full(len(column), NEVER)
        np.add.at(column, owners, column[reports])
        np.minimum.at(reported, owners, np.maximum(time[reports], time[owners]))
        values, reported = np.nan_to_num(gather(column, self.rows)), gather(reported, self.rows)
        own_time = np.where(self.click_time == NEVER, gather(time, self.rows), self.click_time)
        return values, np.where(values == 0, NEVER, np.where(reported == NEVER, own_time, reported))


def merge_events(events: Events) -> Merged:
    """Merge events that are equal in user, item, time, impression and position, and attach clicks.

    Impressions that have an `impression_id` need not be equal in time: each that follows the one before
    within `DOUBLE_FIRE_WINDOW` is a copy of the first. So is the first report that a row which was served
    unviewed has come on screen, within `LATE_VIEW_WINDOW`.

    A click belongs to the impression of its item with the same `impression_id`. If either has none, it
    belongs to the user's latest impression of the item at or before it. Failing that, it stays a row.
    An outcome that names no item belongs in the same way to the latest viewed impression of any item.
    """
    if events.user is None or not len(events.time):
        return _merge(events)
    by_user = sort_order(events.user)
    offsets = run_offsets(gather(events.user, by_user))

    click_time = np.empty(len(by_user), np.int64)

    def merge_users(span: tuple[int, int]) -> tuple[slice, list[np.ndarray]]:
        """Leaves what remains of some users' events at the start of their places in `by_user`."""
        start = offsets[span[0]]
        rows = by_user[start : offsets[span[1]]].copy()
        part = _merge(events.take(rows))
        kept = slice(start, start + len(part.rows))
        by_user[kept], click_time[kept] = rows.take(part.rows), part.click_time
        return kept, [rows[places] for places in part[2:]]

    spans, folded = zip(*in_threads(merge_users, group_spans(offsets)), strict=True)
    end = 0
    for kept in spans:
        start, end = end, end + kept.stop - kept.start
        if start != kept.start:
            by_user[start:end], click_time[start:end] = by_user[kept], click_time[kept]
    return Merged(by_user[:end], click_time[:end], *map(np.concatenate, zip(*folded, strict=True)))


def event_order(events: Events) -> np.ndarray:
    """The order that `Merged.rows` describes, with nothing merged."""
    return sort_order(*_identity(events))


def _identity(events: Events) -> list[np.ndarray]:
    identity = [] if events.user is None else [events.user]
    identity.append(events.time)
    if events.impression is not None:
        identity.append(_missing_first(events.impression))
    if events.position is not None:
        identity.append(sortable(events.position))
    return [*identity, events.item, events.shown]


def _merge(events: Events) -> Merged:
    identity = _identity(events)
    rows = sort_order(*identity)
    click_time = events.click_time.take(rows)
    offsets = run_offsets(*(column.take(rows) for column in identity))
    copies = originals = clicks = targets = _NONE
    if len(offsets) <= len(rows):
        starts = offsets[:-1]
        copies, originals = np.delete(rows, starts), np.repeat(rows[starts], np.diff(offsets) - 1)
        rows, click_time = rows[starts], np.minimum.reduceat(click_time, starts)
    for find_copies in (_double_fired, _late_views):
        late, first = find_copies(_with_views_of(events, copies, originals), rows)
        if len(late):
            np.minimum.at(click_time, first, click_time[late])
            kept_as = np.arange(len(events.time))
            kept_as[rows[late]] = rows[first]
            copies, originals = np.append(copies, rows[late]), np.append(kept_as[originals], rows[first])
            rows, click_time = np.delete(rows, late), np.delete(click_time, late)
    if not events.shown.all():
        found, owners = _attach(_with_views_of(events, copies, originals).take(rows), click_time)
        clicks, targets = rows[found], rows[owners]
        rows, click_time = np.delete(rows, found), np.delete(click_time, found)
    return Merged(rows, np.maximum(click_time, events.time.take(rows)), copies, originals, clicks, targets)


def _double_fired(events: Events, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Places in the sorted `rows`: of impressions that were logged again, and of the first copy of each."""
    if events.impression is None:
        return _NONE, _NONE
    places = np.flatnonzero((events.shown & (events.impression != NO_KEY)).take(rows))
    # Only a moment with another one just before or after it can hold a copy, and most logs have few.
    times = events.time.take(rows.take(places))
    moments = run_offsets(times)
    gaps = np.diff(times[moments[:-1]])
    close = (gaps > 0) & (gaps <= DOUBLE_FIRE_WINDOW)
    if not close.any():
        return _NONE, _NONE
    places = places[np.repeat(np.append(close, False) | np.append(False, close), np.diff(moments))]
    # Sorting one hashed column is much quicker than sorting four, and shows whether any pair repeats.
    pairs = events.impression.take(rows[places]) * np.int64(0x1E3779B97F4A7C15) + events.item.take(
        rows[places]
    )
    if np.diff(np.sort(pairs)).all():
        return _NONE, _NONE

    near = events.take(rows[places])
    position = None if near.position is None else sortable(near.position)
    keys = [key for key in (near.user, near.impression, position, near.item) if key is not None]
    order = sort_order(*keys)  # It is stable, so each impression's copies stay in time order.
    repeats = np.append(False, np.diff(near.time[order]) <= DOUBLE_FIRE_WINDOW)
    repeats[run_offsets(*(key[order] for key in keys))[:-1]] = False
    firsts = np.flatnonzero(~repeats)[np.cumsum(~repeats) - 1]
    return places[order[repeats]], places[order[firsts[repeats]]]


def _with_views_of(events: Events, copies: np.ndarray, originals: np.ndarray) -> Events:
    """The events, with each original viewed if one of its copies is."""
    if events.viewed is None or not len(copies):
        return events
    viewed = events.viewed.copy()
    viewed[originals[viewed[copies]]] = True
    return events._replace(viewed=viewed)


def _late_views(events: Events, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Places in the sorted `rows`: of reports that a served row came on screen, and of those served rows."""
    if events.viewed is None or events.impression is None or events.viewed.all():
        return _NONE, _NONE
    named, viewed = (events.shown & (events.impression != NO_KEY)).take(rows), events.viewed.take(rows)
    keys = [key.take(rows) for key in (events.user, events.item, events.impression) if key is not None]
    among = named & _may_match(keys, named & ~viewed) & _may_match(keys, named & viewed)
    owner = np.full(len(rows), -1)
    _find_impressions(owner, ~viewed, events.time.take(rows), keys, among)
    late = np.flatnonzero(owner >= 0)
    late = late[events.time[rows[late]] - events.time[rows[owner[late]]] <= LATE_VIEW_WINDOW]
    if events.position is not None:  # A missing position fits any.
        late = late[~(np.abs(events.position[rows[late]] - events.position[rows[owner[late]]]) > 0)]
    served, first_reports = np.unique(owner[late], return_index=True)
    return late[first_reports], served


def _missing_first(impression: np.ndarray) -> np.ndarray:
    return np.where(impression == NO_KEY, impression.min(initial=1) - 1, impression)


def _attach(events: Events, click_time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The clicks that have an impression, and those impressions. Updates their `click_time` in place."""
    shown, user = events.shown, [] if events.user is None else [events.user]
    owner = np.full(len(shown), -1)

    def search(keys: list[np.ndarray], among: np.ndarray) -> None:
        if events.impression is None:
            return _find_impressions(owner, shown, events.time, keys, among)
        named = events.impression != NO_KEY
        _find_impressions(owner, shown, events.time, [*keys, events.impression], among & named, or_next=True)
        _find_impressions(
            owner, shown, events.time, keys, among & np.where(shown, ~named, named & (owner < 0))
        )
        return _find_impressions(owner, shown, events.time, keys, among & (shown | ~named))

    search([*user, events.item], _may_match([*user, events.item], ~shown))
    if events.itemless is not None and events.itemless.any():
        search(user, events.itemless | (shown if events.viewed is None else shown & events.viewed))

    clicks = np.flatnonzero(owner >= 0)
    own = clicks if events.history is None else clicks[~events.history[clicks]]
    np.minimum.at(click_time, owner[own], click_time[own])
    # A data set's history is dropped where it repeats a click of the log itself, and otherwise kept.
    clicks = clicks[(click_time[owner[clicks]] != NEVER) | (click_time[clicks] == NEVER)]
    return clicks, owner[clicks]


def _may_match(keys: list[np.ndarray], marked: np.ndarray) -> np.ndarray:
    """A Bloom filter: true for every row that has the same `keys` as a `marked` row, and for few others."""
    size = 4 << len(marked).bit_length()
    slots = keys[0].astype(np.int64)
    for key in keys[1:]:
        slots *= 40_503
        slots += key
    slots &= size - 1
    is_marked = np.zeros(size, bool)
    is_marked[slots[marked]] = True
    return is_marked[slots]


def _find_impressions(
    owner: np.ndarray,
    shown: np.ndarray,
    time: np.ndarray,
    keys: list[np.ndarray],
    among: np.ndarray,
    *,
    or_next: bool = False,
) -> None:
    """Give each row `among` that is not `shown` the latest one among them that is, with the same `keys`.

    With `or_next`, a click that precedes all of those, as when clocks differ, gets the first.
    """
    rows = np.flatnonzero(among)[::-1]  # Backwards, so that the top slot wins among simultaneous rows.
    if shown[rows].all() or not shown[rows].any():
        return
    rows = rows[sort_order(*(key[rows] for key in keys), time[rows], ~shown[rows])]
    shown = shown[rows]
    places = np.flatnonzero(~shown)
    clicks, targets = rows[places], rows[shown]
    before = places - np.arange(len(places))
    for neighbour in (before, before - 1) if or_next else (before - 1,):
        target = targets[neighbour % len(targets)]
        same = (neighbour >= 0) & (neighbour < len(targets))
        for key in keys:
            same &= key[target] == key[clicks]
        owner[clicks[same]] = target[same]
