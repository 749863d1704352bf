"""Light, medium and heavy users: each group makes a third of all clicks."""

import numpy as np

from wearout.data.log import Log

GROUP_NAMES = ("light", "medium", "heavy")


def clicks_by_user(log: Log) -> np.ndarray:
    """The number of clicked impressions, by user code."""
    return np.bincount(log.user.codes[log.clicked & log.shown], minlength=len(log.user.vocabulary))


def click_thresholds(users_by_clicks: np.ndarray) -> tuple[int, int]:
    """The fewest clicks of a medium and of a heavy user, given how many users made 0, 1, 2, ... clicks.

    Users with equal clicks stay together, in the third that holds the middle of their clicks.
    """
    clicks = users_by_clicks * np.arange(len(users_by_clicks))
    middle = np.cumsum(clicks) - clicks / 2
    medium, heavy = np.searchsorted(middle, clicks.sum() * np.array([1 / 3, 2 / 3]), "right")
    return max(int(medium), 1), max(int(heavy), 1)


def recent_click_thresholds(log: Log, rows: np.ndarray, retention: int) -> tuple[int, int]:
    """`click_thresholds` for `user_clicks_before`, from the masked `rows` in the last retention."""
    recent = rows & log.clicked & (log.time >= log.time.max(where=rows, initial=0) - retention)
    return click_thresholds(np.bincount(np.bincount(log.user.codes[recent], minlength=1)))


def group_of(clicks: np.ndarray, thresholds: tuple[int, int]) -> np.ndarray:
    """The group of each number of clicks, as an int8 index into `GROUP_NAMES`."""
    return (clicks >= thresholds[0]).astype(np.int8) + (clicks >= thresholds[1])


def user_groups(log: Log) -> np.ndarray:
    """Each user's group, by user code, from the whole log. For reports: as a feature it would leak."""
    clicks = clicks_by_user(log)
    return group_of(clicks, click_thresholds(np.bincount(clicks)))
