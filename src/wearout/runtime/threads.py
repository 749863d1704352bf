"""Counting the usable cores, and running work that releases the GIL on threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import polars as pl

Part = TypeVar("Part")
Result = TypeVar("Result")

ROWS_PER_TASK = 65_536
WORKER = "wearout-worker"
"""The name prefix of pool threads. Work on such a thread starts no further threads."""


@dataclass
class _Side:
    """What the second thread of a `side_by_side` knows of the first function's end."""

    is_alone: bool = False
    is_abandoned: bool = False


class _ThreadState(threading.local):
    side: _Side | None = None


_own = _ThreadState()
_blas_limits: list[Any] = []
"""The limit that is in force, once for each open `one_blas_thread` block."""
_blas_changing = threading.Lock()


def cores() -> int:
    """How many cores this process may use.

    Polars sizes its thread pool by the CPU affinity and a container's CPU quota, or by POLARS_MAX_THREADS.
    """
    return min(pl.thread_pool_size(), os.cpu_count() or 1)


def on_worker_thread() -> bool:
    """Whether this thread is one of several that already share out the cores."""
    side = _own.side
    return threading.current_thread().name.startswith(WORKER) and not (side and side.is_alone)


def in_threads(work: Callable[[Part], Result], parts: Iterable[Part]) -> list[Result]:
    """Apply `work` to each part on a thread pool, and return the results in order."""
    parts = list(parts)
    if len(parts) < 2:
        return [work(part) for part in parts]
    if on_worker_thread():
        return [work(part) for part in until_abandoned(parts)]
    with ThreadPoolExecutor(min(cores(), len(parts)), WORKER) as pool:
        return list(pool.map(work, until_abandoned(parts)))


def side_by_side(first: Callable[[], Part], second: Callable[[], Result]) -> tuple[Part, Result]:
    """Run two functions at once, and return both results.

    The second keeps to one thread until the first has returned. After a failure or an interrupt, it stops
    before its next part or partition.
    """
    side = _Side()
    with ThreadPoolExecutor(1, WORKER, lambda: setattr(_own, "side", side)) as pool:
        other = pool.submit(second)
        try:
            result, side.is_alone = first(), True
            return result, other.result()
        finally:
            side.is_abandoned = True


def until_abandoned(parts: Iterable[Part]) -> Iterator[Part]:
    """The parts, unless this is the second thread of a `side_by_side` that no longer wants its result."""
    side = _own.side
    for part in parts:
        if side and side.is_abandoned:
            raise CancelledError
        yield part


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS to one thread, because a product that it splits can round differently for each split.

    The limit is one for the whole process, so it is lifted only when the last thread has left its block.
    """
    from threadpoolctl import threadpool_limits

    with _blas_changing:
        _blas_limits.append(_blas_limits[0] if _blas_limits else threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _blas_changing:
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()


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
