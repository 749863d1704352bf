"""A script that finds the likely nearest neighbours of many unit vectors with Faiss.

python index_process.py WIDTH COUNT THREADS < float32 vectors > int64 rows, -1 where there is no neighbour

It runs in a process of its own because Faiss brings an OpenMP runtime, as LightGBM and PyTorch do, and two of
those in one process can crash it. It imports nothing of wearout, so it starts quickly.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np

_LISTS_PER_ROOT, _LISTS_SEARCHED = 2, 8
"""The index has `_LISTS_PER_ROOT * sqrt(vectors)` lists, of which a query searches `_LISTS_SEARCHED`."""
_QUERIES_AT_ONCE = 2048


def search(vectors: np.ndarray, count: int, threads: int) -> np.ndarray:
    """Each vector's `count` nearest rows, itself included. The number of threads changes no result."""
    faiss.omp_set_num_threads(1)
    width, lists = vectors.shape[1], int(_LISTS_PER_ROOT * len(vectors) ** 0.5)
    index = faiss.IndexIVFFlat(faiss.IndexFlatIP(width), width, lists, faiss.METRIC_INNER_PRODUCT)
    index.cp.niter, index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 4, 1, 40
    index.nprobe = _LISTS_SEARCHED
    index.train(vectors)
    index.add(vectors)
    # Queries of one list search much the same lists, which then stay in the processor's cache.
    order = np.argsort(index.quantizer.assign(vectors, 1)[:, 0], kind="stable")
    found = np.empty((len(vectors), count), np.int64)

    def search_part(rows: np.ndarray) -> None:
        faiss.omp_set_num_threads(1)  # The setting holds for one thread.
        found[rows] = index.search(vectors[rows], count)[1]

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(search_part, np.array_split(order, len(order) // _QUERIES_AT_ONCE + 1)))
    return found


if __name__ == "__main__":
    width, count, threads = map(int, sys.argv[1:])
    vectors = np.frombuffer(sys.stdin.buffer.read(), np.float32).reshape(-1, width)
    sys.stdout.buffer.write(search(vectors, count, threads).tobytes())
