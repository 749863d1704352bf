"""`attention.ActivationUnit` on tiles.

With s = Wx x + Wp (x * q) + start, n = scale * s + shift and p = sigmoid(n), a slot's weight is the sum
over the hidden units of s * (plain + gated * p). The batch's moments set `scale` and `shift`, so each
direction takes two passes over s, which is kept on a *tape*: rows [tiles, C, L, hidden].
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from wearout.rankers.neural.kernels.batching import (
    TILES,
    add_weight_gradient,
    allocate,
    as_array,
    float_array,
    load,
    make_shards,
    project,
    store,
    sum_gradients,
)
from wearout.rankers.neural.kernels.simd import (
    LANES,
    clear,
    empty_vectors,
    floats_of,
    matvec,
    sigmoid,
    splat,
    vectors_of,
)
from wearout.runtime.compiled import kernel
from wearout.runtime.threads import in_threads


class DiceOffsets(NamedTuple):
    """Of a tile's room. A leading d marks a gradient."""

    x: int
    mask: int
    base: int
    """Wx x, or its gradient."""
    products: int
    weights: int
    ds: int
    dx: int
    q: int
    start: int
    dq: int
    dproduct: int


def _allocate_workspace(slots: int, d: int, m: int) -> tuple[DiceOffsets, np.ndarray]:
    return allocate(DiceOffsets._make([*(slots * size for size in (d, 1, m, d, 1, m, d)), d, m, d, d]))


def _totals(work: Any, shards: list[Any], kinds: int, m: int) -> np.ndarray:
    """float64 [kinds, m]: the rows [tiles, kinds, m] that `work(tiles, tape, rows)` fills, added up."""

    def run(shard: Any) -> np.ndarray:
        rows = empty_vectors(len(shard[0]), kinds, m)
        work(*shard, rows)
        return rows.sum(axis=(0, 3), dtype=np.float64)

    return np.sum(in_threads(run, shards), axis=0)


class ActivationUnitKernel(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        q: Tensor,
        start: Tensor,
        wx: Tensor,
        wp: Tensor,
        outer_layer: Tensor,
        mask: Tensor,
        norm: nn.BatchNorm1d,
    ) -> Tensor:
        """Weights [B, C, L], arbitrary on padding. `outer_layer` [2, hidden] is `plain` above `gated`."""
        (histories, slots, d), count, m = x.shape, q.shape[1], len(wx)
        inputs = [as_array(tensor) for tensor in (x, mask.float(), q, wx, wp)]
        starts, pairs = as_array(start), max(int(mask.sum()) * count, 1)
        shards = [(tiles, empty_vectors(len(tiles), count, slots, m)) for tiles in make_shards(mask)]
        moments = (
            _totals(
                lambda *own: _pre_activations(*own, *_allocate_workspace(slots, d, m), *inputs, starts),
                shards,
                2,
                m,
            )
            / pairs
        )
        running: Any = norm.running_mean, norm.running_var
        if norm.training:
            mean, variance = moments[0], np.maximum(moments[1] - moments[0] ** 2, 0)
            for saved, new in zip(running, (mean, variance * pairs / max(pairs - 1, 1)), strict=True):
                saved.lerp_(torch.from_numpy(new).float(), norm.momentum)
        else:
            mean, variance = map(as_array, running)
        scale = (variance + norm.eps) ** -0.5
        dice = np.vstack((scale, -mean * scale, as_array(outer_layer), np.zeros((2, m)))).astype(np.float32)
        weights = torch.zeros(histories, count, slots)
        in_threads(
            lambda shard: _attention_weights(*shard, empty_vectors(slots), dice, weights.numpy()), shards
        )
        context.saved = shards, inputs, dice, norm.training / pairs
        return weights

    @staticmethod
    @once_differentiable
    def backward(context: Any, dweights: Tensor) -> tuple[Tensor | None, ...]:
        shards, inputs, dice, inverse_count = context.saved
        x, _, q, wx, wp = inputs
        (_, slots, d), m, given = x.shape, len(wx), as_array(dweights)
        sums = _totals(lambda *own: _gradient_sums(*own, empty_vectors(slots), dice, given), shards, 4, m)
        dice[4:] = sums[2:] * inverse_count
        found = np.zeros_like(x), np.zeros_like(q), np.zeros((*q.shape[:2], m), np.float32)
        dmatrices = sum_gradients(
            lambda shard, *own: _backward(
                *shard, *_allocate_workspace(slots, d, m), *inputs, dice, given, *found, *own
            ),
            *(shards, wx, wp),
        )
        return *map(torch.from_numpy, found), *dmatrices, torch.from_numpy(sums[:2]).float(), None, None


