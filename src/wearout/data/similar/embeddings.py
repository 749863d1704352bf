"""`Embeddings`: a catalogue's vectors, and the clusters of near-duplicates among them.

Two items are linked if their cosine similarity reaches the threshold, and a cluster is a connected set of
links. So the clusters do not depend on the order in which items are listed or arrive.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest, xxh3_128

from wearout.data.labels import Labels, Vocabulary
from wearout.data.similar.neighbours import Neighbours, all_neighbours, exact_neighbours
from wearout.data.similar.threshold import choose_threshold, rounded_threshold
from wearout.errors import InputError
from wearout.runtime.progress import task

LINKS_PER_ITEM = 10
"""An item is linked to at most this many nearest neighbours. A larger cluster holds together through them."""

_EXAMPLES, _NEAREST_MISSES = 8, 3
_MOST_STRAYING = 0.05
"""The share of the clustered items that may lie beyond the threshold from their cluster's centre."""
_IN_USE = WeakValueDictionary[bytes, "Embeddings"]()
"""By a hash of the content. Candidates and their history read the same items, and search them once."""


@dataclass(frozen=True)
class SimilarPair:
    """Two items, and the cosine similarity of their embeddings."""

    item: str
    other: str
    similarity: float


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The items that have an embedding, in the order of their keys."""

    items: Vocabulary = field(repr=False)
    vectors: np.ndarray = field(repr=False)
    """float32 [items, width], of unit length."""
    cluster: np.ndarray = field(repr=False)
    """For each item, the first row of its cluster. That item's id names the cluster."""
    threshold: float
    """The least cosine similarity of two near-duplicates."""
    threshold_chosen: bool
    """Whether the threshold was chosen from the data, rather than given."""
    examples: tuple[SimilarPair, ...]
    """A few linked pairs, from the most similar down to the threshold."""
    nearest_misses: tuple[SimilarPair, ...]
    """The most similar pairs that are in different clusters."""
    fingerprint: bytes

    @classmethod
    def of(cls, ids: pl.Series, vectors: np.ndarray, threshold: float | None = None) -> "Embeddings":
        """Find the near-duplicates among some items.

        Args:
            ids: The distinct ids of one or more items, as text.
            vectors: Their unit vectors.
            threshold: By default it is chosen from the data.
        """
        labels = Labels.encode(ids)
        items, vectors = labels.vocabulary, vectors[labels.codes.argsort()]
        digest = xxh3_128(repr(threshold).encode())
        digest.update(items.keys.data)
        digest.update(vectors.data)
        if (found := _IN_USE.get(digest.digest())) is None:
            with task("Finding near-duplicates"):
                found = _IN_USE[digest.digest()] = _clustered(items, vectors, threshold, digest.digest())
        return found

    @classmethod
    def without_clusters(cls, ids: pl.Series, vectors: np.ndarray) -> "Embeddings":
        """Like `of`, without searching: for a store, which finds its own clusters."""
        labels = Labels.encode(ids)
        return cls(
            labels.vocabulary, vectors[labels.codes.argsort()], np.arange(len(ids)), 1, True, (), (), b""
        )

    @property
    def keys(self) -> np.ndarray:
        """Each item's key, ascending."""
        return self.items.keys

    def rows_of(self, item_keys: np.ndarray) -> np.ndarray:
        """Each item's row in `vectors`, or -1 if it has no embedding."""
        return self.items.codes_of(item_keys)

    @property
    def clusters(self) -> int:
        """The number of clusters that have several items."""
        return self.duplicates["similar"].n_unique()

    @property
    def grouped_items(self) -> int:
        """The number of items that have a near-duplicate."""
        return len(self.duplicates) + self.clusters

    @cached_property
    def duplicates(self) -> pl.DataFrame:
        """The `item_id` and `similar` of every item whose cluster is named after another item."""
        rows, names = np.flatnonzero(self.cluster != np.arange(len(self.cluster))), self.items.names
        return pl.DataFrame({"item_id": names[rows], "similar": names[self.cluster[rows]]})

    def joined_by(self, other: "Embeddings") -> "Embeddings":
        """These items, and those that only `other` has. The threshold stays, unless `other` was given one."""
        width, others_width = self.vectors.shape[1], other.vectors.shape[1]
        if width != others_width:
            raise InputError(
                f"Some embeddings have {width} numbers, and others {others_width}. Use one model."
            )
        new = np.flatnonzero(self.rows_of(other.keys) < 0)
        threshold = self.threshold if other.threshold_chosen else other.threshold
        if not len(new) and threshold == self.threshold:
            return self
        ids = pl.concat([self.items.names, other.items.names[new]])
        return Embeddings.of(ids, np.concatenate([self.vectors, other.vectors[new]]), threshold)


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Nonzero float32 vectors, scaled to a length of 1."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return np.divide(vectors, lengths[:, None], out=np.empty_like(vectors), casting="same_kind")


