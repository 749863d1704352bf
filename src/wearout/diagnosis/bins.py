"""Bins for counts, durations and quantiles, each with a readable label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numba import types

from wearout.runtime.compiled import kernel, reads


@dataclass(frozen=True)
class Bins:
    """Bin `i` holds the values from `starts[i]` up to the next start."""

    starts: tuple[float, ...]
    labels: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.starts)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """int16: each value's bin; -1 for NaN and below the first."""
        codes = np.full(len(values), -1, np.int16)
        _count_starts(np.ascontiguousarray(values, np.float32), np.array(self.starts, np.float32), codes)
        return codes


def counts(*starts: int) -> Bins:
    """Bins of whole numbers. The last is open."""
    labels = [str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairwise(starts)]
    return Bins(starts, (*labels, f"{starts[-1]}+"))


def durations(*minutes: int) -> Bins:
    """Bins of time, cut at these minutes."""
    spans = [(*duration(low).split(), *duration(high).split()) for low, high in pairwise(minutes)]
    inner = [f"{low}{'' if unit == last else ' ' + unit}-{high} {last}" for low, unit, high, last in spans]
    inner = [label.replace("24 h-", "1-") for label in inner]
    return Bins((0, *minutes), (f"under {duration(minutes[0])}", *inner, f"over {duration(minutes[-1])}"))


def duration(minutes: float) -> str:
    if minutes < 60:
        return f"{minutes:g} min"
    return f"{minutes / 60:g} h" if minutes <= 1440 else f"{minutes / 1440:g} days"


def quantiles(
    values: np.ndarray,
    rows: np.ndarray,
    most: int,
    *,
    first: int = 1,
    spell: Callable[[float], str] = "{:g}".format,
) -> Bins:
    """About `most` equally full bins for a histogram. Its `first` values each start a bin of their own.

    `values` are ascending, `rows` counts each one, and `spell` formats a value for a label.
    """
    places: Sequence[int] = range(len(values))
    if len(values) > most:
        cuts = np.searchsorted(np.cumsum(rows), rows.sum() * np.arange(most) / most, "right")
        places = sorted({*range(first), *cuts.tolist()})
    spans = [(values[low], values[stop - 1]) for low, stop in pairwise([*places, len(values)])]
    labels = [spell(low) if low == high else f"{spell(low)}-{spell(high)}" for low, high in spans]
    return Bins(tuple(float(low) for low, _ in spans), tuple(labels))


VIEWS = counts(0, 1, 2, 3, 4, 5, 6, 8, 11, 16, 26)
"""Earlier impressions of an item."""
WIDER_VIEWS = counts(0, 1, 2, 3, 4, 5, 6, 10, 20, 50, 100)
"""Earlier impressions of a category or a group. It has as many bins as `VIEWS`."""
GAPS = durations(10, 30, 120, 360, 1440, 4320)
"""Time since the last impression."""


@kernel(types.Array(types.float32, 1, "C", readonly=True), reads(np.float32), types.int16[::1])
def _count_starts(values: np.ndarray, starts: np.ndarray, codes: np.ndarray) -> None:
    # Comparing a cached block with every start has no branches, and is faster than a binary search.
    for first in range(0, len(values), 4096):
        block, out = values[first : first + 4096], codes[first : first + 4096]
        for start in starts:
            for i in range(len(block)):
                out[i] += block[i] >= start
