"""Events and attributes from a request, as `State` takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from time import time_ns
from typing import Any

import numpy as np
from msgspec import UNSET

from wearout.data.log import HOUR, NEVER
from wearout.data.schema import CLICK_EVENTS, SHOWN_EVENTS
from wearout.errors import InputError
from wearout.serving.columns import as_array
from wearout.serving.messages import Columns
from wearout.serving.state.records import Incoming

CLOCK_SKEW = 15 * HOUR
"""How far ahead an event may be: local time taken for UTC still passes, and nothing in use expires for it."""
_UNNAMED, _SHOWING, _CLICK, _OTHER = range(4)


@dataclass(frozen=True)
class EventNames:
    """The values of `event` that mean shown or clicked, beside the usual ones."""

    shown: Sequence[str] = ()
    clicked: Sequence[str] = ()

    def meanings(self) -> dict[str, int]:
        named = (
            (SHOWN_EVENTS, _SHOWING),
            (CLICK_EVENTS, _CLICK),
            (self.shown, _SHOWING),
            (self.clicked, _CLICK),
        )
        return {name.strip().casefold(): meaning for names, meaning in named for name in names}


def events_of(
    raw: Columns, columns: Columns, names: EventNames, *, bare_is_click: bool, clicks_so_far: bool
) -> Incoming:
    """The showings and clicks among the rows from `Schema.checked_rows`, which mean what a file's do.

    `bare_is_click`: a row that tells no outcome is a click, as in a log of clicks only, and not refused.
    `clicks_so_far`: the store holds such a log too. Each click then stands for its own showing.
    """
    blank = [None] * len(raw["user_id"])
    user, times, events, flags, showings, click_times = (
        columns.pop(name, blank)
        for name in ("user_id", "timestamp", "event", "clicked", "shown", "click_time")
    )
    if None in times:
        raise InputError(f"events[{times.index(None)}].timestamp is missing. Say when the event happened.")
    time = np.array(times, np.int64)
    click_time = time if click_times is blank else as_array(click_times, "time")
    click_time = np.where((click_time > 0) | (click_time >= time), click_time, NEVER)  # 0 or -1: no click.

    named = np.full(len(time), _UNNAMED)
    if events is not blank:
        meanings = names.meanings()
        meaning = {name: meanings.get(name.strip().casefold(), _OTHER) for name in set(events) if name}
        named[:] = [meaning.get(name, _UNNAMED) for name in events]
    said = np.array(flags, float)
    clicked = np.where(np.isnan(said), (click_time != NEVER) & (click_times is not blank), said == 1)
    bare = np.isnan(said) & (named == _UNNAMED)
    if "click_time" in raw:
        bare &= [value is UNSET for value in raw["click_time"]]
    if not bare_is_click and np.count_nonzero(bare):
        raise InputError(
            f"events[{bare.argmax()}] has neither 'clicked' nor 'event'. Say whether it was clicked."
        )
    clicked |= bare | (named == _CLICK)
    shown = named != _CLICK
    if showings is not blank:
        shown &= [flag is not False for flag in showings]
    known = (named != _OTHER) & (shown | clicked)

    click_time = np.where(clicked, np.where(click_time == NEVER, time, click_time), NEVER)
    for name, column in (("timestamp", time), ("click_time", click_time)):
        if (row := first_in_future(column)) is not None:
            raise InputError(f"events[{row}].{name}: {in_future(column[row])}")
    clicks_only = bare_is_click and clicks_so_far and bool(clicked[known].all())
    shown |= clicks_only
    if not known.all():
        columns = {name: list(compress(column, known)) for name, column in columns.items()}
        user, time, click_time, shown = (
            list(compress(user, known)),
            time[known],
            click_time[known],
            shown[known],
        )
    return Incoming(user, time, click_time, shown, columns, clicks_only)


def now() -> int:
    return time_ns() // 1000


def dated(time: int) -> str:
    return f"{np.datetime64(int(time), 'us').astype('datetime64[m]')} UTC".replace("T", " ", 1)


def first_in_future(times: np.ndarray) -> int | None:
    ahead = (times > now() + CLOCK_SKEW) & (times != NEVER)
    return int(ahead.argmax()) if np.count_nonzero(ahead) else None


def in_future(time: int) -> str:
    return f"{dated(time)} is in the future. Check its unit, and the sender's clock."


def by_id(columns: dict[str, list[Any]], key: str) -> dict[str, dict[str, Any]]:
    """Each item's or user's attributes, by id. Of two rows for one id, the later counts."""
    ids = columns.pop(key)
    return {
        id_: dict(zip(columns, row, strict=True)) for id_, *row in zip(ids, *columns.values(), strict=True)
    }