def similar_labels(item: Labels, duplicates: pl.DataFrame) -> Labels:
    """Each row's cluster, given `Embeddings.duplicates`. Any other item is a cluster of its own."""
    clusters = Labels.encode(item.vocabulary.names.replace(duplicates["item_id"], duplicates["similar"]))
    return clusters[item.codes]


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `count` nodes, the least node that the links `first[i]`, `second[i]` connect it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    _, numbers = connected_components(links, directed=False)
    return np.unique(numbers, return_index=True)[1][numbers]


def updated_clusters(
    vectors: np.ndarray, cluster: np.ndarray, changed: np.ndarray, threshold: float
) -> np.ndarray:
    """The clusters after some rows of `vectors` were replaced or appended. A cluster is its first row."""
    # A replaced item may have held its cluster together, so all of that cluster is linked anew.
    is_undone = np.isin(cluster, cluster[changed[changed < len(cluster)]])
    kept, queries = np.flatnonzero(~is_undone), np.union1d(changed, np.flatnonzero(is_undone))
    neighbours = exact_neighbours(vectors, queries, LINKS_PER_ITEM)
    linked, places = np.nonzero(neighbours.similarity >= threshold)
    first, second = (
        np.append(kept, queries[linked]),
        np.append(cluster[kept], neighbours.rows[linked, places]),
    )
    return components(len(vectors), first, second)


def _clustered(items: Vocabulary, vectors: np.ndarray, given: float | None, fingerprint: bytes) -> Embeddings:
    # Equal vectors are searched once: many copies of a placeholder would crowd out every other neighbour.
    hashes = np.fromiter(map(xxh3_64_intdigest, vectors), np.uint64, len(vectors))
    _, first_rows, copy_of = np.unique(hashes, return_index=True, return_inverse=True)
    rows, original = np.sort(first_rows), first_rows[copy_of]
    distinct = vectors if len(rows) == len(vectors) else vectors[rows]
    neighbours = all_neighbours(distinct, LINKS_PER_ITEM)
    nearest = neighbours.similarity.max(axis=1, initial=-1)

    threshold = choose_threshold(distinct, nearest) if given is None else given
    cluster = _clusters_at(neighbours, threshold)
    while given is None and _straying_share(distinct, cluster, threshold) > _MOST_STRAYING:
        threshold = rounded_threshold(0.8 * (1 - threshold))
        cluster = _clusters_at(neighbours, threshold)
    cluster = rows[cluster][rows.searchsorted(original)]

    # The pairs to show: each item with an equal one if it has any, and otherwise with its nearest neighbour.
    partner, similarity = original.copy(), np.ones(len(vectors))
    if len(rows) > 1:
        partner[rows], similarity[rows] = rows[neighbours.rows[:, 0]], nearest
    own = np.arange(len(vectors))
    pairs = np.flatnonzero((own < partner) | (partner[partner] != own))
    pairs = pairs[np.argsort(-similarity[pairs], kind="stable")]
    is_linked = cluster[pairs] == cluster[partner[pairs]]
    linked = pairs[is_linked]
    shown = linked[np.linspace(0, len(linked) - 1, min(len(linked), _EXAMPLES)).astype(int)]
    names = items.names

    def described(chosen: Sequence[int]) -> tuple[SimilarPair, ...]:
        return tuple(
            SimilarPair(names[row], names[int(partner[row])], round(similarity[row].item(), 4))
            for row in chosen
        )

    misses = described(pairs[~is_linked][:_NEAREST_MISSES].tolist())
    return Embeddings(
        items, vectors, cluster, threshold, given is None, described(shown.tolist()), misses, fingerprint
    )


def _clusters_at(neighbours: Neighbours, threshold: float) -> np.ndarray:
    rows, places = np.nonzero(neighbours.similarity >= threshold)
    return components(len(neighbours.rows), rows, neighbours.rows[rows, places])


def _straying_share(vectors: np.ndarray, cluster: np.ndarray, threshold: float) -> float:
    """The share of the clustered items that are far from their cluster's centre, as in a long chain."""
    rows = np.flatnonzero(np.bincount(cluster)[cluster] > 1)
    if not len(rows) or threshold >= rounded_threshold(0):
        return 0
    rows = rows[np.argsort(cluster[rows], kind="stable")]
    _, starts, sizes = np.unique(cluster[rows], return_index=True, return_counts=True)
    members = vectors[rows]
    centres = unit_vectors(np.add.reduceat(members, starts)).repeat(sizes, axis=0)
    return float((np.einsum("ij,ij->i", members, centres) < threshold).mean())
