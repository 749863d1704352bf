"""Whether a row is an impression or a click, and when it was clicked. Files and requests share this."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from wearout.data.log import NEVER
from wearout.data.scalars import NULL_LABELS
from wearout.data.schema import CLICK_EVENTS, SHOWN_EVENTS
from wearout.data.strays import STRAY_GAP_YEARS, YEAR
from wearout.errors import InputError

UNSTATED = -1
"""In an array of `clicked` flags, beside 0 and 1: the row does not say."""


def event_name(event: str | None) -> str:
    """An `event` value as it is compared: without padding or letter case, and empty if it is missing."""
    text = (event or "").strip()
    return "" if text in NULL_LABELS else text.casefold()


@dataclass(frozen=True)
class EventNames:
    """The values of `event` that mean an impression, and those that mean a click."""

    shown: frozenset[str] = frozenset(SHOWN_EVENTS)
    clicks: frozenset[str] = frozenset(CLICK_EVENTS)

    def extended(self, shown: Iterable[str], clicks: Iterable[str]) -> "EventNames":
        """With the user's own names, which overrule the usual meaning of a name."""
        shown, clicks = frozenset(map(event_name, shown)), frozenset(map(event_name, clicks))
        if both := shown & clicks:
            raise InputError(f"{min(both)!r} cannot be both a --shown-event and a --click-event.")
        return EventNames((self.shown - clicks) | shown, (self.clicks - shown) | clicks)

    def __contains__(self, name: str) -> bool:
        return name in self.shown or name in self.clicks


def is_placeholder(click_time: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Which click times stand for "no click": `NEVER`, 0 or -1, and any that is years from its impression."""
    gap = STRAY_GAP_YEARS * YEAR
    return (click_time > time + gap) | (click_time < time - gap) | ((click_time <= 0) & (click_time < time))


def click_times(time: np.ndarray, given: np.ndarray | None, clicked: np.ndarray) -> np.ndarray:
    """When each row was clicked, or `NEVER`.

    Args:
        time: Each row's `timestamp`, which is also the time of a click that has no time of its own.
        given: The `click_time` column, with `NEVER` where it is missing; None if there is no such column.
        clicked: 1, 0 or `UNSTATED`. A row that does not say was clicked if it has a real click time.
    """
    by_flag = np.where(clicked == 1, time, NEVER)
    return (
        by_flag if given is None else np.where(is_placeholder(given, time) | (clicked == 0), by_flag, given)
    )
