"""Counting the usable cores, and running work that releases the GIL on threads."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import numpy as np
import polars as pl

Part = TypeVar("Part")
Result = TypeVar("Result")

ROWS_PER_TASK = 65_536
WORKER = "wearout-worker"
"""The name prefix of pool threads. Work on such a thread starts no further threads."""


def cores() -> int:
    """How many cores this process may use.

    Polars sizes its thread pool by the CPU affinity and a container's CPU quota, or by POLARS_MAX_THREADS.
    """
    return min(pl.thread_pool_size(), os.cpu_count() or 1)


def on_worker_thread() -> bool:
    """Whether this thread is one of several that already share out the cores."""
    return threading.current_thread().name.startswith(WORKER)


def in_threads(work: Callable[[Part], Result], parts: Iterable[Part]) -> list[Result]:
    """Apply `work` to each part on a thread pool, and return the results in order."""
    parts = list(parts)
    if len(parts) < 2 or on_worker_thread():
        return [work(part) for part in parts]
    with ThreadPoolExecutor(min(cores(), len(parts)), WORKER) as pool:
        return list(pool.map(work, parts))


def side_by_side(first: Callable[[], Part], second: Callable[[], Result]) -> tuple[Part, Result]:
    """Run two functions at once, and return both results."""
    with ThreadPoolExecutor(1, WORKER) as pool:
        other = pool.submit(second)
        return first(), other.result()


def row_spans(count: int, rows: int = ROWS_PER_TASK) -> list[slice]:
    """Cut `count` rows into slices of at most `rows`."""
    return [slice(start, min(start + rows, count)) for start in range(0, count, rows)]


def group_spans(offsets: np.ndarray, rows: int = ROWS_PER_TASK) -> list[tuple[int, int]]:
    """Cut the groups that `offsets` delimit into (first, stop) runs of whole groups, of about `rows` rows."""
    groups = len(offsets) - 1
    if offsets[-1] - offsets[0] <= rows:
        return [(0, groups)]
    cuts = np.searchsorted(offsets, np.arange(offsets[0] + rows, offsets[-1], rows))
    return list(pairwise(sorted({0, *cuts.tolist(), groups})))
