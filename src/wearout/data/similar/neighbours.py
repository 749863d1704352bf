"""Nearest neighbours among unit vectors by cosine similarity: exact for a few queries, else by Faiss."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wearout.runtime.threads import cores, row_spans

EXACT_ITEMS = 5000
"""Up to this many vectors, comparing every pair is about as fast as building an index."""
_CELLS_AT_ONCE = 4_000_000


class Neighbours(NamedTuple):
    """Each query's nearest other vectors, as two arrays [queries, count], the most similar first."""

    rows: np.ndarray
    similarity: np.ndarray


def exact_neighbours(vectors: np.ndarray, queries: np.ndarray, count: int) -> Neighbours:
    """The `count` nearest neighbours of the vectors in the rows `queries`, by comparing with all others."""
    count = min(count, len(vectors) - 1)
    found = np.empty((len(queries), count), np.int64)
    for span in row_spans(len(queries), _CELLS_AT_ONCE // len(vectors) + 1):
        distances = -vectors[queries[span]] @ vectors.T
        distances[np.arange(len(distances)), queries[span]] = np.inf
        found[span] = distances.argpartition(count)[:, :count]
    return _measured(vectors, queries, found)


def all_neighbours(vectors: np.ndarray, count: int) -> Neighbours:
    """The `count` nearest neighbours of every vector. Among many vectors, a few may be missed."""
    rows = np.arange(len(vectors))
    if len(vectors) <= EXACT_ITEMS:
        return exact_neighbours(vectors, rows, count)
    script = Path(__file__).with_name("index_process.py")
    done = subprocess.run(
        [sys.executable, "-P", script, *map(str, (vectors.shape[1], count + 1, cores()))],
        input=np.ascontiguousarray(vectors).data.cast("B"),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if done.returncode:
        reason = (
            done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            or "it may have run out of memory"
        )
        raise OSError(f"The search for near-duplicates ended with status {done.returncode}: {reason}.")
    found = np.frombuffer(done.stdout, np.int64).reshape(len(rows), -1)
    neighbours = _measured(vectors, rows, np.where(found < 0, rows[:, None], found))
    return Neighbours(neighbours.rows[:, :count], neighbours.similarity[:, :count])


def similarities(vectors: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The cosine of each pair of rows, in float64. A pair gives the same result on every code path."""
    found = np.empty(len(first))
    for span in row_spans(len(first), _CELLS_AT_ONCE // (8 * vectors.shape[1]) + 1):
        found[span] = np.einsum("ij,ij->i", vectors[first[span]], vectors[second[span]], dtype=np.float64)
    return found


def _measured(vectors: np.ndarray, queries: np.ndarray, found: np.ndarray) -> Neighbours:
    """Sort each query's candidates by their exact similarity. The query itself comes last."""
    similarity = similarities(vectors, queries.repeat(found.shape[1]), found.ravel()).reshape(found.shape)
    similarity[found == queries[:, None]] = -1
    order = np.lexsort((found, -similarity))
    return Neighbours(np.take_along_axis(found, order, 1), np.take_along_axis(similarity, order, 1))