_INPUTS = (numba.typeof(DiceOffsets._make([0] * 11)), *map(float_array, (2, 3, 2, 3, 2, 2)))


@kernel(TILES, float_array(5), float_array(4), *_INPUTS, float_array(3))
def _pre_activations(
    tiles: Any,
    tape: Any,
    sums: Any,
    at: DiceOffsets,
    workspace: Any,
    x: Any,
    mask: Any,
    q: Any,
    wx: Any,
    wp: Any,
    start: Any,
) -> None:
    """Fill the tape, and sum s and its square over the real slots."""
    (_, count, slots, m, _), d, memory = tape.shape, x.shape[2], vectors_of(workspace)
    for place in range(len(tiles)):
        tile, total = tiles[place], vectors_of(sums) + place * 2 * m
        first, steps = tile[LANES], slots - tile[LANES]
        load(memory + at.x, tile, floats_of(x) + first * d, slots * d, steps, d)
        load(memory + at.mask, tile, floats_of(mask) + first, slots, 1, steps)
        project(memory + at.base, floats_of(wx), d, 1, m, d, memory + at.x, steps)
        clear(total, 2 * m)
        for c in range(count):
            load(memory + at.q, tile, floats_of(q) + c * d, count * d, 1, d)
            load(memory + at.start, tile, floats_of(start) + c * m, count * m, 1, m)
            for t in range(steps):
                s, real = vectors_of(tape) + ((place * count + c) * slots + t) * m, memory[at.mask + t]
                for j in range(d):
                    memory[at.products + j] = memory[at.x + t * d + j] * memory[at.q + j]
                matvec(s, memory + (at.base + t * m), floats_of(wp), d, 1, m, d, memory + at.products)
                for j in range(m):
                    s[j] = (s[j] + memory[at.start + j]) * real
                    total[j] += s[j]
                    total[m + j] += s[j] * s[j]


@kernel(TILES, *map(float_array, (5, 2, 2, 3)))
def _attention_weights(tiles: Any, tape: Any, workspace: Any, dice: Any, weights: Any) -> None:
    (_, count, slots, m, _), found, v = tape.shape, vectors_of(workspace), floats_of(dice)
    for place in range(len(tiles)):
        first, steps = tiles[place, LANES], slots - tiles[place, LANES]
        for c in range(count):
            for t in range(steps):
                s, total = vectors_of(tape) + ((place * count + c) * slots + t) * m, splat(0)
                for j in range(m):
                    total += s[j] * (v[2 * m + j] + v[3 * m + j] * sigmoid(v[j] * s[j] + v[m + j]))
                found[t] = total
            store(found, tiles[place], floats_of(weights) + (c * slots + first), count * slots, 1, steps)


