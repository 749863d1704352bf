"""A saved network's vocabularies and embeddings. They stay outside the ONNX graph, whose limit is 2 GB."""

from dataclasses import dataclass, field

import numpy as np

from wearout.data.labels import NO_KEY

UNKNOWN = 0
"""The row, in every table, for ids that training has not seen."""


def rows_of(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's row in a table whose rows 1, 2, ... belong to the sorted keys `known`; else `UNKNOWN`."""
    if not len(known):
        return np.full(keys.shape, UNKNOWN)
    rows = known.searchsorted(keys, "right")
    rows *= known[rows - 1] == keys
    return rows


@dataclass(frozen=True, eq=False)
class EmbeddingTables:
    """The embeddings, and the sorted keys of the items, categories and users that have a row in them."""

    item_keys: np.ndarray
    category_keys: np.ndarray
    user_keys: np.ndarray
    item_category: np.ndarray
    """For each item row, the key of its category in training. It is used when a request gives none."""
    log_rate: np.ndarray
    """For each item row, the log of the rate at which it was drawn as a negative; all 0 if not corrected."""
    items: np.ndarray
    """float32 [rows, width], like `categories` and `users`. A table that is not used has width 0."""
    categories: np.ndarray
    users: np.ndarray
    content_map: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """[content width, width]: what an item's content adds to its vector. Empty if the network reads none.

    Only retrieval uses it. The graph that scores has its own copy.
    """

    def look_up(self, item: np.ndarray, category: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For keys of any shape: the vectors, item rows, and categories with gaps filled."""
        rows = rows_of(self.item_keys, item)
        vectors = self.items.take(rows, axis=0)
        if not len(self.category_keys):
            return vectors, rows, np.full(item.shape, NO_KEY)
        category = np.where(category == NO_KEY, self.item_category[rows], category)
        category_vectors = self.categories.take(rows_of(self.category_keys, category), axis=0)
        return np.concatenate((vectors, category_vectors), axis=-1), rows, category
