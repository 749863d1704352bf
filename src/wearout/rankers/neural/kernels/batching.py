"""Histories of like length, 16 to a tile, so that padding is skipped and a tile's work stays in cache."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from wearout.rankers.neural.kernels.simd import (
    LANES,
    FloatPointer,
    VectorPointer,
    add_outer_products,
    clear,
    empty_vectors,
    from_lane,
    matvec,
    routine,
    to_lane,
)
from wearout.runtime.threads import in_threads

TILES = numba.int64[:, ::1]
"""A row for each tile: its members (-1 for a filler), then the slot at which its longest history starts."""

_STEPS_AT_ONCE = 8


def float_array(dimensions: int) -> numba.types.Array:
    return numba.types.Array(numba.float32, dimensions, "C")


def can_use_kernels(x: Tensor) -> bool:
    """Whether a kernel may stand in for PyTorch."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.jit.is_tracing()


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def group_by_length(lengths: np.ndarray) -> np.ndarray:
    """[tiles, LANES]: the histories, longest first, then -1 for each filler."""
    order = np.argsort(-lengths, kind="stable")
    return np.append(order, np.full(-len(lengths) % LANES, -1)).reshape(-1, LANES)


def make_shards(mask: Tensor) -> list[np.ndarray]:
    """The `TILES` of each thread. Timing plays no part, so sums repeat exactly."""
    lengths = mask.numpy().sum(axis=1)
    members = group_by_length(lengths)
    tiles = np.column_stack((members, mask.shape[1] - lengths[members[:, 0]]))
    threads = min(torch.get_num_threads(), len(tiles))
    return [tiles[thread::threads].copy() for thread in range(threads)]


def allocate(sizes: Any) -> tuple[Any, np.ndarray]:
    """Given a named tuple of counts of rows: where each part starts, and room for them all."""
    ends = np.cumsum(sizes)
    return sizes._make((ends - sizes).tolist()), empty_vectors(int(ends[-1]))


def sum_gradients(work: Callable[..., None], shards: list[Any], *weights: np.ndarray) -> list[Tensor]:
    """Call `work(share, *gradients)` on each thread, with zeroed gradients of its own, and add them up."""

    def run(shard: Any) -> list[np.ndarray]:
        gradients = [
            np.zeros(weight.size + 3, np.float32) for weight in weights
        ]  # `add_outer_products` needs 3 to spare.
        work(shard, *gradients)
        return [found[:-3].reshape(weight.shape) for found, weight in zip(gradients, weights, strict=True)]

    return [torch.from_numpy(np.sum(parts, axis=0)) for parts in zip(*in_threads(run, shards), strict=True)]


@routine
def load(out: VectorPointer, tile: Any, source: FloatPointer, stride: int, steps: int, count: int) -> None:
    """Fill `steps * count` rows. Member m's values start at `source + m * stride`; a filler's are zero."""
    for t in range(steps):
        if tile[LANES - 1] < 0:
            clear(out + t * count, count)
        for lane in range(LANES):
            if tile[lane] >= 0:
                to_lane(out + t * count, lane, source + (tile[lane] * stride + t * count), count)


@routine
def store(rows: VectorPointer, tile: Any, target: FloatPointer, stride: int, steps: int, count: int) -> None:
    """Undo `load`."""
    for t in range(steps):
        for lane in range(LANES):
            if tile[lane] >= 0:
                from_lane(target + (tile[lane] * stride + t * count), rows + t * count, lane, count)


@routine
def project(
    out: VectorPointer, w: FloatPointer, down: int, across: int, m: int, k: int, x: VectorPointer, steps: int
) -> None:
    """out[t] = W x[t], with W as in `matvec`."""
    for t in range(steps):
        clear(out + t * m, m)
        matvec(out + t * m, out + t * m, w, down, across, m, k, x + t * k)


@routine
def add_weight_gradient(
    out: FloatPointer, m: int, k: int, y: VectorPointer, y_step: int, x: VectorPointer, steps: int
) -> None:
    """`add_outer_products`, a few steps at a time, which stay in cache."""
    for t in range(0, steps, _STEPS_AT_ONCE):
        add_outer_products(out, m, k, y + t * y_step, y_step, x + t * k, k, min(_STEPS_AT_ONCE, steps - t))