@kernel(TILES, *map(float_array, (5, 4, 2, 2, 3)))
def _gradient_sums(tiles: Any, tape: Any, sums: Any, workspace: Any, dice: Any, dweights: Any) -> None:
    """Sum the gradients of `plain`, of `gated` and of n, and the last times n. All are 0 on padding."""
    (_, count, slots, m, _), given, v = tape.shape, vectors_of(workspace), floats_of(dice)
    for place in range(len(tiles)):
        first, steps, total = (
            tiles[place, LANES],
            slots - tiles[place, LANES],
            vectors_of(sums) + place * 4 * m,
        )
        clear(total, 4 * m)
        for c in range(count):
            load(given, tiles[place], floats_of(dweights) + (c * slots + first), count * slots, 1, steps)
            for t in range(steps):
                s = vectors_of(tape) + ((place * count + c) * slots + t) * m
                for j in range(m):
                    n, dplain = v[j] * s[j] + v[m + j], given[t] * s[j]
                    p = sigmoid(n)
                    dn = dplain * v[3 * m + j] * p * (1 - p)
                    total[j] += dplain
                    total[m + j] += dplain * p
                    total[2 * m + j] += dn
                    total[3 * m + j] += dn * n


@kernel(TILES, float_array(5), *_INPUTS, *map(float_array, (2, 3, 3, 3, 3, 1, 1)))
def _backward(
    tiles: Any,
    tape: Any,
    at: DiceOffsets,
    workspace: Any,
    x: Any,
    mask: Any,
    q: Any,
    wx: Any,
    wp: Any,
    dice: Any,
    dweights: Any,
    dx: Any,
    dq: Any,
    dstart: Any,
    dwx: Any,
    dwp: Any,
) -> None:
    """The last two rows of `dice` are the means of the gradient of n, and of that times n."""
    (_, count, slots, m, _), d, memory, v = (tape.shape, x.shape[2], vectors_of(workspace), floats_of(dice))
    for place in range(len(tiles)):
        tile = tiles[place]
        first, steps = tile[LANES], slots - tile[LANES]
        load(memory + at.x, tile, floats_of(x) + first * d, slots * d, steps, d)
        load(memory + at.mask, tile, floats_of(mask) + first, slots, 1, steps)
        clear(memory + at.base, steps * m)
        clear(memory + at.dx, steps * d)
        for c in range(count):
            load(memory + at.q, tile, floats_of(q) + c * d, count * d, 1, d)
            load(
                memory + at.weights, tile, floats_of(dweights) + (c * slots + first), count * slots, 1, steps
            )
            clear(memory + at.start, m)
            clear(memory + at.dq, d)
            for t in range(steps):
                s, ds = vectors_of(tape) + ((place * count + c) * slots + t) * m, memory + (at.ds + t * m)
                for j in range(m):
                    n, given = v[j] * s[j] + v[m + j], memory[at.weights + t]
                    p = sigmoid(n)
                    dn = given * s[j] * v[3 * m + j] * p * (1 - p) - v[4 * m + j] - n * v[5 * m + j]
                    ds[j] = (given * (v[2 * m + j] + v[3 * m + j] * p) + v[j] * dn) * memory[at.mask + t]
                    memory[at.base + t * m + j] += ds[j]
                    memory[at.start + j] += ds[j]
                project(memory + at.dproduct, floats_of(wp), 1, d, d, m, ds, 1)
                for j in range(d):
                    memory[at.products + t * d + j] = memory[at.x + t * d + j] * memory[at.q + j]
                    memory[at.dx + t * d + j] += memory[at.dproduct + j] * memory[at.q + j]
                    memory[at.dq + j] += memory[at.dproduct + j] * memory[at.x + t * d + j]
            add_weight_gradient(floats_of(dwp), m, d, memory + at.ds, m, memory + at.products, steps)
            store(memory + at.dq, tile, floats_of(dq) + c * d, count * d, 1, d)
            store(memory + at.start, tile, floats_of(dstart) + c * m, count * m, 1, m)
        add_weight_gradient(floats_of(dwx), m, d, memory + at.base, m, memory + at.x, steps)
        for t in range(steps):
            own = memory + (at.dx + t * d)
            matvec(own, own, floats_of(wx), 1, d, d, m, memory + (at.base + t * m))
        store(memory + at.dx, tile, floats_of(dx) + first * d, slots * d, steps, d)
