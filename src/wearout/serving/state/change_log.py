"""The log of changes to items, and folding it into the items' records.

A commit appends all of its changes to items as one log entry. So writers never conflict over a popular item,
and a commit costs the same however many items it touches. Workers follow the log to keep their caches exact.
Now and then, a writer folds the entries into the items' records and removes them.
"""

from functools import partial

import msgspec
import numpy as np
from msgspec.structs import replace

from wearout.data.log import run_offsets
from wearout.data.ordering import sort_order
from wearout.runtime.threads import group_spans, row_spans
from wearout.serving.state import cells
from wearout.serving.state.item_counters import ItemRecords
from wearout.serving.state.layout import HEADER, decode_header
from wearout.serving.stores.base import LOG_END, Conflict, ReadValues, Store, Transaction, log_key

_CELL_BYTES = 32
_ENTRIES_PER_READ = 64
_CELLS_PER_COMMIT = 32_768
_CELLS_PER_RECORD = 128
"""What rewriting an item's record is assumed to cost, in cells, when a fold is cut into commits."""


def read_entries(read: ReadValues, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells of the entries after position `start` and up to `end`, and the position of each cell.

    Raises:
        Conflict: If one of the entries has been folded and removed.
    """
    positions, entries = range(start + 1, end + 1), []
    for span in row_spans(len(positions), _ENTRIES_PER_READ):
        for entry in read([log_key(position) for position in positions[span]]):
            if entry is None:
                raise Conflict("The store's log was folded while it was being read.")
            entries.append(entry)
    sizes = np.array([len(entry) // _CELL_BYTES for entry in entries], np.int64)
    return np.frombuffer(b"".join(entries), "<i8").reshape(-1, 4), np.arange(start + 1, end + 1).repeat(sizes)


def fold(store: Store) -> None:
    """Apply the log's entries to the items' records in small commits, and then remove the entries.

    Each record notes the last position that it includes. So it is safe to stop at any point, and for several
    workers to fold at once.
    """
    read = partial(store.read, patient=True)
    stored_header, log_end = read([HEADER, LOG_END])
    header, end = decode_header(stored_header), int(log_end or 0)
    if end <= header.log_start:
        return
    try:
        changes, positions = read_entries(read, header.log_start, end)
    except Conflict:  # Another worker has just folded them.
        return
    order = np.flatnonzero(cells.kinds(changes) != cells.REPLACED)
    order = order[sort_order(changes[order, 0])]
    offsets = run_offsets(changes[order, 0])

    def fold_items(first: int, stop: int, transaction: Transaction) -> None:
        if decode_header(transaction.peek([HEADER])[0]).identity == header.identity:
            rows = order[offsets[first] : offsets[stop]]
            records = ItemRecords(changes[order[offsets[first:stop]], 0], transaction.get, transaction.peek)
            records.fold(records.unapplied(changes.take(rows, axis=0), positions[rows]), end, transaction)

    def remove_entries(transaction: Transaction) -> None:
        current = decode_header(transaction.get([HEADER])[0])
        if current.identity == header.identity and current.log_start < end:
            for position in range(current.log_start + 1, end + 1):
                transaction.set(log_key(position), None)
            transaction.set(HEADER, msgspec.json.encode(replace(current, log_start=end)))

    costs = offsets + _CELLS_PER_RECORD * np.arange(len(offsets))
    for first, stop in group_spans(costs, _CELLS_PER_COMMIT) if len(order) else ():
        store.update(partial(fold_items, first, stop), durable=False, frees_space=True)
    store.update(remove_entries, durable=False, frees_space=True)
