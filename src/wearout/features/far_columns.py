"""FAR's measured features as the columns of a table, whose rows are in another order than the sweep's.

The sweep yields a user's rows together, and the table may hold them far apart. Writing each value straight to
its column would miss the cache once for every column. So each row is first parked whole, inside the memory of
the block of rows that it belongs to, and then each block is transposed in place.
"""

from dataclasses import replace

import numpy as np
import polars as pl
from numba import float32, int32, int64

from wearout.data.log import Log
from wearout.features.batch import Batch, Candidates
from wearout.features.far import OF_CANDIDATE, OF_HISTORY, SOURCES, measure_candidates, measure_history
from wearout.features.items import ItemRateSource
from wearout.runtime.compiled import kernel, prefetch, reads, subroutine
from wearout.runtime.threads import group_spans, in_threads, row_spans

_WIDTH = len(OF_HISTORY)
_IS_COUNT = tuple(name.endswith("_before") or "_in_" in name for name in OF_HISTORY)
_PARKED = 32
"""A block's stretch of each column has room for this many whole rows."""
_BLOCK = _PARKED * _WIDTH
_ROWS_AHEAD, _ROWS_TOGETHER = 12, 32_768


def history_columns(log: Log, retention: int, places: np.ndarray, count: int) -> dict[str, pl.Series]:
    """The features `OF_HISTORY`, with counts as integers and null for NaN.

    `places` gives each row's place among the table's `count`, or -1 to leave it out.
    """
    blocks = -(-count // _BLOCK)
    columns = np.empty((_WIDTH, blocks * _BLOCK), np.float32)
    integers = columns.view(np.int32)

    log, offsets = _narrow(log), log.user_offsets

    def measure_users(users: tuple[int, int]) -> None:
        rows = slice(offsets[users[0]], offsets[users[1]])
        batch = Batch.of(log.take(rows))
        measured = np.empty((len(batch), _WIDTH), np.float32)
        measure_history(batch, retention, measured)
        _park(measured, places[rows], columns)

    def series(place: int) -> pl.Series:
        if not _IS_COUNT[place]:
            return pl.Series(columns[place, :count], nan_to_null=True)
        counts = pl.Series(integers[place, :count])
        return counts.replace(-1, None) if integers[place, :count].min(initial=0) < 0 else counts

    in_threads(measure_users, group_spans(offsets, _ROWS_TOGETHER))
    in_threads(lambda span: _transpose(columns, integers, span.start, span.stop), row_spans(blocks, 64))
    return dict(zip(OF_HISTORY, in_threads(series, range(_WIDTH)), strict=True))


def candidate_columns(log: Log, items: ItemRateSource, retention: int) -> dict[str, pl.Series]:
    """The features `OF_CANDIDATE`, with null for NaN. It is fastest for rows in time order."""
    log, columns = _narrow(log), np.empty((len(OF_CANDIDATE), len(log)), np.float32)

    def measure_part(rows: slice) -> None:
        columns[:, rows] = measure_candidates(Candidates.of(log.take(rows)), items, retention)

    in_threads(measure_part, row_spans(len(log), _ROWS_TOGETHER))
    return {
        name: pl.Series(column, nan_to_null=True) for name, column in zip(OF_CANDIDATE, columns, strict=True)
    }


def _narrow(log: Log) -> Log:
    """Without the columns that FAR's features never read, which a `Batch` would encode."""
    optional = {name: column for name, column in log.optional.items() if name in SOURCES}
    return replace(log, optional=optional, groups={}, features={}, by={}, outcomes={}, outcome_times={})


@subroutine
def _parking(place: int) -> tuple[int, int]:
    """The column in which the row at `place` is parked, and where it starts there."""
    within = place % _BLOCK
    return within // _PARKED, place - within + within % _PARKED * _WIDTH


@kernel(float32[:, ::1], reads(np.int64), float32[:, ::1])
def _park(measured: np.ndarray, places: np.ndarray, columns: np.ndarray) -> None:
    for row in range(len(places)):
        column, start = _parking(max(places[min(row + _ROWS_AHEAD, len(places) - 1)], 0))
        prefetch(columns, column * columns.shape[1] + start + _WIDTH // 2)
        prefetch(columns, column * columns.shape[1] + start + _WIDTH - 1)
        if places[row] >= 0:
            column, start = _parking(places[row])
            for value in range(_WIDTH):
                columns[column, np.uint64(start + value)] = measured[row, value]


@kernel(float32[:, ::1], int32[:, ::1], int64, int64)
def _transpose(columns: np.ndarray, integers: np.ndarray, first: int, stop: int) -> None:
    """Turn the parked rows of some blocks into columns. Counts go through `integers`, with -1 for NaN."""
    block = np.empty((_WIDTH, _BLOCK), np.float32)
    for start in range(first * _BLOCK, stop * _BLOCK, _BLOCK):
        for stretch in range(_WIDTH):
            for column in range(_WIDTH):
                prefetch(columns, stretch * columns.shape[1] + start + _BLOCK + _PARKED * column)
                prefetch(columns, stretch * columns.shape[1] + start + _BLOCK + _PARKED * column + 16)
                for row in range(_PARKED):
                    value = columns[stretch, np.uint64(start + row * _WIDTH + column)]
                    block[column, stretch * _PARKED + row] = value
        for column in range(_WIDTH):
            if _IS_COUNT[column]:
                for row in range(_BLOCK):
                    value = block[column, row]
                    integers[column, np.uint64(start + row)] = np.int32(
                        value if value >= 0 else np.float32(-1)
                    )
            else:
                for row in range(_BLOCK):
                    columns[column, np.uint64(start + row)] = block[column, row]
