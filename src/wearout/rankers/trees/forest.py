"""Scoring with trees that were saved in LightGBM's text format, without importing LightGBM.

Each split is applied to a block of rows at once, which the compiler turns into SIMD instructions.
"""

import numpy as np

from wearout.runtime.compiled import kernel, reads, writes
from wearout.runtime.threads import in_threads, row_spans

_BLOCK = 128


class Forest:
    """Trees whose splits are all `value <= threshold`: no categorical splits and no missing values."""

    def __init__(self, text: str, features: int):
        """Raises ValueError or KeyError for text that is not such a forest over that many features."""
        self.text = text
        trees = [
            dict(line.partition("=")[::2] for line in block.splitlines())
            for block in text.partition("end of trees")[0].split("\nTree=")[1:]
        ]

        def joined(field: str, dtype: type) -> np.ndarray:
            return np.array([word for tree in trees for word in tree[field].split()], dtype)

        leaves = joined("num_leaves", np.int64)
        self._first_leaf = np.append(0, np.cumsum(leaves))
        self._values = joined("leaf_value", np.float64)
        split_features = joined("split_feature", np.int32)
        children = np.array([joined(side, np.int64) for side in ("left_child", "right_child")])
        # Rounding each threshold down to float32 keeps the result of `<=` for every float32 value.
        exact = joined("threshold", np.float64)
        nearest = np.clip(exact, -3.4e38, 3.4e38).astype(np.float32)
        self._thresholds = np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest)

        # The kernel does not check its indices, so a damaged file must be refused here.
        splits = {len(self._values) - len(leaves), len(split_features), len(exact), children.shape[1]}
        if (leaves < 1).any() or leaves.sum() != len(self._values) or len(splits) > 1:
            raise ValueError("the trees' sizes do not add up")
        nodes = np.repeat(leaves - 1, leaves - 1)
        node = np.arange(len(nodes)) - np.repeat(self._first_leaf[:-1] - np.arange(len(leaves)), leaves - 1)
        # A negative child is the complement of a leaf's number. Any other must be a later split.
        in_range = np.where(children < 0, ~children <= nodes, (node < children) & (children < nodes))
        known = (split_features >= 0) & (split_features < features)
        if not (in_range.all() and known.all() and np.isfinite(self._values).all()):
            raise ValueError("a tree has a split or leaf that is out of range")
        # The features that some split reads, and each split's place among those.
        self._used, self._places = np.unique(split_features, return_inverse=True)
        # How far each split's left and right child lie ahead of it, with leaves numbered after the splits.
        self._steps = (np.where(children < 0, nodes + ~children, children) - node).astype(np.float32)

    def __len__(self) -> int:
        return len(self._first_leaf) - 1

    def predict(self, columns: np.ndarray) -> np.ndarray:
        """The sum of the trees' leaves for float32 [features, rows]."""
        scores = np.zeros(columns.shape[1])
        forest = (self._first_leaf, self._used, self._places, self._steps, self._thresholds, self._values)
        in_threads(
            lambda rows: _predict(*forest, columns[:, rows], scores[rows]), row_spans(len(scores), 16_384)
        )
        return scores


@kernel(
    reads(np.int64),
    reads(np.int32),
    reads(np.int64),
    reads(np.float32, 2),
    reads(np.float32),
    reads(np.float64),
    reads(np.float32, 2),
    writes(np.float64),
)
def _predict(
    first_leaf: np.ndarray,
    used: np.ndarray,
    places: np.ndarray,
    steps: np.ndarray,
    thresholds: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    scores: np.ndarray,
) -> None:
    block = np.zeros((len(used), _BLOCK), np.float32)
    # Each row's current node. Held as float32, because Numba would widen an int32 to 64 bits.
    at = np.empty(_BLOCK, np.float32)
    for start in range(0, len(scores), _BLOCK):
        rows = min(_BLOCK, len(scores) - start)
        for place in range(len(used)):
            for row in range(rows):
                block[place, row] = columns[used[place], start + row]
        padded = (rows + 31) // 32 * 32  # Whole SIMD vectors, because a scalar remainder loop is slow.
        for tree in range(len(first_leaf) - 1):
            nodes = first_leaf[tree + 1] - first_leaf[tree] - 1
            for row in range(padded):
                at[row] = 0
            for node in range(nodes):
                split = np.uint64(first_leaf[tree] - tree + node)
                column, threshold, here = block[places[split]], thresholds[split], np.float32(node)
                left, right = steps[0, split], steps[1, split]
                for row in range(padded):  # Adding 0 is several times faster than a conditional store.
                    step = left if column[row] <= threshold else right
                    at[row] += step if at[row] == here else np.float32(0)
            for row in range(rows):
                scores[start + row] += values[np.uint64(first_leaf[tree] - nodes + np.int32(at[row]))]
