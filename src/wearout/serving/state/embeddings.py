"""Items' embeddings in a store, and each worker's copy of them with their clusters of near-duplicates.

Every commit of embeddings lists its items in a numbered batch. A worker reads the batches that it has not
seen, so a new item joins its cluster with the next rank.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal

import msgspec
import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from wearout.data.labels import keys_of
from wearout.data.similar.embeddings import Embeddings, updated_clusters
from wearout.data.similar.neighbours import EXACT_ITEMS
from wearout.errors import InputError
from wearout.runtime.threads import row_spans
from wearout.serving.state.key_tables import KeyIndex
from wearout.serving.state.layout import EMBEDDING, EMBEDDING_BATCH, EMBEDDINGS, item_keys
from wearout.serving.stores.base import ReadValues, Store, StoreUnavailable, Transaction

Replacing = Literal["all", "none", "changed rows"]
"""Which stored embeddings new ones replace. `changed rows` is for a table that is given at every start."""

EMBEDDINGS_AT_ONCE = 1000
_MOST_THRESHOLDS = 4


class EmbeddingsHeader(msgspec.Struct, frozen=True):
    """What a store says about all of its embeddings."""

    batches: int = 0
    width: int = 0
    threshold: float | None = None
    """Chosen from the data, for a policy or model that has none of its own."""
    chosen_from: int = 0
    """The number of items from which it was chosen. It is chosen again once they have doubled."""

    def needs_threshold(self, items: int) -> bool:
        return self.threshold is None or items >= 2 * self.chosen_from


class StoredEmbedding(msgspec.Struct, array_like=True, gc=False):
    """One item's embedding."""

    item_id: str = ""
    vector: bytes = b""
    """float32, of unit length."""
    file_digest: int = 0
    """A hash of the vector that a start-up table last had."""


_decode_embedding = msgspec.msgpack.Decoder(StoredEmbedding).decode


@lru_cache(8)
def decode_embeddings_header(value: bytes | None) -> EmbeddingsHeader:
    return msgspec.json.decode(value or b"{}", type=EmbeddingsHeader)


def write_embeddings(
    ids: Sequence[str], vectors: np.ndarray, replacing: Replacing, transaction: Transaction
) -> None:
    """Store the unit vectors of distinct items. Raises `InputError` if the store's have another width."""
    items = keys_of(ids)
    keys = item_keys(EMBEDDING, items)
    stored_header, *values = transaction.get([EMBEDDINGS, *keys])
    header, changed = decode_embeddings_header(stored_header), []
    if header.width not in (0, vectors.shape[1]):
        raise InputError(
            f"The embedding of item {ids[0]!r} has {vectors.shape[1]} numbers, and the store's have "
            f"{header.width}. Embeddings from another model need a new store."
        )
    for place, (key, value) in enumerate(zip(keys, values, strict=True)):
        old, vector = _decode_embedding(value) if value else StoredEmbedding(), vectors[place].tobytes()
        digest = xxh3_64_intdigest(vector) if replacing == "changed rows" else old.file_digest
        if value and (replacing == "none" or (replacing == "changed rows" and digest == old.file_digest)):
            continue
        transaction.set(key, msgspec.msgpack.encode(StoredEmbedding(ids[place], vector, digest)))
        if vector != old.vector:
            changed.append(place)
    if changed:
        threshold = None if replacing == "changed rows" else header.threshold
        transaction.set(b"%s%d" % (EMBEDDING_BATCH, header.batches), items[changed].tobytes())
        header = EmbeddingsHeader(header.batches + 1, vectors.shape[1], threshold, header.chosen_from)
        transaction.set(EMBEDDINGS, msgspec.json.encode(header))


def batched_items(read: ReadValues, batches: range) -> np.ndarray:
    """The distinct keys of the items in some batches."""
    keys = [b"%s%d" % (EMBEDDING_BATCH, number) for number in batches]
    values = (value for span in row_spans(len(keys), EMBEDDINGS_AT_ONCE) for value in read(keys[span]))
    return np.unique(np.frombuffer(b"".join(filter(None, values)), np.int64))


def read_embeddings(read: ReadValues, items: np.ndarray) -> Iterator[tuple[list[str], np.ndarray]]:
    """The ids and vectors of those items that have an embedding, a part at a time."""
    for span in row_spans(len(items), EMBEDDINGS_AT_ONCE):
        if found := [_decode_embedding(value) for value in read(item_keys(EMBEDDING, items[span])) if value]:
            vectors = np.frombuffer(b"".join(each.vector for each in found), np.float32)
            yield [each.item_id for each in found], vectors.reshape(len(found), -1)


@dataclass(frozen=True, eq=False)
class KnownEmbeddings:
    """A store's embeddings as of one request. It is the `ItemVectors` of a live batch."""

    vectors: np.ndarray
    items: KeyIndex
    """The item of each row of `vectors`."""
    similar: np.ndarray | None = None
    """For each row, the least item key in its cluster."""

    def rows_of(self, item_keys: np.ndarray) -> np.ndarray:
        """Each item's row in `vectors`, or -1 if it has no embedding."""
        return self.items.find(item_keys) if len(self.vectors) else np.full(len(item_keys), -1)

    def similar_of(self, item_keys: np.ndarray) -> np.ndarray:
        """Each item's value for the key `similar`. An item without an embedding is a cluster of its own."""
        rows = self.rows_of(item_keys)
        return item_keys if self.similar is None else np.where(rows < 0, item_keys, self.similar.take(rows))


