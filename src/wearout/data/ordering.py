"""Putting rows in order: a stable sort on several columns, much faster than `np.lexsort`, and gathering."""

from functools import partial

import numpy as np

from wearout.runtime.threads import in_threads, on_worker_thread, row_spans

_WORTH_HALVING = 1_000_000


def sort_order(*columns: np.ndarray) -> np.ndarray:
    """The indices that sort rows by the first column, then the second, and so on. Ties keep their order.

    NumPy sorts plain integers with vector instructions, but not indices. So each pass packs as many bits of
    the columns as fit above a row number, least significant bits first, and sorts those words.
    """
    count = len(columns[0])
    columns = _unsorted_part(columns)
    if not columns:
        return np.arange(count)
    row_bits = (count - 1).bit_length()
    order: np.ndarray | None = None
    words, used = np.arange(count, dtype=np.uint64), row_bits
    for column in reversed(columns):
        low = int(column.min())
        bits = (int(column.max()) - low).bit_length()
        done = 0
        while done < bits:
            if used == 64:
                order = _sorted(words, row_bits, order)
                words, used = np.arange(count, dtype=np.uint64), row_bits
            in_threads(partial(_pack, words, used, column, order, low, done), row_spans(count, 1 << 17))
            taken = min(bits - done, 64 - used)
            used, done = used + taken, done + taken
    return _sorted(words, row_bits, order)


def _pack(
    words: np.ndarray,
    used: int,
    column: np.ndarray,
    order: np.ndarray | None,
    low: int,
    done: int,
    span: slice,
) -> None:
    """Put a column's bits from `done` on above the `used` bits of the words, for one span of rows."""
    piece = column[span] if order is None else column.take(order[span])
    part = np.subtract(piece, low, dtype=np.int64).view(np.uint64)
    if done:
        part >>= np.uint64(done)
    part <<= np.uint64(used)
    words[span] |= part


def _unsorted_part(columns: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """Columns that give the same order. Those that lead and are in order already become one, of few bits."""
    tied = np.ones(len(columns[0]), bool)
    for place, column in enumerate(columns):
        if (tied[1:] & (column[1:] < column[:-1])).any():
            return (np.cumsum(~tied), *columns[place:]) if place else columns
        tied[1:] &= column[1:] == column[:-1]
    return ()


def gather(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`column[rows]`, on every core. As in NumPy, -1 is the last; no other index is checked."""
    taken = np.empty(len(rows), column.dtype)
    spans = row_spans(len(rows), 1 << 18)
    in_threads(lambda span: np.take(column, rows[span], out=taken[span], mode="wrap"), spans)
    return taken


def _sorted(words: np.ndarray, row_bits: int, order: np.ndarray | None) -> np.ndarray:
    if len(words) < _WORTH_HALVING or on_worker_thread():
        words.sort()
    else:
        words.partition(middle := len(words) // 2)
        in_threads(np.ndarray.sort, (words[:middle], words[middle:]))
    words &= np.uint64((1 << row_bits) - 1)
    return words.view(np.int64) if order is None else order.take(words.view(np.int64))


def sortable(numbers: np.ndarray) -> np.ndarray:
    """Integers in the order of some floats, with NaN last."""
    bits = (np.fmin(numbers, np.inf, dtype=np.float32) + np.float32(0)).view(np.int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
