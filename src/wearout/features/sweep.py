"""The sweep: one pass over a user's events that counts each candidate's earlier impressions and clicks.

Training, batch scoring and the server all run this kernel, so they cannot disagree. Its time is linear in
events plus candidates. Feature names follow the FAR paper, which calls an impression a "view".
"""

import numpy as np
from numba import boolean, int64

from wearout.data.labels import NO_KEY
from wearout.data.log import DAY, MINUTE, NEVER
from wearout.features.batch import Batch
from wearout.runtime.compiled import kernel, reads, sort_along, step, writes
from wearout.runtime.threads import group_spans, in_threads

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
    if out is None:
        out = np.empty((len(batch), len(columns(detailed, fading))), np.float32, order="F")
    past = batch.past
    events = (past.time, past.click_time, past.shown, past.position, past_keys)

    def sweep_users(span: tuple[int, int]) -> None:
        first, stop = span
        users = (batch.past_start[first:stop], batch.past_stop[first:stop], batch.offsets[first : stop + 1])
        _sweep(*users, *events, batch.candidates.time, candidate_keys, retention, detailed, fading, out)

    in_threads(sweep_users, group_spans(batch.offsets))
    return out


def user_exposure(
    batch: Batch, retention: int = RETENTION, *, fading: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """The columns of `exposure`, over all of the user's earlier events, whatever their key."""
    return exposure(batch, _ONE_KEY, _ONE_KEY, retention, fading=fading, out=out)


_ONE_KEY = np.broadcast_to(np.int64(1), 2**48)
"""The same key for any number of rows. It takes no memory."""

# The kernel gives each key a *slot*. The key's visible events form two doubly linked lists, called *chains*:
# its views (kind 0) in the order of their time, and its clicks (kind 1) in the order of their click time. The
# chain's number is 2 * slot + kind. Numba is fastest on plain arrays, so these constants name their columns.

# A row of `chains`:
_COUNT = 0  # The links in the chain.
_OLDEST, _NEWEST = 1, 2  # Its two ends, or -1.
_POSITIONED = 3  # The links that have a position.
_EVER = 4  # The links ever added, expired ones included.
_SESSION = 5  # The links added since the last gap of over `SESSION_GAP`.
_CLOCK = 6  # The time of the newest link ever added.
_RECENT = 7  # From here on, the links within each of the `WINDOWS`.
_FIELDS = _RECENT + len(WINDOWS)

# A row of `sums`:
_POSITIONS = 0  # The sum of the chain's positions.
_DECAYED = 1  # From here on, its count under each of the `HALF_LIVES`, decayed to its `_CLOCK`.
_SUMS = _DECAYED + len(HALF_LIVES)

# A row of `links`, which is one view or click:
_SLOT = 0  # Its key's slot, or -1 once it has expired.
_TIME, _EVENT = 1, 2  # Its time, and its row in the history.
_OLDER, _NEWER = 3, 4  # Its neighbours in the chain, or -1.
_VIEWS_THEN = 5  # The `_EVER` of the key's views when this link was added.

_SPANS = tuple(minutes * MINUTE for minutes in WINDOWS)
_DECAY_RATE = -np.log(2) / (HALF_LIVES[0] * MINUTE)


@step
def _probe(table: np.ndarray, size: int, key: int) -> int:
    """The row that holds `key`, or would, in a hash table of `size` (a power of two) rows of (key, slot)."""
    place = key & (size - 1)
    while table[place, 0] != key and table[place, 0] != NO_KEY:
        place = (place + 1) & (size - 1)
    return place


@step
def _join(chains: np.ndarray, links: np.ndarray, chain: int, older: int, newer: int) -> None:
    """Make two links neighbours. -1 stands for an end of the chain."""
    if older < 0:
        chains[chain, _OLDEST] = newer
    else:
        links[older, _NEWER] = newer
    if newer < 0:
        chains[chain, _NEWEST] = older
    else:
        links[newer, _OLDER] = older


@step
def _eighth_power(value: float) -> float:
    value *= value
    value *= value
    return value * value


@step
def _add_to_decayed(chains: np.ndarray, sums: np.ndarray, links: np.ndarray, chain: int, link: int) -> None:
    gap = links[link, _TIME] - chains[chain, _CLOCK] if chains[chain, _EVER] else 0
    chains[chain, _CLOCK] = links[link, _TIME]
    chains[chain, _SESSION] = 1 + chains[chain, _SESSION] * (gap <= SESSION_GAP * MINUTE)
    chains[chain, _EVER] += 1
    links[link, _VIEWS_THEN] = chains[chain & ~1, _EVER]
    decay = np.exp(gap * _DECAY_RATE) if gap else 1.0
    for life in range(len(HALF_LIVES)):
        sums[chain, _DECAYED + life] = sums[chain, _DECAYED + life] * decay + 1
        decay = _eighth_power(decay)


@step
def _remove_from_decayed(chains: np.ndarray, sums: np.ndarray, chain: int, time: int) -> None:
    decay = np.exp((chains[chain, _CLOCK] - time) * _DECAY_RATE)
    for life in range(len(HALF_LIVES)):
        sums[chain, _DECAYED + life] -= decay
        decay = _eighth_power(decay)


@step
def _end_position(links: np.ndarray, position: np.ndarray, link: int, inwards: int) -> np.float32:
    """The smallest position among the links at one end of a chain that share their time."""
    smallest = np.float32(np.nan)
    moment = links[link, _TIME] if link >= 0 else 0
    while link >= 0 and links[link, _TIME] == moment:
        if not smallest <= position[links[link, _EVENT]] and not np.isnan(position[links[link, _EVENT]]):
            smallest = position[links[link, _EVENT]]
        link = links[link, inwards]
    return smallest


@step
def _write_decayed(
    chains: np.ndarray, sums: np.ndarray, links: np.ndarray, slot: int, now: int, out: np.ndarray, row: int
) -> None:
    """Write the `FADING` columns, which come last."""
    column = out.shape[1] - len(FADING)
    for chain in range(2 * slot, 2 * slot + 2):
        decay = np.exp((now - chains[chain, _CLOCK]) * _DECAY_RATE) if chains[chain, _COUNT] else 0.0
        for life in range(len(HALF_LIVES)):
            # Rounded, to hide the floating-point residue that subtracting expired events leaves.
            out[row, column] = np.floor(sums[chain, _DECAYED + life] * decay * 1e4 + 0.4999) / 1e4
            decay = _eighth_power(decay)
            column += 1
    views, click = 2 * slot, chains[2 * slot + 1, _NEWEST]
    since = chains[views, _EVER] - (links[click, _VIEWS_THEN] if click >= 0 else 0)
    session = chains[views, _SESSION] * (now - chains[views, _CLOCK] <= SESSION_GAP * MINUTE)
    out[row, column] = min(since, chains[views, _COUNT])
    out[row, column + 1] = min(session, chains[views, _COUNT])


@kernel(
    *[reads(np.int64)] * 5,
    *(reads(np.bool_), reads(np.float32)),
    *[reads(np.int64)] * 3,
    *(int64, boolean, boolean, writes(np.float32, 2)),
)
def _sweep(
    past_start: np.ndarray,
    past_stop: np.ndarray,
    offsets: np.ndarray,
    time: np.ndarray,
    click_time: np.ndarray,
    shown: np.ndarray,
    position: np.ndarray,
    key: np.ndarray,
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
    table = np.empty((8 * most_candidates + 1, 2), np.int64)
    # Each candidate's slot, and each slot's latest candidate.
    slots_of = np.empty((most_candidates, 2), np.int64)
    chains = np.empty((2 * most_candidates, _FIELDS), np.int64)
    sums = np.empty((2 * most_candidates, _SUMS), np.float64)
    links = np.empty((2 * most_events, _VIEWS_THEN + 1), np.int64)
    link_time, link_event = links[:, _TIME], links[:, _EVENT]
    link_of = np.empty((most_events, 2), np.int64)
    window_start = np.empty((2, len(WINDOWS)), np.int64)  # By kind, the oldest link in each window.
    windows = len(WINDOWS) if detailed else 0

    for user in range(len(past_start)):
        # 1. Give each distinct key among the candidates a slot, with empty chains.
        first, stop = offsets[user], offsets[user + 1]
        size = 1
        while size < 4 * (stop - first):
            size *= 2
        for place in range(size):
            table[place, 0], table[place, 1] = NO_KEY, -1
        slots = 0
        for row in range(first, stop):
            place = _probe(table, size, candidate_key[row])
            if table[place, 0] != candidate_key[row]:
                table[place, 0], table[place, 1], slots_of[slots, 1] = candidate_key[row], slots, -1
                slots += 1
            slots_of[row - first, 0] = table[place, 1]
        for chain in range(2 * slots):
            for field in range(_FIELDS):
                chains[chain, field] = 0
            for field in range(_SUMS):
                sums[chain, field] = 0
            chains[chain, _OLDEST] = chains[chain, _NEWEST] = -1

        # 2. Make links for those keys' views, [next_view, views), and clicks, [next_click, clicks).
        base, events = past_start[user], past_stop[user] - past_start[user]
        next_view = views = 0
        next_click = clicks = events
        for event in range(base, base + events):
            link_of[event - base, 0] = link_of[event - base, 1] = -1
            slot = table[_probe(table, size, key[event]), 1]
            if slot >= 0 and shown[event]:
                links[views, _SLOT], links[views, _TIME], links[views, _EVENT] = slot, time[event], event
                link_of[event - base, 0] = views
                views += 1
            if slot >= 0 and click_time[event] != NEVER:
                links[clicks, _TIME], links[clicks, _EVENT] = click_time[event], event
                clicks += 1
        sort_along(link_time, link_event, next_click, clicks)
        for link in range(next_click, clicks):
            links[link, _SLOT] = table[_probe(table, size, key[links[link, _EVENT]]), 1]
            link_of[links[link, _EVENT] - base, 1] = link
        for window in range(windows):
            window_start[0, window], window_start[1, window] = next_view, next_click

        oldest = earlier = base  # The current candidate can see the events [oldest, earlier).
        for row in range(first, stop):
            now = candidate_time[row]
            if row == first or now != candidate_time[row - 1]:
                # 3. Remove the events that are past the retention, or beyond `MAX_EVENTS`.
                while earlier < base + events and time[earlier] < now:
                    earlier += 1
                horizon = now - retention
                if earlier - base > MAX_EVENTS:
                    horizon = max(horizon, time[earlier - MAX_EVENTS - 1] + 1)
                while oldest < earlier and time[oldest] < horizon:
                    for kind in range(2):
                        link = link_of[oldest - base, kind]
                        if 0 <= link < (next_click if kind else next_view):
                            chain = 2 * links[link, _SLOT] + kind
                            _join(chains, links, chain, links[link, _OLDER], links[link, _NEWER])
                            chains[chain, _COUNT] -= 1
                            if detailed and not np.isnan(position[oldest]):
                                chains[chain, _POSITIONED] -= 1
                                sums[chain, _POSITIONS] -= position[oldest]
                            for window in range(windows):
                                chains[chain, _RECENT + window] -= link >= window_start[kind, window]
                            if fading:
                                _remove_from_decayed(chains, sums, chain, links[link, _TIME])
                        if link >= 0:
                            links[link, _SLOT] = -1
                    oldest += 1

                # 4. Add the views and clicks from before now, in the order in which they happened.
                while True:
                    view_at = links[next_view, _TIME] if next_view < views else NEVER
                    click_at = links[next_click, _TIME] if next_click < clicks else NEVER
                    if min(view_at, click_at) >= now:
                        break
                    kind = int(click_at < view_at)
                    link = next_click if kind else next_view
                    next_view, next_click = next_view + 1 - kind, next_click + kind
                    if links[link, _SLOT] < 0:
                        continue
                    chain = 2 * links[link, _SLOT] + kind
                    _join(chains, links, chain, chains[chain, _NEWEST], link)
                    links[link, _NEWER], chains[chain, _NEWEST] = -1, link
                    chains[chain, _COUNT] += 1
                    if detailed:
                        for window in range(len(WINDOWS)):
                            chains[chain, _RECENT + window] += 1
                        if not np.isnan(position[links[link, _EVENT]]):
                            chains[chain, _POSITIONED] += 1
                            sums[chain, _POSITIONS] += position[links[link, _EVENT]]
                    if fading:
                        _add_to_decayed(chains, sums, links, chain, link)

                # 5. Advance the start of each time window.
                for window in range(windows):
                    edge = now - _SPANS[window]
                    for kind in range(2):
                        link, entered = window_start[kind, window], next_click if kind else next_view
                        while link < entered and links[link, _TIME] < edge:
                            if links[link, _SLOT] >= 0:
                                chains[2 * links[link, _SLOT] + kind, _RECENT + window] -= 1
                            link += 1
                        window_start[kind, window] = link

            # 6. Write the row, in the order of `columns`. A key repeated at the same time copies its row.
            slot = slots_of[row - first, 0]
            again = slots_of[slot, 1] if slot >= 0 else -1
            if slot < 0 or (again >= 0 and candidate_time[again] == now):
                for column in range(out.shape[1]):
                    out[row, column] = out[again, column] if slot >= 0 else np.nan
                continue
            slots_of[slot, 1] = row
            for kind in range(2):
                chain = 2 * slot + kind
                out[row, kind] = chains[chain, _COUNT]
                for end in range(2):
                    link = chains[chain, _OLDEST if end else _NEWEST]
                    out[row, 2 + 2 * kind + end] = (
                        (now - links[link, _TIME]) / MINUTE if link >= 0 else np.nan
                    )
                    if detailed:
                        out[row, 6 + 3 * kind + end] = _end_position(
                            links, position, link, _NEWER if end else _OLDER
                        )
                if detailed:
                    positioned = chains[chain, _POSITIONED]
                    out[row, 8 + 3 * kind] = sums[chain, _POSITIONS] / positioned if positioned else np.nan
                    for window in range(len(WINDOWS)):
                        out[row, 12 + len(WINDOWS) * kind + window] = chains[chain, _RECENT + window]
            if fading:
                _write_decayed(chains, sums, links, slot, now, out, row)
