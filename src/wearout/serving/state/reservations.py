"""Reservations: items that a rank has returned, which rules count as shown until they are reported.

They are kept in the user's record, so one commit stores an impression and ends its reservation. They are no
events: rankers, the items' counts and exports never see them.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import msgspec
import numpy as np

from wearout.data.labels import NO_KEY
from wearout.data.log import MINUTE
from wearout.features.batch import Candidates
from wearout.policies.columns import Members, Reserved, members_of
from wearout.policies.rule import ITEM

MAX_RESERVATIONS = 10_000
"""For each user. Beyond that, the oldest end early."""
_CLOCK_TOLERANCE = MINUTE
"""An impression may be dated this long before its reservation. An older one belongs to an earlier rank."""


class Reservation(msgspec.Struct, array_like=True, gc=False):
    """One returned item."""

    time: int
    """The time of the rank request."""
    duration: int
    expires: int
    """When it ends by the server's clock, whatever times later requests give."""
    values: dict[str, list[int]]
    """The keys of its item, its surface and the other columns that rules count by."""

    def is_for(self, item: int, surface: int, time: int) -> bool:
        """Whether an impression may be the one that was reserved."""
        same_surface = surface == NO_KEY or self.values["surface"] in ([], [surface])
        return self.values[ITEM] == [item] and same_surface and time >= self.time - _CLOCK_TOLERANCE


def new_reservations(
    candidates: Candidates, rows: np.ndarray, columns: Iterable[str], duration: int, now: int
) -> list[Reservation]:
    """Reservations of some rows of a request's candidates, which remember the named columns."""
    values: list[dict[str, list[int]]] = [{} for _ in rows]
    for name in {ITEM, "surface", *columns}:
        offsets, keys = members_of(candidates, name)
        bounds = (rows, rows + 1) if offsets is None else (offsets[rows], offsets[rows + 1])
        for own, start, stop in zip(values, *(bound.tolist() for bound in bounds), strict=True):
            own[name] = [key for key in keys[start:stop].tolist() if key != NO_KEY]
    return [Reservation(int(candidates.time[0]), duration, now + duration, own) for own in values]


def unexpired(reservations: Sequence[Reservation], now: int) -> list[Reservation]:
    """Those that are still worth keeping at this time of the server's clock."""
    return [each for each in reservations[-MAX_RESERVATIONS:] if each.expires > now]


def in_force(
    reservations: Sequence[Reservation], columns: Iterable[str], time: int, now: int
) -> Reserved | None:
    """The reservations that a request for `time` counts, with the named columns. None if there are none.

    Those of a slightly later request count too, since parallel requests arrive in any order.
    """
    active = [each for each in unexpired(reservations, now) if abs(time - each.time) < each.duration]
    if not active:
        return None

    def members(name: str) -> Members:
        lists = [each.values.get(name, ()) for each in active]
        return np.cumsum([0, *map(len, lists)]), np.fromiter(chain.from_iterable(lists), np.int64)

    return Reserved(np.array([each.time for each in active]), {name: members(name) for name in columns})


def without_reported(
    reservations: Sequence[Reservation], impressions: Iterable[tuple[int, int, int]]
) -> list[Reservation]:
    """The reservations that remain once each new impression (item, surface, time) has ended its nearest."""
    by_item: dict[int, list[Reservation]] = {}
    for each in reservations:
        by_item.setdefault(each.values[ITEM][0], []).append(each)
    ended = set()
    for item, surface, time in impressions:
        matching = [r for r in by_item.get(item, ()) if id(r) not in ended and r.is_for(item, surface, time)]
        if matching:
            ended.add(id(min(matching, key=lambda each: abs(each.time - time))))
    return [each for each in reservations if id(each) not in ended]
