"""Monitoring the feed itself: impressions, repeats, clicks and predicted clicks, by arm and surface.

A worker remembers what it returned for a sample of its ranks, and later looks in the store for what became of
it. So it does not matter which worker received the events, or how often they were sent.
"""

from collections import deque
from dataclasses import dataclass, field
from time import monotonic

import numpy as np

from wearout.data.labels import NO_KEY, keys_of
from wearout.data.log import MINUTE, NEVER
from wearout.data.schema import LABEL_KINDS
from wearout.features.sweep import RETENTION
from wearout.rankers.base import Ranker
from wearout.serving.http.metrics import BoundedLabels, Metrics
from wearout.serving.ingest import RankRequest
from wearout.serving.reranker import Reranker
from wearout.serving.state import records
from wearout.serving.state.layout import HEADER, decode_header, user_key
from wearout.serving.state.state import batched
from wearout.serving.state.user_history import decode_labels, decode_user, page_key, page_records, read_pages

_RANKS_PER_SECOND, _BURST = 10, 1000
"""A worker follows this many ranks a second, and all of a short burst."""
_MOST_ITEMS, _MOST_RANKS_PER_USER, _MOST_SURFACES = 100, 200, 20
_SHOWN_WITHIN = 10 * MINUTE
"""An impression belongs to a rank if it is dated at most this much later."""
_SECONDS_FOLLOWED = 1800
"""How long to wait for a rank's events, late clicks included."""
_SECOND, _USERS_AT_ONCE = 1_000_000, 256

_Impression = tuple[int, int]
"""Its time, and its item's key."""


@dataclass(eq=False)
class _FollowedRank:
    user_key: bytes
    arm: str
    surface: str | None
    time: int
    items: np.ndarray
    predicted: np.ndarray | None
    """Each item's probability of a click, if the model's scores stand for one."""
    answered_at: float
    """By `time.monotonic`."""
    surface_of: dict[_Impression, str] = field(default_factory=dict)
    """The impressions that have been counted, with their labels."""
    clicked: set[_Impression] = field(default_factory=set)
    """Those whose clicks have been counted."""


@dataclass(eq=False)
class _FollowedUser:
    ranks: deque[_FollowedRank] = field(default_factory=lambda: deque(maxlen=_MOST_RANKS_PER_USER))
    next_look: float = 0.0
    person_key: bytes | None = None
    """If the id belongs to a person with another id, the key under which the events are."""
    record_hash: int | None = None
    """Of the user's record in the store, as of the last look."""


