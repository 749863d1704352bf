"""The values behind a label that lists several, such as `a|b`.

Events and caches hold one key for the whole label. The store maps that key to the keys of the values. The
mapping follows from the text alone, so it never changes, and workers may cache it for good.
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from wearout.data.labels import NO_KEY, keys_of
from wearout.data.scalars import GROUP_SEPARATOR, segment_values
from wearout.data.schema import Kind
from wearout.features.batch import ValueLists
from wearout.serving.state.key_tables import distinct_keys
from wearout.serving.state.layout import LISTS, item_keys
from wearout.serving.stores.base import Store, Transaction

PackedLists = Mapping[int, bytes]
"""The key of a label that lists several values -> the keys of those values, as bytes."""

_MOST_CACHED = 500_000
_NO_VALUE = np.int64(NO_KEY).tobytes()


def packed_lists(labels: Iterable[str | None], kind: Kind) -> PackedLists:
    """The `PackedLists` of those labels that list several values. `kind` is their column's."""
    distinct = filter(None, set(labels))
    if kind == "group":
        lists = {label: label.split(GROUP_SEPARATOR) for label in distinct if GROUP_SEPARATOR in label}
    else:
        lists = {label: values for label in distinct if (values := segment_values(label))}
    packed = (keys_of(values).tobytes() for values in lists.values())
    return dict(zip(keys_of(lists).tolist(), packed, strict=True))


def write_lists(transaction: Transaction, lists: PackedLists) -> None:
    """Store the lists that the store lacks, in the commit that first uses their keys."""
    keys = item_keys(LISTS, np.array(list(lists), np.int64))
    for key, stored, packed in zip(keys, transaction.peek(keys), lists.values(), strict=True):
        if stored is None:
            transaction.set(key, packed)


class ListCache:
    """What one process knows about a store's lists. It is safe to share between threads."""

    def __init__(self, store: Store):
        self._store, self._cached = store, dict[int, bytes]()

    def split(self, column: np.ndarray, given: PackedLists, online: bool) -> tuple[np.ndarray, ValueLists]:
        """Each row's first value, and all its values.

        Args:
            column: The keys of a group's labels.
            given: The lists that came with the request.
            online: If false, the store is not asked, and a label that is not cached counts as one value.
        """
        if len(self._cached) > _MOST_CACHED:
            self._cached = {}
        cached = self._cached
        cached.update(given)
        labels, codes = distinct_keys(column)
        packed: list[Any] = list(map(cached.get, labels.tolist()))
        if None in packed:
            unknown = [place for place, values in enumerate(packed) if values is None]
            stored = self._store.read(item_keys(LISTS, labels[unknown])) if online else [None] * len(unknown)
            for place, values in zip(unknown, stored, strict=True):
                packed[place] = values = values or labels[place].tobytes()
                if online:
                    cached[int(labels[place])] = values
        offsets = np.fromiter(accumulate(map(len, packed), initial=0), np.int64, len(packed) + 1) >> 3
        # The code -1 picks the last offset, which points at the missing value after all lists.
        keys = np.frombuffer(b"".join([*packed, _NO_VALUE]), np.int64)
        return keys.take(offsets).take(codes), ValueLists(codes, offsets, keys)
