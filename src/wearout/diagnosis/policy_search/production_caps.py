"""Notices the frequency caps that production already applies.

Under a cap of N in some window, impressions that have N earlier ones in that window are all but absent,
although those with fewer are common and users come often enough.
"""

from collections.abc import Callable, Iterator

import numpy as np

from wearout.data.log import DAY, HOUR
from wearout.diagnosis.exposure import ITEM, VOLUME
from wearout.diagnosis.policy_search.results import ProductionCap
from wearout.diagnosis.policy_search.sample import ReplaySample
from wearout.policies.rule import Rule

_WINDOWS = {
    "1h": HOUR,
    "6h": 6 * HOUR,
    "12h": 12 * HOUR,
    "1d": DAY,
    "2d": 2 * DAY,
    "3d": 3 * DAY,
    "7d": 7 * DAY,
}
_CALENDAR_DAY = len(_WINDOWS)
"""The column of the counts that follows those of the windows."""
_HIGHEST_CAP, _MOST_ROWS = 10, 200_000
_LEAK, _FEWEST_EXPECTED = 0.1, 50
"""A cap lets through under this share of the impressions expected without it, which must be this many."""


def production_caps(sample: ReplaySample, sent: np.ndarray) -> Iterator[ProductionCap]:
    """The tightest cap on items, for all surfaces or else for each, and that on each surface's messages."""
    labels = sample.plan.segments.surfaces
    users = min(int(np.searchsorted(sample.user_offsets, _MOST_ROWS)), sample.users)
    rows, slates = slice(sample.user_offsets[users]), slice(sample.user_slates[users])
    slate_user, slate_time = sample.slate_user[slates], sample.slate_time[slates]
    user, time = np.repeat(slate_user, sample.slate_sizes[slates]), sample.time[rows]
    span = sample.plan.span[1] - sample.plan.span[0]
    visible = np.array([sample.plan.clock_tick <= window < span / 2 for window in (*_WINDOWS.values(), DAY)])

    def cap(key: str, surface: int | None, found: tuple[int, int]) -> ProductionCap:
        scope = {"surface": [labels.labels[surface]]} if surface is not None and len(labels.keys) else {}
        limit, column = found
        per = [*_WINDOWS, "1d"][column]
        rule = Rule(by=key, max=limit, per=per, where=scope, count=scope)
        return ProductionCap(**ProductionCap.fields_of(rule), calendar_day=column == _CALENDAR_DAY)

    def item_cap(surface: int | None) -> Iterator[ProductionCap]:
        def ours(surfaces: np.ndarray) -> np.ndarray:
            return np.ones(len(surfaces), bool) if surface is None else surfaces == surface

        kept = ours(sample.slate_surface[slates])
        visits = _reaching(slate_user[kept], slate_time[kept])
        for key in (key for key in ("similar", ITEM) if key in sample.keys):
            values = sample.first_values(key)[rows]
            kept = ours(sample.surface[rows]) & (values >= 0)
            counts = _reaching((user[kept] << 32) + values[kept], time[kept])
            if found := _cliff(counts, visible, lambda n: visits[n] > 0.2 * visits[n - 1]):
                yield cap(key, surface, found)
                return

    everywhere = list(item_cap(None))
    yield from everywhere
    for surface in range(len(labels.keys)) if not everywhere and len(labels) > 1 else ():
        yield from item_cap(surface)
    for surface in np.flatnonzero(sent).tolist():
        kept = sample.slate_surface[slates] == surface
        if found := _cliff(_reaching(slate_user[kept], slate_time[kept]), visible, lambda _: visible):
            yield cap(VOLUME, surface, found)


def _reaching(history: np.ndarray, time: np.ndarray) -> np.ndarray:
    """[n, window]: how many rows have at least `n` earlier ones of their history in each window."""
    order = np.argsort(history, kind="stable")
    history, time = history[order], time[order]
    # A sender's clock drifts, so a gap that is only just inside a window does not count.
    windows = np.array(list(_WINDOWS.values())) * 0.98
    counts = np.zeros((_HIGHEST_CAP + 1, len(windows) + 1))
    counts[0], rows = len(time), np.arange(len(time))
    for n in range(1, _HIGHEST_CAP + 1):
        rows = rows[rows >= n]
        rows = rows[(history[rows] == history[rows - n]) & (time[rows] - time[rows - n] < windows[-1])]
        now, then = time[rows], time[rows - n]
        counts[n, :-1] = [np.count_nonzero(now - then < window) for window in windows]
        counts[n, -1] = np.count_nonzero(now // DAY == then // DAY)
    return counts


def _cliff(
    counts: np.ndarray, visible: np.ndarray, possible: Callable[[int], np.ndarray]
) -> tuple[int, int] | None:
    """The lowest limit at which `_reaching`'s counts collapse, and the longest window in which they do.

    `possible` says for a limit in which windows users come often enough to pass it.
    """
    for limit in range(1, _HIGHEST_CAP + 1):
        if limit == 1:
            # Without a cap, at least about a window's share of the week's repeats would lie in it.
            expected = counts[1, _CALENDAR_DAY - 1] * np.array([*_WINDOWS.values(), DAY / 2]) / _WINDOWS["7d"]
        else:
            expected = counts[limit - 1] ** 2 / np.maximum(counts[limit - 2], 1)
        capped = (
            visible & possible(limit) & (expected >= _FEWEST_EXPECTED) & (counts[limit] < _LEAK * expected)
        )
        if capped.any():
            longest = max(np.flatnonzero(capped[:-1]), default=-1)
            is_calendar = capped[_CALENDAR_DAY] and longest < list(_WINDOWS).index("1d")
            return limit, _CALENDAR_DAY if is_calendar else int(longest)
    return None
