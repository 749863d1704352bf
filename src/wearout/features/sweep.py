"""The sweep: one pass over a user's events that counts each candidate's earlier impressions and clicks.

Training, batch scoring and the server all run this kernel, so they cannot disagree. Its time is linear in
events plus candidates. Feature names follow the FAR paper, which calls an impression a "view".
"""

from typing import Any, NamedTuple

import numpy as np
from numba import boolean, int64

from wearout.data.labels import NO_KEY
from wearout.data.log import DAY, MINUTE, NEVER
from wearout.features.batch import Batch
from wearout.runtime.compiled import kernel, reads, sort_along, subroutine, writes
from wearout.runtime.threads import ROWS_PER_TASK, group_spans, in_threads

RETENTION_DAYS = 28
RETENTION = RETENTION_DAYS * DAY
MAX_EVENTS = 20_000
"""A candidate sees at most this many of its user's newest events. Events with equal times expire together."""

WINDOWS = (3, 10, 30, 120, 1440)
"""In minutes, as are `HALF_LIVES` and `SESSION_GAP`."""
HALF_LIVES = (7680, 960, 120, 15)
"""Each is an eighth of the one before, so that one exponential serves them all."""
SESSION_GAP = 30

BASIC = (
    "views_before",
    "clicks_before",
    "time_since_last_view",
    "time_since_first_view",
    "time_since_last_click",
    "time_since_first_click",
)
DETAILED = (
    *BASIC,
    *(f"{which}_{kind}_position" for kind in ("view", "click") for which in ("last", "first", "avg")),
    *(f"{kind}_in_{minutes}" for kind in ("views", "clicks") for minutes in WINDOWS),
)
FADING = (
    *(f"{kind}_decayed_{minutes}" for kind in ("views", "clicks") for minutes in HALF_LIVES),
    "views_since_click",
    "session_views",
)
"""Counts that halve each half-life; impressions since the latest click; impressions in this session."""


class Events(NamedTuple):
    """Columns of a `Past`, with each event's key. User `u` has the rows `[start[u], stop[u])`."""

    start: np.ndarray
    stop: np.ndarray
    time: np.ndarray
    click_time: np.ndarray
    shown: np.ndarray
    position: np.ndarray
    key: np.ndarray


class Queries(NamedTuple):
    """Keys to count, and when. User `u` has the rows `[offsets[u], offsets[u + 1])`, in time order."""

    offsets: np.ndarray
    time: np.ndarray
    key: np.ndarray


def columns(detailed: bool = False, fading: bool = False) -> tuple[str, ...]:
    """The names of the columns that `exposure` returns."""
    return (DETAILED if detailed else BASIC) + (FADING if fading else ())


