"""How repetitive a feed is, on flat arrays. User `u` has the rows `[offsets[u], offsets[u + 1])`, in order.

Each metric returns one total for each user, so that callers can pool users and put intervals on the result.
"""

import numpy as np

from wearout.runtime.compiled import kernel, reads, writes

CONCENTRATION_WINDOW = 6


def previous_rows(offsets: np.ndarray, codes: np.ndarray, time: np.ndarray | None = None) -> np.ndarray:
    """int32: each row's latest earlier row with the same user and code, or -1. A negative code matches none.

    Given `time`, rows that share a time do not count as earlier than one another.
    """
    order = np.arange(len(codes)) if time is None else time
    return _previous_rows(offsets, codes, order, np.full(codes.max(initial=0) + 1, -1, np.int32))


def user_sums(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """float64: the sum of each user's values."""
    running = np.zeros(len(values) + 1, np.int64 if values.dtype == bool else np.float64)
    running[1:] = values  # Converting first is several times faster than letting `cumsum` convert.
    return np.diff(np.cumsum(running, out=running)[offsets]).astype(np.float64, copy=False)


def repeats(offsets: np.ndarray, views_before: np.ndarray) -> np.ndarray:
    """Each user's impressions of items that they had seen before: the numerator of the repeat rate."""
    return user_sums(offsets, views_before > 0)


def category_counts(offsets: np.ndarray, category: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Each user's distinct categories among the `counted` rows. With clicks, this is FRec's #Category."""
    category = np.where(counted, category, np.int32(-1))
    return user_sums(offsets, (category >= 0) & (previous_rows(offsets, category) < 0))


def concentration(
    offsets: np.ndarray, category: np.ndarray, window: int = CONCENTRATION_WINDOW
) -> tuple[np.ndarray, np.ndarray]:
    """FRec's Concentration: `window` consecutive impressions, less the distinct categories among them.

    Returns each user's sum over all sliding windows, and their number of windows. Items without a category
    all count as distinct.
    """
    previous, sizes = previous_rows(offsets, category), np.diff(offsets)
    # A row is a duplicate in every window that holds both it and its previous row.
    earliest = np.maximum(np.arange(1 - window, len(category) + 1 - window), np.repeat(offsets[:-1], sizes))
    latest = np.minimum(previous, np.repeat(offsets[1:] - window, sizes))
    return user_sums(offsets, np.maximum(latest - earliest + 1, 0)), np.maximum(sizes - window + 1, 0)


@kernel(reads(np.int64), reads(np.int32), reads(np.int64), writes(np.int32))
def _previous_rows(
    offsets: np.ndarray, codes: np.ndarray, time: np.ndarray, latest: np.ndarray
) -> np.ndarray:
    previous = np.empty(len(codes), np.int32)
    for user in range(len(offsets) - 1):
        for row in range(offsets[user], offsets[user + 1]):
            previous[row] = -1
            if codes[row] >= 0:
                other = latest[codes[row]]
                if other >= offsets[user]:
                    previous[row] = other if time[other] < time[row] else previous[other]
                latest[codes[row]] = row
    return previous