class FeedMonitor:
    """Call `ranked` from any thread, and `update` regularly from one."""

    def __init__(self, live: Reranker, metrics: Metrics):
        self._store, self._metrics = live.store, metrics
        self._surfaces = BoundedLabels(_MOST_SURFACES)
        self._new: deque[_FollowedRank] = deque(maxlen=2 * _BURST)
        self._users: dict[bytes, _FollowedUser] = {}
        self._budget_spent_until = 0.0

    def ranked(
        self, arm: str | None, request: RankRequest, ranker: Ranker, scores: np.ndarray, returned: np.ndarray
    ) -> None:
        """Follow a rank, if the budget allows it. `returned` are the rows of the candidates in the reply."""
        clock = monotonic()
        if self._budget_spent_until > clock + _BURST / _RANKS_PER_SECOND or not len(returned):
            return
        self._budget_spent_until = max(self._budget_spent_until, clock) + 1 / _RANKS_PER_SECOND
        rows = returned[:_MOST_ITEMS]
        key, predicted = user_key(request.user), ranker.click_probability(scores[rows])
        self._new.append(
            _FollowedRank(key, arm or "", request.surface, request.time, request.item[rows], predicted, clock)
        )

    def update(self) -> None:
        """Count the events that have reached the store for the followed ranks."""
        clock = monotonic()
        while self._new:
            rank = self._new.popleft()
            user = self._users.setdefault(rank.user_key, _FollowedUser())
            user.ranks.append(rank)
            user.next_look, user.record_hash = clock, None
        due = [key for key, user in self._users.items() if user.next_look <= clock]
        for keys in batched(due, _USERS_AT_ONCE):
            header, *values = self._store.read([HEADER, *keys], patient=True)
            for key, value in zip(keys, values, strict=True):
                user = self._users[key]
                if user.person_key is not None:
                    value = self._store.read([user.person_key], patient=True)[0]
                if user.record_hash != hash(value):
                    self._count(key, user, header, value)
                    user.record_hash = hash(value)
                # Most events come soon after their rank, so the looks grow rarer.
                user.next_look = clock + (clock - user.ranks[-1].answered_at) / 2
                while user.ranks and user.ranks[0].answered_at < clock - _SECONDS_FOLLOWED:
                    user.ranks.popleft()
                if not user.ranks:
                    del self._users[key]

    def _count(self, key: bytes, user: _FollowedUser, header: bytes | None, value: bytes | None) -> None:
        record, key = decode_user(value), user.person_key or key
        if record.person:
            key = user.person_key = user_key(record.person)
            record = decode_user(self._store.read([key], patient=True)[0])
        first, last = min(rank.time for rank in user.ranks), max(rank.time for rank in user.ranks)
        if record.newest_time < first - _SECOND:
            return
        entries = (record.pages[place] for place in record.pages_around(first, last))
        keys = [page_key(key, entry) for entry in entries if entry.last_time >= first - RETENTION]
        pages = [*read_pages(self._store.read, keys), record.tail]
        events = page_records(pages, decode_header(header).record_columns)
        events = events.take(events.shown & ~events.merged)
        surface_names = {}
        if events.kinds().get("surface") in LABEL_KINDS:
            label_keys, texts = decode_labels(b"".join(page.labels for page in pages))
            surface_names = dict(zip(label_keys.tolist(), texts, strict=True))
        counted = {impression for rank in user.ranks for impression in rank.surface_of}
        for rank in reversed(user.ranks):
            self._count_rank(rank, events, surface_names, counted)

    def _count_rank(
        self,
        rank: _FollowedRank,
        events: records.Records,
        surface_names: dict[int, str],
        counted: set[_Impression],
    ) -> None:
        """Count the first impression of each returned item, unless another rank has, and its click."""
        times, items, metrics = events[records.TIME], events[records.ITEM], self._metrics
        surfaces = events.column("surface") if surface_names else None
        own_surface = int(keys_of([rank.surface])[0])
        places = {item: place for place, item in enumerate(rank.items.tolist())}
        for _, item in rank.surface_of:
            del places[item]
        # Clients often report whole seconds, so an impression may seem to precede its rank.
        for row in range(*times.searchsorted([rank.time // _SECOND * _SECOND, rank.time + _SHOWN_WITHIN])):
            impression = shown_at, item = int(times[row]), int(items[row])
            surface = NO_KEY if surfaces is None else int(surfaces[row])
            is_elsewhere = NO_KEY not in (surface, own_surface) and surface != own_surface
            if item in places and impression not in counted and not is_elsewhere:
                place = places.pop(item)
                counted.add(impression)
                label = self._surfaces(rank.surface or surface_names.get(surface, ""))
                rank.surface_of[impression] = label
                earlier = slice(*times.searchsorted([shown_at - RETENTION, shown_at]))
                metrics.impressions.labels(rank.arm, label).inc()
                metrics.repeats.labels(rank.arm, label).inc(bool((items[earlier] == item).any()))
                metrics.clicks.labels(rank.arm, label).inc(0)
                if rank.predicted is not None:
                    metrics.predicted_clicks.labels(rank.arm, label).inc(max(float(rank.predicted[place]), 0))
            is_new_click = events[records.CLICK_TIME][row] != NEVER and impression not in rank.clicked
            if impression in rank.surface_of and is_new_click:
                rank.clicked.add(impression)
                metrics.clicks.labels(rank.arm, rank.surface_of[impression]).inc()