class EmbeddingCache:
    """One process's copy of a store's embeddings. It is safe to share between threads."""

    def __init__(self, store: Store):
        self._store, self._lock = store, threading.Lock()
        self._start_over("")

    def _start_over(self, identity: str) -> None:
        self._identity, self._header = identity, EmbeddingsHeader()
        self._ids: list[str] = []
        self._items, self._buffer = np.empty(0, np.int64), np.empty((0, 0), np.float32)
        self._known = KnownEmbeddings(self._buffer, KeyIndex(self._items))
        self._clusters: dict[float, np.ndarray] = {}
        """By threshold: for each row, one row that stands for its cluster."""
        self._with_clusters: dict[float, KnownEmbeddings] = {}

    @property
    def known(self) -> KnownEmbeddings:
        """The embeddings as of the last `catch_up`, without their clusters."""
        return self._known

    def catch_up(self, identity: str, stored_header: bytes | None) -> None:
        """Read what is new, given the store's `Header.identity` and its value for `EMBEDDINGS`."""
        if identity == self._identity and decode_embeddings_header(stored_header) == self._header:
            return
        with self._lock:
            # Another thread may have caught up further meanwhile, so the header is read again.
            header = decode_embeddings_header(self._store.read([EMBEDDINGS])[0])
            if identity != self._identity or header.batches < self._header.batches:
                self._start_over(identity)
            items = batched_items(self._store.read, range(self._header.batches, header.batches))
            if parts := list(read_embeddings(self._store.read, items)):
                self._add(
                    [id_ for ids, _ in parts for id_ in ids], np.concatenate([part for _, part in parts])
                )
            self._header = header

    def add_missing(self, identity: str, ids: Sequence[str], vectors: np.ndarray) -> None:
        """Store the embeddings that candidates brought, unless the store refuses writes, and catch up."""
        with suppress(StoreUnavailable):
            self._store.update(partial(write_embeddings, ids, vectors, "none"), durable=False)
        self.catch_up(identity, self._store.read([EMBEDDINGS])[0])

    def clustered(self, threshold: float | None, online: bool) -> KnownEmbeddings:
        """`known`, with the clusters at a threshold. By default that is the store's own."""
        with self._lock:
            if not self._ids:
                return self._known
            threshold = self._stores_threshold(online) if threshold is None else threshold
            if threshold not in self._clusters:
                self._find_clusters(threshold)
            if threshold not in self._with_clusters:
                cluster, least = self._clusters[threshold], self._items.copy()
                np.minimum.at(least, cluster, self._items)
                self._with_clusters[threshold] = replace(self._known, similar=least[cluster])
            return self._with_clusters[threshold]

    def _add(self, ids: list[str], vectors: np.ndarray) -> None:
        items, count = keys_of(ids), len(self._ids)
        rows = self._known.rows_of(items)
        new = np.flatnonzero(rows < 0)
        total = count + len(new)
        rows[new] = np.arange(count, total)
        if total > len(self._buffer):
            grown = np.empty((total + total // 8, vectors.shape[1]), np.float32)
            grown[:count] = self._known.vectors.reshape(count, vectors.shape[1])
            self._buffer = grown
        self._buffer[rows] = vectors
        self._ids += [ids[place] for place in new.tolist()]
        self._items = np.append(self._items, items[new])
        self._known, self._with_clusters = KnownEmbeddings(self._buffer[:total], KeyIndex(self._items)), {}
        if len(rows) > EXACT_ITEMS:  # The index is faster than comparing so many with all others.
            self._clusters = {}
        for threshold, cluster in self._clusters.items():
            self._clusters[threshold] = updated_clusters(self._known.vectors, cluster, rows, threshold)

    def _find_clusters(self, threshold: float | None) -> float:
        """Cluster all items, as a log's reader does. Returns the threshold, which is chosen if it is None."""
        found = Embeddings.of(pl.Series(self._ids, dtype=pl.String), self._known.vectors, threshold)
        cluster, by_key = np.empty(len(self._ids), np.int64), self._items.argsort()
        cluster[by_key] = by_key[found.cluster]
        self._clusters = dict(list(self._clusters.items())[1 - _MOST_THRESHOLDS :]) | {
            found.threshold: cluster
        }
        self._with_clusters = {}
        return found.threshold

    def _stores_threshold(self, online: bool) -> float:
        """The threshold that all workers share. The first to find it outdated chooses another."""
        count = len(self._ids)
        if self._header.needs_threshold(count):
            chosen = {"threshold": self._find_clusters(None), "chosen_from": count}

            def share(transaction: Transaction) -> None:
                header = decode_embeddings_header(transaction.get([EMBEDDINGS])[0])
                if header.batches and header.needs_threshold(count):
                    transaction.set(
                        EMBEDDINGS, msgspec.json.encode(msgspec.structs.replace(header, **chosen))
                    )

            self._header = msgspec.structs.replace(self._header, **chosen)
            if online:
                with suppress(StoreUnavailable):
                    self._store.update(share, durable=False, frees_space=True)
        assert self._header.threshold is not None
        return self._header.threshold