def exposure(
    batch: Batch,
    past_keys: np.ndarray,
    candidate_keys: np.ndarray,
    retention: int = RETENTION,
    *,
    detailed: bool = False,
    fading: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Each candidate's user's earlier impressions and clicks of its key, such as its item or category.

    Returns float32 [candidates, `columns(detailed, fading)`]. Times are minutes. What cannot be measured is
    NaN, as is every column of a candidate without a key.
    """
    past = batch.past
    events = Events(
        batch.past_start, batch.past_stop, past.time, past.click_time, past.shown, past.position, past_keys
    )
    queries = Queries(batch.offsets, batch.candidates.time, candidate_keys)
    return answer(events, queries, retention, detailed=detailed, fading=fading, out=out)


def answer(
    events: Events,
    queries: Queries,
    retention: int,
    *,
    detailed: bool = False,
    fading: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Like `exposure`, for events and queries that are not the rows of a batch."""
    if out is None:
        out = np.empty((len(queries.time), len(columns(detailed, fading))), np.float32, order="F")
    if len(out) <= ROWS_PER_TASK:
        _sweep(*events, *queries, retention, detailed, fading, out)
        return out

    def sweep_users(span: tuple[int, int]) -> None:
        first, stop = span
        own_events = events._replace(start=events.start[first:stop], stop=events.stop[first:stop])
        own_queries = queries._replace(offsets=queries.offsets[first : stop + 1])
        _sweep(*own_events, *own_queries, retention, detailed, fading, out)

    in_threads(sweep_users, group_spans(queries.offsets))
    return out


def user_exposure(
    batch: Batch, retention: int = RETENTION, *, fading: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """The columns of `exposure`, over all of the user's earlier events, whatever their key."""
    return exposure(batch, _ONE_KEY, _ONE_KEY, retention, fading=fading, out=out)


_ONE_KEY = np.broadcast_to(np.int64(1), 2**48)
"""The same key for any number of rows. It takes no memory."""

# The kernel gives each key a *slot*. The key's visible events form two circular, doubly linked lists, called
# *chains*: its views (kind 0) in the order of their time, and its clicks (kind 1) in the order of their click
# time. A chain's number is 2 * slot + kind. The link of that same number is the chain's head, which stands
# between its newest and its oldest event.

_CHAIN = np.dtype(
    [
        ("count", "i4"),
        ("positioned", "i4"),  # The links that have a position.
        ("positions", "f8"),  # The sum of those positions.
        ("recent", "i4", len(WINDOWS)),  # The links within each of the `WINDOWS`.
        ("latest_row", "i4"),  # The user's latest candidate with this key, or -1.
        ("ever", "i4"),  # The links ever added, expired ones included.
        ("session", "i4"),  # The links added since the last gap of over `SESSION_GAP`.
        ("clock", "i8"),  # The time of the newest link ever added.
        ("decayed", "f8", len(HALF_LIVES)),  # The count under each of the `HALF_LIVES`, at that time.
    ],
    align=True,
)
_LINK = np.dtype(
    [
        ("time", "i8"),
        ("chain", "i4"),  # -1 once the event has expired.
        ("older", "u4"),
        ("newer", "u4"),
        ("position", "f4"),
        ("views_then", "i4"),  # The `ever` of the key's views when this link was added.
    ],
    align=True,
)
_ENTRY = np.dtype([("key", "i8"), ("slot", "i8")])

Record = Any
"""One element of an array of such records. Changing it changes the array."""

_SPANS = tuple(minutes * MINUTE for minutes in WINDOWS)
_DECAY_RATE = -np.log(2) / (HALF_LIVES[0] * MINUTE)


@subroutine
def _entry(table: np.ndarray, size: int, key: int) -> Record:
    """The entry that holds `key`, or would, in a hash table whose `size` is a power of two."""
    place = key & (size - 1)
    while (table[place].key != key) & (table[place].key != NO_KEY):
        place = (place + 1) & (size - 1)
    return table[place]


@subroutine
def _eighth_power(value: float) -> float:
    value *= value
    value *= value
    return value * value


@subroutine
def _add_to_decayed(chain: Record, time: int) -> None:
    gap = time - chain.clock if chain.ever else 0
    chain.clock = time
    chain.session = 1 + chain.session * (gap <= SESSION_GAP * MINUTE)
    chain.ever += 1
    decay = np.exp(gap * _DECAY_RATE) if gap else 1.0
    for life in range(len(HALF_LIVES)):
        chain.decayed[life] = chain.decayed[life] * decay + 1
        decay = _eighth_power(decay)


@subroutine
def _remove_from_decayed(chain: Record, time: int) -> None:
    decay = np.exp((chain.clock - time) * _DECAY_RATE)
    for life in range(len(HALF_LIVES)):
        chain.decayed[life] -= decay
        decay = _eighth_power(decay)


@subroutine
def _tally(chain: Record, link: Record, sign: int) -> None:
    """Add a link to its chain's count and positions, or with a `sign` of -1 take it out."""
    chain.count += sign
    if not np.isnan(link.position):
        chain.positioned += sign
        chain.positions += sign * np.float64(link.position)


@subroutine
def _end_position(links: np.ndarray, head: int, oldest: bool) -> float:
    """The smallest position among the links at one end of a chain that share their time."""
    place = links[head].newer if oldest else links[head].older
    smallest, moment = links[place].position, links[place].time
    while True:
        place = links[place].newer if oldest else links[place].older
        if (place == head) | (links[place].time != moment):
            return smallest
        if np.isnan(smallest) or links[place].position < smallest:
            smallest = links[place].position


@kernel(
    *[reads(np.int64)] * 4,
    *(reads(np.bool_), reads(np.float32)),
    *[reads(np.int64)] * 4,
    *(int64, boolean, boolean, writes(np.float32, 2)),
)
def _sweep(
    past_start: np.ndarray,
    past_stop: np.ndarray,
    time: np.ndarray,
    click_time: np.ndarray,
    shown: np.ndarray,
    position: np.ndarray,
    key: np.ndarray,
    offsets: np.ndarray,
    candidate_time: np.ndarray,
    candidate_key: np.ndarray,
    retention: int,
    detailed: bool,
    fading: bool,
    out: np.ndarray,
) -> None:
    most_events = most_candidates = 0
    for user in range(len(past_start)):
        most_events = max(most_events, past_stop[user] - past_start[user])
        most_candidates = max(most_candidates, offsets[user + 1] - offsets[user])
    table = np.empty(8 * most_candidates + 1, _ENTRY)
    chains = np.empty(2 * most_candidates, _CHAIN)
    links = np.empty(2 * (most_candidates + most_events), _LINK)
    slot_of = np.empty(most_candidates, np.int64)
    link_of = np.empty(2 * most_events, np.int64)  # For each event, its view's link and its click's, or -1.
    click_times, click_events = np.empty(most_events, np.int64), np.empty(most_events, np.int64)
    window_start = np.empty(2 * len(WINDOWS), np.int64)  # The oldest link in each window, by kind.
    windows = len(WINDOWS) if detailed else 0

    for user in range(len(past_start)):
        # 1. Give each distinct key among the candidates a slot, with empty chains.
        first, stop = offsets[user], offsets[user + 1]
        size = 1
        while size < 4 * (stop - first):
            size *= 2
        for place in range(size):
            table[place].key, table[place].slot = NO_KEY, -1
        slots = 0
        for row in range(first, stop):
            entry = _entry(table, size, candidate_key[row])
            if entry.key != candidate_key[row]:
                entry.key, entry.slot = candidate_key[row], slots
                slots += 1
            slot_of[row - first] = entry.slot
        for number in range(2 * slots):
            chain, head = chains[number], links[number]
            chain.count = chain.positioned = chain.ever = chain.session = 0
            chain.positions, chain.clock, chain.latest_row = 0, 0, -1
            for window in range(len(WINDOWS)):
                chain.recent[window] = 0
            for life in range(len(HALF_LIVES)):
                chain.decayed[life] = 0
            head.older = head.newer = number
            head.time, head.position, head.views_then = 0, np.nan, 0

        # 2. Make links for those keys' views, [next_view, views), and clicks, [next_click, clicks).
        base, events = past_start[user], past_stop[user] - past_start[user]
        next_view = views = 2 * slots
        clicked = 0
        for event in range(base, base + events):
            link_of[2 * (event - base)] = link_of[2 * (event - base) + 1] = -1
            slot = _entry(table, size, key[event]).slot
            if slot >= 0:
                if shown[event]:
                    link = links[views]
                    link.chain, link.time, link.position = 2 * slot, time[event], position[event]
                    link_of[2 * (event - base)] = views
                    views += 1
                click_times[clicked], click_events[clicked] = click_time[event], event
                clicked += click_time[event] != NEVER
        sort_along(click_times, click_events, 0, clicked)
        next_click, clicks = views, views + clicked
        for click in range(clicked):
            link, event = links[views + click], click_events[click]
            link.chain = 2 * _entry(table, size, key[event]).slot + 1
            link.time, link.position = click_times[click], position[event]
            link_of[2 * (event - base) + 1] = views + click
        for window in range(windows):
            window_start[2 * window], window_start[2 * window + 1] = next_view, next_click

        oldest = earlier = base  # The current candidate can see the events [oldest, earlier).
        for row in range(first, stop):
            now = candidate_time[row]
            if row == first or now != candidate_time[row - 1]:
                # 3. Remove the events that are past the retention, or beyond `MAX_EVENTS`.
                horizon = now - retention
                if events > MAX_EVENTS:
                    while earlier < base + events and time[earlier] < now:
                        earlier += 1
                    if earlier - base > MAX_EVENTS:
                        horizon = max(horizon, time[earlier - MAX_EVENTS - 1] + 1)
                while oldest < base + events and time[oldest] < horizon:
                    for kind in range(2):
                        place = link_of[2 * (oldest - base) + kind]
                        if place < 0:
                            continue
                        link = links[place]
                        if place < (next_click if kind else next_view):
                            chain = chains[link.chain]
                            links[link.older].newer, links[link.newer].older = link.newer, link.older
                            _tally(chain, link, -1)
                            for window in range(windows):
                                chain.recent[window] -= place >= window_start[2 * window + kind]
                            if fading:
                                _remove_from_decayed(chain, link.time)
                        link.chain = -1
                    oldest += 1

                # 4. Add the views and clicks from before now, in the order in which they happened.
                while True:
                    view_at = links[next_view].time if next_view < views else NEVER
                    click_at = links[next_click].time if next_click < clicks else NEVER
                    if min(view_at, click_at) >= now:
                        break
                    kind = int(click_at < view_at)
                    place = next_click if kind else next_view
                    next_view, next_click = next_view + 1 - kind, next_click + kind
                    link = links[place]
                    if link.chain < 0:
                        continue
                    chain, head = chains[link.chain], links[link.chain]
                    link.older, link.newer = head.older, link.chain
                    links[link.older].newer = head.older = place
                    _tally(chain, link, 1)
                    for window in range(len(WINDOWS)):
                        chain.recent[window] += 1
                    if fading:
                        _add_to_decayed(chain, link.time)
                        link.views_then = chains[link.chain - kind].ever

                # 5. Advance the start of each time window.
                for window in range(windows):
                    edge = now - _SPANS[window]
                    for kind in range(2):
                        place, entered = window_start[2 * window + kind], next_click if kind else next_view
                        while place < entered and links[place].time < edge:
                            if links[place].chain >= 0:
                                chains[links[place].chain].recent[window] -= 1
                            place += 1
                        window_start[2 * window + kind] = place

            # 6. Write the row, in the order of `columns`. A key repeated at the same time copies its row.
            slot = slot_of[row - first]
            if slot < 0:
                for column in range(out.shape[1]):
                    out[row, column] = np.nan
                continue
            viewed = chains[2 * slot]
            again, viewed.latest_row = first + viewed.latest_row, row - first
            if again >= first and candidate_time[again] == now:
                for column in range(out.shape[1]):
                    out[row, column] = out[again, column]
                continue
            for kind in range(2):
                chain, head = chains[2 * slot + kind], links[2 * slot + kind]
                minute = MINUTE if chain.count else np.nan
                out[row, kind] = chain.count
                out[row, 2 + 2 * kind] = (now - links[head.older].time) / minute
                out[row, 3 + 2 * kind] = (now - links[head.newer].time) / minute
                if detailed:
                    out[row, 6 + 3 * kind] = _end_position(links, 2 * slot + kind, False)
                    out[row, 7 + 3 * kind] = _end_position(links, 2 * slot + kind, True)
                    out[row, 8 + 3 * kind] = chain.positions / (chain.positioned or np.nan)
                    for window in range(len(WINDOWS)):
                        out[row, 12 + len(WINDOWS) * kind + window] = chain.recent[window]
                if fading:
                    decay = np.exp((now - chain.clock) * _DECAY_RATE) if chain.count else 0.0
                    column = out.shape[1] - len(FADING) + len(HALF_LIVES) * kind
                    for life in range(len(HALF_LIVES)):
                        # Rounded, to hide the floating-point residue that subtracting expired events leaves.
                        out[row, column + life] = np.floor(chain.decayed[life] * decay * 1e4 + 0.4999) / 1e4
                        decay = _eighth_power(decay)
            if fading:
                since_click = viewed.ever - links[links[2 * slot + 1].older].views_then
                out[row, -2] = min(since_click, viewed.count)
                out[row, -1] = min(
                    viewed.session * (now - viewed.clock <= SESSION_GAP * MINUTE), viewed.count
                )
