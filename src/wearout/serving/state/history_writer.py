"""Changing users' stored events within one transaction: adding, expiring and removing them.

Each change also returns what is needed to keep the items' counts equal to the stored events.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import NEVER
from wearout.data.merge import DOUBLE_FIRE_WINDOW, LATE_VIEW_WINDOW, event_order
from wearout.data.schema import ExtraColumns
from wearout.serving.state import cells
from wearout.serving.state.key_tables import rows_among
from wearout.serving.state.layout import MIN_TIME
from wearout.serving.state.merging import MergeResult, impression_hashes, merge_with_stored
from wearout.serving.state.records import FIXED_WORDS, ITEM, TIME, Records
from wearout.serving.state.reservations import unexpired, without_reported
from wearout.serving.state.user_history import (
    EventPage,
    PageEntry,
    UserRecord,
    decode_labels,
    encode_labels,
    encode_user,
    page_key,
    page_records,
    read_pages,
)
from wearout.serving.stores.base import Transaction

_TAIL_ROWS = 48
"""The most events in a user's record. Beyond that, they all move to a page."""
_PAGE_ROWS = 512

PagePlace = tuple[int, int]
"""A user's place among the writer's users, and a page's place among that user's. The tail comes last."""


@dataclass(frozen=True, eq=False)
class _Rewrite:
    """A run of one user's pages that must be written anew, with the new events that go into it."""

    user: int
    pages: range
    new: Records
    labels: bytes


