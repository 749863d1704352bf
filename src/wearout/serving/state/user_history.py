"""Each user's merged events in a store.

The newest few stand in one small value, which is all that most writes touch. Older ones are sealed: appended
to two more values, one of records and one of texts. New events are merged with no more of the past than they
may bear on: usually none, else the newest few, and only for an event that may change a sealed one, all.

Events beyond a user's limit move to archives, one for each hour, which are timelines like any other. Ranking
never reads them. With them a copy adds nothing, a deletion subtracts, and an export is whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import HOUR, NEVER
from wearout.data.merge import Events, Merged, merge_events
from wearout.features.sweep import MAX_EVENTS
from wearout.serving.state import item_counters as cells
from wearout.serving.state.layout import ARCHIVE, MIN_TIME, RECENT, SEALED, TEXTS, Header
from wearout.serving.state.records import (
    CATEGORY,
    CLICK_TIME,
    IMPRESSION,
    ITEM,
    OWN_CLICK_TIME,
    TIME,
    VARIANTS,
    Records,
    Rows,
    join_texts,
    split_texts,
)
from wearout.serving.stores.base import Transaction, Values

KEPT_EVENTS = MAX_EVENTS + 2_000
"""More than a candidate sees, so that a request may lag the user's newest event."""
_TRIM_EVERY = 2_000
_MOST_RECENT, _LEFT_RECENT = 64, 12
_MOST_VARIANTS = 8
_NOTHING, _RECENT, _WHOLE = range(3)
"""How much of a user's past is merged with the new events."""

Traits = dict[str, tuple[int, Any]]
"""A user's attributes as the newest events had them, each behind that event's time."""


class Recent(msgspec.Struct, array_like=True, gc=False):
    """A user's newest events, and what a writer must know of the sealed ones."""

    groups: int = 0
    oldest: int = NEVER
    floor: int = MIN_TIME
    """Events up to this time are in the archives."""
    room: int = KEPT_EVENTS + _TRIM_EVERY
    """How many more events may come before the limit is looked at."""
    reach: int = MIN_TIME
    """An event up to this time may change sealed ones. `MIN_TIME` while none is sealed."""
    awaited: list[int] = []
    """The impressions of sealed clicks that a later showing may claim."""
    traits: Traits = {}
    records: bytes = b""
    texts: bytes = b""
    hours: list[int] = []
    """Those that have an archive."""


_NO_EVENTS = Recent()
_decode_recent = msgspec.msgpack.Decoder(Recent).decode


def decode_recent(value: bytes | None) -> Recent:
    return _decode_recent(value) if value else Recent()


def read_rows(read: Callable[[Sequence[bytes]], Values], names: Sequence[bytes], groups: int) -> Rows:
    """All events of these users. One that is moved to an archive meanwhile may come twice."""
    values = read([prefix + name for name in names for prefix in (RECENT, SEALED, TEXTS)])
    recents = [decode_recent(value) for value in values[::3]]
    rows = _rows(recents, list(zip(values[1::3], values[2::3], strict=True)), groups)
    if archives := _archives(names, recents):
        archived = read_rows(read, list(archives), groups)
        rows = Rows.joined([rows, replace(archived, owner=np.array(list(archives.values()))[archived.owner])])
    return rows


def _archive(name: bytes, hour: int) -> bytes:
    return b"%s%s%d" % (name, ARCHIVE, hour)


def _archives(names: Sequence[bytes], recents: list[Recent]) -> dict[bytes, int]:
    """The names of these users' archives, each with its user's place."""
    return {_archive(names[user], hour): user for user, recent in enumerate(recents) for hour in recent.hours}


def _rows(recents: list[Recent], sealed: list[tuple[bytes | None, bytes | None]], groups: int) -> Rows:
    data: list[bytes] = []
    texts: list[bytes] = []
    for recent, (records, lines) in zip(recents, sealed, strict=True):
        own = records + recent.records if records else recent.records
        if own and recent.groups != groups:
            own = Records.decode(own, recent.groups).for_groups(groups).words.tobytes()
        data.append(own)
        texts += (lines or b"", recent.texts)
    merged, sizes = Records.decode_each(data, groups)
    return Rows(np.repeat(np.arange(len(data)), sizes), merged, split_texts(b"".join(texts)))


def _uncounted(records: Records, horizon: int) -> np.ndarray:
    """The changes by which these events leave their items' counts."""
    shown = records.take(np.flatnonzero(records.shown))
    clicked = shown.take(np.flatnonzero(shown[CLICK_TIME] != NEVER))
    views = cells.views(shown[ITEM], shown[TIME], shown.position, -1)
    both = np.concatenate((views, cells.clicks(clicked[ITEM], clicked[CLICK_TIME], -1)))
    return both[cells.times(both) >= horizon]


