"""Random draws that depend only on a user's key, so that they are the same however users are partitioned."""

import numpy as np


def signs(user_keys: np.ndarray, count: int) -> np.ndarray:
    """float64 [users, count]: up to 64 fair draws of -1 or 1 for each user."""
    bits = scrambled(user_keys, 1)[:, None] >> np.arange(count, dtype=np.uint64) & np.uint64(1)
    return 2.0 * bits - 1


def sampled(user_keys: np.ndarray, share: float) -> np.ndarray:
    """A mask that picks about `share` of all users."""
    return (scrambled(user_keys, 2) >> np.uint64(11)) < share * 2.0**53


def scrambled(keys: np.ndarray, stream: int) -> np.ndarray:
    """64 random bits for each key (SplitMix64). Each `stream` number gives independent bits."""
    state = keys.view(np.uint64) + np.uint64(stream * 0x9E3779B97F4A7C15 % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(multiplier)
    return state ^ state >> np.uint64(31)