class HistoryWriter:
    """Changes the events of some users. Each method writes their records, and may be called only once.

    Args:
        transaction: It must be watching the users' keys, which guard their pages too.
        columns: The store's `Header.record_columns`.
        keys: The users' keys.
        users: The records under those keys.
    """

    def __init__(
        self, transaction: Transaction, columns: ExtraColumns, keys: Sequence[bytes], users: list[UserRecord]
    ):
        self._transaction, self._columns, self._keys, self._users = transaction, columns, keys, users
        self._width = FIXED_WORDS + len(columns)
        self._opened: dict[PagePlace, EventPage] = {}

    def add(
        self,
        new: Records,
        owner: np.ndarray,
        labels: np.ndarray,
        user_ids: Sequence[str],
        *,
        late_views: bool = True,
    ) -> MergeResult:
        """Merge new events into their users' histories.

        Args:
            new: The events, in any order. They may repeat each other, or stored events.
            owner: For each event, the place of its user.
            labels: For each event, a row with the texts of its keys.
            user_ids: The id of each user.
            late_views: Whether a new impression may report that a stored one has come on screen.
        """
        places = self._pages_affected_by(new, owner, late_views)
        pages = self._open(places)
        stored, stored_owner = self._events_on(places)
        result = merge_with_stored(stored, stored_owner, new, owner)

        changed_pages: dict[int, list[int]] = {}
        if len(result.changed_rows):
            words, offsets = stored.words.copy(), np.cumsum([0, *map(len, pages)])
            words[result.changed_rows] = result.changed.words
            for at in np.unique(offsets.searchsorted(result.changed_rows, "right") - 1).tolist():
                pages[at].width, pages[at].rows = self._width, words[offsets[at] : offsets[at + 1]].tobytes()
                changed_pages.setdefault(places[at][0], []).append(places[at][1])

        self._note_unmatched_clicks(result, new, owner)
        self._end_reservations(result.added, result.added_owner)
        self._insert(result, changed_pages, _labels_by_user(labels, owner, len(self._users)))
        for user, user_id in zip(self._users, user_ids, strict=True):
            if user.newest_time > MIN_TIME:
                user.user_id = user_id
        self._save()
        return result

    def expire(self, horizon: int, now: int) -> np.ndarray:
        """Remove the events and reservations that have expired. Returns the changes to items."""
        spans = [
            range(bisect_left(user.pages, horizon, key=lambda page: page.last_time) + 1)
            for user in self._users
        ]
        self._open((user, page) for user, span in enumerate(spans) for page in span)
        removed = []
        for place, (user, span) in enumerate(zip(self._users, spans, strict=True)):
            pages = self._open((place, page) for page in span)
            events = page_records(pages, self._columns)
            alive = events.alive(horizon)
            removed.append(events.take(~alive).words)
            labels = b"".join(page.labels for page in pages)
            self._replace_pages(place, span, events.take(alive), labels, prune_labels=True)
            user.unmatched_clicks = {
                item: time for item, time in user.unmatched_clicks.items() if time >= horizon
            }
            user.reservations = unexpired(user.reservations, now)
            if user.last_known_time < horizon:
                user.last_known, user.last_known_time = {}, NEVER
            if not user.size:
                user.user_id, user.newest_time = "", MIN_TIME
        self._save()
        expired = Records(np.concatenate(removed), self._columns)
        return np.concatenate((cells.counts_of(expired, -1), cells.firsts_of(expired)))

    def remove_all(self) -> tuple[Records, np.ndarray, bytes]:
        """Take all events from the users. Returns them, the place of each one's user, and their labels."""
        owner = np.arange(len(self._users)).repeat([user.size for user in self._users])
        pages = self._open(
            (place, page) for place, user in enumerate(self._users) for page in range(len(user.pages) + 1)
        )
        for key, user in zip(self._keys, self._users, strict=True):
            for page in user.pages:
                self._transaction.set(page_key(key, page), None)
            user.user_id, user.newest_time, user.unmatched_clicks = "", MIN_TIME, {}
            user.tail, user.pages = EventPage(), []
        self._save()
        events = Records(page_records(pages, self._columns).words.copy(), self._columns)
        return events, owner, b"".join(page.labels for page in pages)

    def _pages_affected_by(self, new: Records, owner: np.ndarray, late_views: bool) -> list[PagePlace]:
        """The pages that new events must be merged with. Impressions that follow all others need none."""
        earliest, latest = np.full(len(self._users), NEVER), np.full(len(self._users), MIN_TIME)
        np.minimum.at(earliest, owner, new[TIME])
        np.maximum.at(latest, owner, new[TIME])
        newest = np.array([user.newest_time for user in self._users])
        must_merge = earliest <= newest
        must_merge[owner[~new.shown]] = True
        if any(user.unmatched_clicks for user in self._users):
            for place, item in zip(owner.tolist(), new[ITEM].tolist(), strict=True):
                if not self._users[place].unmatched_clicks.keys().isdisjoint((item, NO_KEY)):
                    must_merge[place] = True
        window_start = earliest - (LATE_VIEW_WINDOW if late_views else DOUBLE_FIRE_WINDOW)
        if len(recently_active := np.flatnonzero(~must_merge & (newest >= window_start))):
            must_merge[owner[self._repeats_stored(new, owner, recently_active, window_start)]] = True

        places: list[PagePlace] = []
        for place in np.flatnonzero(must_merge & (newest > MIN_TIME)).tolist():
            user = self._users[place]
            pages = user.pages_around(int(earliest[place]), int(latest[place]))
            places += [(place, page) for page in (*pages, len(user.pages))]
        return places

    def _repeats_stored(
        self, new: Records, owner: np.ndarray, users: np.ndarray, since: np.ndarray
    ) -> np.ndarray:
        """The new events that may be copies of an event that one of some users has had `since` their time."""
        places: list[PagePlace] = []
        for place, start in zip(users.tolist(), since[users].tolist(), strict=True):
            pages = self._users[place].pages
            first = bisect_left(pages, start, key=lambda page: page.last_time)
            places += [(place, page) for page in range(first, len(pages) + 1)]
        return rows_among(impression_hashes(new, owner), impression_hashes(*self._events_on(places)))

    def _events_on(self, places: Sequence[PagePlace]) -> tuple[Records, np.ndarray]:
        """The events of some pages, and the place of each one's user."""
        pages = self._open(places)
        owner = np.array([user for user, _ in places], np.int64).repeat(list(map(len, pages)))
        return page_records(pages, self._columns), owner

    def _note_unmatched_clicks(self, result: MergeResult, new: Records, owner: np.ndarray) -> None:
        if any(user.unmatched_clicks for user in self._users):
            for place, item in zip(owner.tolist(), new[ITEM].tolist(), strict=True):
                self._users[place].unmatched_clicks.pop(item, None)
                self._users[place].unmatched_clicks.pop(NO_KEY, None)
        for place, item, time in result.unmatched_clicks:
            clicks = self._users[place].unmatched_clicks
            clicks[item] = max(time, clicks.get(item, time))

    def _end_reservations(self, added: Records, owner: np.ndarray) -> None:
        for place, user in enumerate(self._users):
            if user.reservations:
                shown = added.take((owner == place) & added.shown & (added.unviewed | ~added.merged))
                surface = shown.column("surface") if ("surface", "label") in self._columns else None
                surfaces = [NO_KEY] * len(shown) if surface is None else surface.tolist()
                impressions = zip(shown[ITEM].tolist(), surfaces, shown[TIME].tolist(), strict=True)
                user.reservations = without_reported(user.reservations, impressions)

    def _insert(self, result: MergeResult, changed_pages: dict[int, list[int]], labels: list[bytes]) -> None:
        """Put each user's added events in place, and write the pages that this or the merge has changed."""
        added, row_bytes = result.added, 8 * self._width
        offsets = result.added_owner.searchsorted(np.arange(len(self._users) + 1)).tolist()
        data, times = added.words.tobytes(), added[TIME].tolist()
        rewrites = []
        for place, (start, stop) in enumerate(pairwise(offsets)):
            user, changed = self._users[place], changed_pages.get(place)
            if start == stop and not changed:
                continue
            tail, tail_place = user.tail, len(user.pages)
            fits_in_tail = len(tail) + stop - start <= _TAIL_ROWS
            only_appends = start == stop or times[start] > user.newest_time
            only_changes_tail = not changed or changed == [tail_place]
            if (
                only_appends
                and only_changes_tail
                and fits_in_tail
                and (tail.width == self._width or not tail)
            ):
                tail.width = self._width
                tail.rows += data[start * row_bytes : stop * row_bytes]
                tail.labels += labels[place]
                user.newest_time = times[stop - 1] if start < stop else user.newest_time
                continue

            touched = list(changed or ())
            if start < stop:
                touched.append(bisect_left(user.pages, times[start], key=lambda page: page.last_time))
                touched.append(bisect_right(user.pages, times[stop - 1], key=lambda page: page.last_time))
            first = min(touched)
            if first == tail_place and user.pages and not fits_in_tail:
                has_room = user.pages[-1].size + len(tail) + stop - start <= _PAGE_ROWS
                first = tail_place - 1 if has_room else tail_place
            new = Records(added.words[start:stop], self._columns)
            rewrites.append(_Rewrite(place, range(first, max(touched) + 1), new, labels[place]))

        self._open((rewrite.user, page) for rewrite in rewrites for page in rewrite.pages)
        for rewrite in rewrites:
            self._rewrite(rewrite)

    def _rewrite(self, rewrite: _Rewrite) -> None:
        user, new = self._users[rewrite.user], rewrite.new
        pages = self._open((rewrite.user, page) for page in rewrite.pages)
        events = page_records(pages, self._columns).followed_by(new)
        if len(new):
            if new[TIME][0] <= user.newest_time:
                events = events.take(event_order(events.as_events()))
            user.newest_time = max(user.newest_time, int(new[TIME][-1]))
        labels = b"".join([*(page.labels for page in pages), rewrite.labels])
        self._replace_pages(
            rewrite.user, rewrite.pages, events, labels, prune_labels=len(events) > _PAGE_ROWS
        )

    def _replace_pages(
        self, place: int, old: range, events: Records, labels: bytes, prune_labels: bool
    ) -> None:
        """Write sorted events in place of a run of one user's pages, which may include the tail."""
        user, key = self._users[place], self._keys[place]
        for entry in user.pages[old.start : old.stop]:
            self._transaction.set(page_key(key, entry), None)
        known_labels = decode_labels(labels) if prune_labels and len(events) else None

        def page_of(part: Records) -> EventPage:
            own_labels = labels if known_labels is None else _labels_used_in(part, *known_labels)
            return EventPage(self._width, part.words.tobytes(), own_labels)

        entries = []
        includes_tail = old.stop > len(user.pages)
        if includes_tail and len(events) <= _TAIL_ROWS:
            user.tail = page_of(events) if len(events) else EventPage()
        else:
            user.tail = EventPage() if includes_tail else user.tail
            count = -(-len(events) // _PAGE_ROWS)
            for number in range(count):
                rows = slice(number * len(events) // count, (number + 1) * len(events) // count)
                part = Records(events.words[rows], self._columns)
                user.pages_written += 1
                unmerged = len(part) - int(np.count_nonzero(part.merged))
                entry = PageEntry(
                    user.pages_written, int(part[TIME][0]), int(part[TIME][-1]), len(part), unmerged
                )
                self._transaction.set(page_key(key, entry), msgspec.msgpack.encode(page_of(part)))
                entries.append(entry)
        user.pages[old.start : old.stop] = entries

    def _open(self, places: Iterable[PagePlace]) -> list[EventPage]:
        """Some pages, as they were before `_replace_pages`. Those not yet opened are fetched in one read."""
        places, unread = list(places), {}
        for place in places:
            user, page = self._users[place[0]], place[1]
            if page == len(user.pages):
                self._opened[place] = user.tail
            elif place not in self._opened:
                unread[place] = page_key(self._keys[place[0]], user.pages[page])
        if unread:
            pages = read_pages(self._transaction.peek, list(unread.values()))
            self._opened.update(zip(unread, pages, strict=True))
        return [self._opened[place] for place in places]

    def _save(self) -> None:
        for key, user in zip(self._keys, self._users, strict=True):
            self._transaction.set(key, encode_user(user))


def _labels_by_user(labels: np.ndarray, owner: np.ndarray, users: int) -> list[bytes]:
    order = np.argsort(owner, kind="stable")
    texts = labels.take(order, axis=0).ravel().tolist()
    offsets = labels.shape[1] * owner[order].searchsorted(np.arange(users + 1))
    return [encode_labels(texts[start:stop]) for start, stop in pairwise(offsets.tolist())]


def _labels_used_in(events: Records, keys: np.ndarray, texts: np.ndarray) -> bytes:
    words = events.words[:, ITEM:].ravel()
    places = keys.searchsorted(words).clip(max=len(keys) - 1)
    return encode_labels(texts[np.unique(places[keys[places] == words])].tolist())