@dataclass(frozen=True, eq=False)
class _Timelines:
    """Merged events by user and time."""

    rows: Rows
    showing: np.ndarray
    """For a click event that has a showing, its row; else -1."""
    unsettled: np.ndarray
    """Click events that events further back, or yet to come, might claim."""
    changes: np.ndarray
    """To the items' counts."""


class Writer:
    """Changes the events of some users within one transaction."""

    def __init__(self, transaction: Transaction, header: Header, names: Sequence[bytes]):
        """`names` are users' ids in UTF-8, or the names of archives."""
        self._transaction, self._header, self._names = transaction, header, names
        self._horizon, self._groups = header.horizon, len(header.groups)
        self._keys = [RECENT + name for name in names]
        self.recents = [decode_recent(value) for value in transaction.get(self._keys)]
        self._overflow: list[tuple[Rows, np.ndarray]] = []
        """Events that leave for the archives, each with the time that decides for which."""

    def add(self, new: Rows, *, whole_past: bool = False) -> np.ndarray:
        """Merge events in, and return the changes to the items' counts.

        Expired events, and those over the limit, go whenever a user's whole past is at hand.
        """
        is_old = new.records[TIME] <= np.array([recent.floor for recent in self.recents])[new.owner]
        old = new.take(np.flatnonzero(is_old))
        if len(old):
            new = new.take(np.flatnonzero(~is_old))
        earliest = np.full(len(self._names), NEVER)
        np.minimum.at(earliest, new.owner, new.records[TIME])
        counts = np.bincount(new.owner, minlength=len(self._names))
        forced = []
        for recent, time, count in zip(self.recents, earliest.tolist(), counts.tolist(), strict=True):
            recent.room -= count
            forced.append(
                whole_past or recent.room < 0 or recent.groups != self._groups or time <= recent.reach
            )
        depths = np.array([_WHOLE if recent.reach == MIN_TIME else _RECENT for recent in self.recents])
        depths[self._only_go_on(new, earliest, counts)] = _NOTHING
        depths[forced] = _WHOLE

        merged = _merge(self._load(depths.tolist()), new)
        if doubtful := self._doubtful(merged, depths.tolist()):
            depths[doubtful] = _WHOLE
            merged = _merge(self._load(depths.tolist()), new)
        self._divide(merged, depths.tolist())
        changes = merged.changes
        if len(old) or self._overflow:
            changes = np.concatenate((changes, self._fill_archives(old)))
        self._save()
        return changes

    def expire(self) -> np.ndarray:
        """Drop expired events, and return the changes to the items' counts."""
        for name, recent in zip(self._names, self.recents, strict=True):
            due = [hour for hour in recent.hours if hour * HOUR < self._horizon]
            found = self._transaction.get([RECENT + _archive(name, hour) for hour in due])
            recent.hours[: len(due)] = compress(due, found)
        return self.add(_rows([], [], self._groups), whole_past=True)

    def remove(self) -> np.ndarray:
        """Remove all their events, and return the changes to the items' counts."""
        changes = _uncounted(self._load([_WHOLE] * len(self._names)).records, self._horizon)
        for prefix in (RECENT, SEALED, TEXTS):
            for name in self._names:
                self._transaction.set(prefix + name, None)
        if archives := list(_archives(self._names, self.recents)):
            changes = np.concatenate((changes, Writer(self._transaction, self._header, archives).remove()))
        return changes

    def _fill_archives(self, old: Rows) -> np.ndarray:
        """Add the overflow and some `old` new events to the archives. Returns the changes to the counts."""
        rows = Rows.joined([old, *(part for part, _ in self._overflow)])
        time = np.concatenate([old.records[TIME], *(time for _, time in self._overflow)])
        places, owner = np.unique(np.column_stack((rows.owner, time // HOUR)), axis=0, return_inverse=True)
        names = []
        for user, hour in places.tolist():
            self.recents[user].hours = sorted({*self.recents[user].hours, hour})
            names.append(_archive(self._names[user], hour))
        added = Writer(self._transaction, self._header, names).add(replace(rows, owner=owner.ravel()))
        moved = [_uncounted(part.records, MIN_TIME) for part, _ in self._overflow]
        return cells.summed(np.concatenate((added, *moved)))

    def _only_go_on(self, new: Rows, earliest: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Mask the users whose new events are showings that follow the recent ones, and fit beside them."""
        held = [recent.records if recent.groups == self._groups else b"" for recent in self.recents]
        old, sizes = Records.decode_each(held, self._groups)
        if not len(old):
            return sizes > 0
        stops = sizes.cumsum()
        go_on = (sizes > 0) & (sizes + counts <= _MOST_RECENT) & (earliest > old[TIME][stops - 1])
        go_on[new.owner[~new.records.shown]] = False
        if len(clicks := np.flatnonzero(~old.shown & (old[IMPRESSION] != NO_KEY))):
            claimed = clicks[np.isin(old[IMPRESSION][clicks], new.records[IMPRESSION])]
            go_on[stops.searchsorted(claimed, "right")] = False
        return go_on

    def _load(self, depths: list[int]) -> Rows:
        sealed: list[tuple[bytes | None, bytes | None]] = [(None, None)] * len(depths)
        recents = [
            recent if depth != _NOTHING else _NO_EVENTS
            for recent, depth in zip(self.recents, depths, strict=True)
        ]
        wanted = [
            user for user, recent in enumerate(recents) if depths[user] == _WHOLE and recent.reach != MIN_TIME
        ]
        # Reading the recent values again makes sure that all three are of one instant.
        values = self._transaction.get(
            [prefix + self._names[user] for prefix in (SEALED, TEXTS, RECENT) for user in wanted]
        )
        for place, user in enumerate(wanted):
            sealed[user] = values[place], values[len(wanted) + place]
        return _rows(recents, sealed, self._groups)

    def _doubtful(self, merged: _Timelines, depths: list[int]) -> list[int]:
        """The users whose recent events cannot be merged apart from their sealed ones."""
        owner, impression = merged.rows.owner, merged.rows.records[IMPRESSION]
        users = set(owner[merged.unsettled].tolist())
        for user, recent in enumerate(self.recents):
            if recent.awaited and depths[user] != _WHOLE:
                start, stop = np.searchsorted(owner, (user, user + 1))
                if not set(recent.awaited).isdisjoint(impression[start:stop].tolist()):
                    users.add(user)
        return [user for user in users if depths[user] != _WHOLE]

    def _divide(self, merged: _Timelines, depths: list[int]) -> None:
        """Part each user's events into recent ones, sealed ones and overflow."""
        rows = merged.rows
        offsets = np.searchsorted(rows.owner, np.arange(len(depths) + 1)).tolist()
        data, size = rows.records.words.tobytes(), 8 * rows.records.words.shape[1]
        texts, time = rows.texts.tolist(), rows.records[TIME]
        for user, (recent, depth) in enumerate(zip(self.recents, depths, strict=True)):
            start, stop = offsets[user], offsets[user + 1]
            whole, had_sealed = depth == _WHOLE, recent.reach != MIN_TIME
            if whole:
                recent.oldest = int(time[start]) if stop > start else NEVER
            if depth != _NOTHING:
                recent.records, recent.texts, recent.groups = b"", b"", self._groups
            if stop - start > _MOST_RECENT or (whole and (had_sealed or recent.oldest < self._horizon)):
                self._seal(user, merged, np.arange(start, stop), whole)
            else:
                recent.records += data[start * size : stop * size]
                recent.texts += join_texts(texts[start:stop])

    def _save(self) -> None:
        for key, recent in zip(self._keys, self.recents, strict=True):
            if recent.hours:  # So that a sweep comes back for the list.
                recent.oldest = min(recent.oldest, recent.hours[0] * HOUR)
            stays = recent.records or recent.reach != MIN_TIME or recent.hours or recent.traits
            self._transaction.set(key, msgspec.msgpack.encode(recent) if stays else None)

    def _seal(self, user: int, merged: _Timelines, rows: np.ndarray, whole: bool) -> None:
        """Store a user's `rows`: the newest as recent, the others after, or in place of, the sealed ones."""
        recent, everything = self.recents[user], merged.rows
        if whole:
            rows = self._trim(user, merged, rows)
            recent.reach, recent.awaited = MIN_TIME, []
        time, cut = everything.records[TIME][rows], 0
        if len(rows) > _MOST_RECENT:
            cut = int(np.searchsorted(time, time[-_LEFT_RECENT]))
            cut = cut if len(rows) - cut <= 4 * _MOST_RECENT else len(rows)
        older, newer = rows[:cut], rows[cut:]
        if cut:
            looks_back = (merged.showing[newer] >= 0) & (merged.showing[newer] <= older[-1])
            recent.reach = int(time[cut:][looks_back].max(initial=max(time[cut - 1], recent.reach)))
            named = everything.records[IMPRESSION][older[merged.unsettled[older]]]
            recent.awaited = sorted({*recent.awaited, *named.tolist()} - {NO_KEY})

        def encoded(part: np.ndarray) -> tuple[bytes, bytes]:
            return everything.records.take(part).words.tobytes(), join_texts(everything.texts[part].tolist())

        recent.records, recent.texts = encoded(newer)
        for prefix, value in zip((SEALED, TEXTS), encoded(older), strict=True):
            key = prefix + self._names[user]
            if whole:
                self._transaction.set(key, value)
            elif value:
                self._transaction.appends[key] = value

    def _trim(self, user: int, merged: _Timelines, rows: np.ndarray) -> np.ndarray:
        """Those of a user's `rows` that neither expire nor overflow. A click follows its showing."""
        recent, records = self.recents[user], merged.rows.records.take(rows)
        time, seen = records[TIME], ~records.joined
        showing = np.where(seen, np.arange(len(rows)), merged.showing[rows] - rows[:1])
        stays = records.alive(self._horizon) & records.alive(self._horizon)[showing]
        if ARCHIVE in self._names[user]:
            recent.room = NEVER
        else:
            limits = ((seen, KEPT_EVENTS), (np.True_, 3 * KEPT_EVENTS))
            for counted, limit in limits:
                if len(times := time[stays & counted]) > limit + _TRIM_EVERY:
                    recent.floor = max(recent.floor, int(times[-limit - 1]))
            if len(leaving := np.flatnonzero(stays & (time[showing] <= recent.floor))):
                self._overflow.append((merged.rows.take(rows[leaving]), time[showing[leaving]]))
                stays[leaving] = False
            recent.room = _TRIM_EVERY + min(limit - int((stays & counted).sum()) for counted, limit in limits)
        recent.oldest = int(time[stays].min(initial=NEVER))
        return rows[stays]


def _merge(old: Rows, new: Rows) -> _Timelines:
    rows = Rows.joined([old, new])
    records = rows.records
    merged = merge_events(
        Events(
            records[TIME], records[ITEM], records[OWN_CLICK_TIME], records.shown, records[IMPRESSION],
            records.position, rows.owner if np.count_nonzero(rows.owner) else None, records.history,
        )
    )  # fmt: skip
    if len(merged.copies):
        _absorb_copies(rows, merged)

    # Of equal events the first remains, so a row that is not among the old ones is a new event.
    fresh, before, after = merged.rows >= len(old), records[CLICK_TIME][merged.rows], merged.click_time
    before[fresh] = NEVER
    shown = records.shown[merged.rows]
    moved = shown & (before != after)
    added = records.take(merged.rows[shown & fresh])
    changes = [cells.views(added[ITEM], added[TIME], added.position, 1)]
    for click_time, sign in ((before, -1), (after, 1)) if moved.any() else ():
        chosen = moved & (click_time != NEVER)
        changes.append(cells.clicks(records[ITEM][merged.rows[chosen]], click_time[chosen], sign))
    records[CLICK_TIME][merged.rows] = after
    records.joined[:] = False

    order, showing, unsettled = merged.rows, np.full(len(rows), -1), ~records.shown
    if len(clicks := merged.clicks):
        records.joined[clicks] = True
        order = np.concatenate((order, clicks))
        order = order[np.lexsort((records[TIME][order], rows.owner[order]))]
        place = np.empty(len(rows), np.int64)
        place[order] = np.arange(len(order))
        showing[clicks] = place[merged.showings]
        named, time = records[IMPRESSION], records[TIME]
        elsewhere = (named[clicks] != NO_KEY) & (named[clicks] != named[merged.showings])
        unsettled[clicks] = elsewhere | (time[clicks] < time[merged.showings])
    return _Timelines(rows.take(order), showing[order], unsettled[order], np.concatenate(changes))


def _absorb_copies(rows: Rows, merged: Merged) -> None:
    records, copies, originals = rows.records, merged.copies, merged.originals
    np.minimum.at(records[OWN_CLICK_TIME], originals, records[OWN_CLICK_TIME][copies])
    differ = rows.texts[copies] != rows.texts[originals]
    if differ.any():
        least = np.iinfo(np.int64).min
        for word in range(CATEGORY, records.words.shape[1]):
            keys = merged.attribute(np.where(records[word] == NO_KEY, least, records[word]))
            records[word][merged.rows] = np.where(keys == least, NO_KEY, keys)
    for copy, original in zip(copies[differ].tolist(), originals[differ].tolist(), strict=True):
        variants = {*rows.texts[original].split(VARIANTS), *rows.texts[copy].split(VARIANTS)}
        rows.texts[original] = VARIANTS.join(sorted(variants)[-_MOST_VARIANTS:])
