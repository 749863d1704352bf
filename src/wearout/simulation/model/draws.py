"""Random draws as hashes of the user, the visit and the item.

No draw depends on what was shown before or on other users, so every arm of a trial meets the same luck.
"""

from typing import Any

import numpy as np

from wearout.runtime.compiled import subroutine
from wearout.simulation.model.records import HOME, PUSH

# Each purpose is a number under 16. Purposes need only differ among those derived from one kind of key.
ARRIVAL, HOME_VISIT, CATEGORY, AUTHOR, TAG, LASTING_ERROR, PUSH_VISIT, RELATED_VISIT, ABSENCE = range(9)
"""Derived from a user's key."""
STRATUM, ORDER, ESTIMATE, CLICK, READING, STAY, PAUSE, SCROLL, FOLLOW, PURCHASE, HIDE, LEAVE = range(4, 16)
"""Derived from a visit's key, or from the key of one of its rows."""


@subroutine
def derive(parent: Any, purpose: int, index: int) -> Any:
    """A new 64-bit key, by SplitMix64's mixing function."""
    bits = parent + np.uint64(index * 16 + purpose + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@subroutine
def uniform(key: Any) -> float:
    """A uniform draw from the open interval (0, 1)."""
    return (np.int64(key >> np.uint64(12)) + 0.5) / 2.0**52


@subroutine
def normal(key: Any) -> float:
    """A nearly standard normal draw that never passes 3.5: the scaled sum of the key's four quarters."""
    mask = np.uint64(0x0000FFFF0000FFFF)
    halves = (key & mask) + ((key >> np.uint64(16)) & mask)
    total = np.int64((halves & np.uint64(0xFFFFFFFF)) + (halves >> np.uint64(32)))
    return (total - 131070) * (3.0**0.5 / 65536)


@subroutine
def visit_key(user: Any, state: Any) -> Any:
    """The key of the user's next visit."""
    if state.surface == PUSH:
        return derive(user.key, PUSH_VISIT, state.pushes)
    purpose = HOME_VISIT if state.surface == HOME else RELATED_VISIT
    return derive(user.key, purpose, state.session * 2**24 + state.depth)
