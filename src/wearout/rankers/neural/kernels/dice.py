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

from wearout.rankers.neural.kernels.simd import (
    LANES,
    clear,
    empty_rows,
    floats_of,
    product,
    row,
    rows_of,
    sigmoid,
)
from wearout.rankers.neural.kernels.tiles import (
    TILES,
    add_outer,
    array,
    deal,
    floats,
    lay_out,
    load,
    project,
    store,
    sum_gradients,
)
from wearout.runtime.compiled import kernel
from wearout.runtime.threads import in_threads


class Parts(NamedTuple):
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


def _room(slots: int, d: int, m: int) -> tuple[Parts, np.ndarray]:
    return lay_out(Parts._make([*(slots * size for size in (d, 1, m, d, 1, m, d)), d, m, d, d]))


def _totals(work: Any, shares: list[Any], kinds: int, m: int) -> np.ndarray:
    """float64 [kinds, m]: the rows [tiles, kinds, m] that `work(tiles, tape, rows)` fills, added up."""

    def run(share: Any) -> np.ndarray:
        rows = empty_rows(len(share[0]), kinds, m)
        work(*share, rows)
        return rows.sum(axis=(0, 3), dtype=np.float64)

    return np.sum(in_threads(run, shares), axis=0)


class Weigh(torch.autograd.Function):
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
        inputs = [array(tensor) for tensor in (x, mask.float(), q, wx, wp)]
        starts, pairs = array(start), max(int(mask.sum()) * count, 1)
        shares = [(tiles, empty_rows(len(tiles), count, slots, m)) for tiles in deal(mask)]
        moments = (
            _totals(lambda *own: _hidden(*own, *_room(slots, d, m), *inputs, starts), shares, 2, m) / pairs
        )
        running: Any = norm.running_mean, norm.running_var
        if norm.training:
            mean, variance = moments[0], np.maximum(moments[1] - moments[0] ** 2, 0)
            for kept, new in zip(running, (mean, variance * pairs / max(pairs - 1, 1)), strict=True):
                kept.lerp_(torch.from_numpy(new).float(), norm.momentum)
        else:
            mean, variance = map(array, running)
        scale = (variance + norm.eps) ** -0.5
        dice = np.vstack((scale, -mean * scale, array(outer_layer), np.zeros((2, m)))).astype(np.float32)
        weights = torch.zeros(histories, count, slots)
        in_threads(lambda share: _weigh(*share, empty_rows(slots), dice, weights.numpy()), shares)
        context.kept = shares, inputs, dice, norm.training / pairs
        return weights

    @staticmethod
    @once_differentiable
    def backward(context: Any, dweights: Tensor) -> tuple[Tensor | None, ...]:
        shares, inputs, dice, share_of_a_pair = context.kept
        x, _, q, wx, wp = inputs
        (_, slots, d), m, given = x.shape, len(wx), array(dweights)
        sums = _totals(lambda *own: _sum_back(*own, empty_rows(slots), dice, given), shares, 4, m)
        dice[4:] = sums[2:] * share_of_a_pair
        found = np.zeros_like(x), np.zeros_like(q), np.zeros((*q.shape[:2], m), np.float32)
        dmatrices = sum_gradients(
            lambda share, *own: _backward(*share, *_room(slots, d, m), *inputs, dice, given, *found, *own),
            *(shares, wx, wp),
        )
        return *map(torch.from_numpy, found), *dmatrices, torch.from_numpy(sums[:2]).float(), None, None


_INPUTS = (numba.typeof(Parts._make([0] * 11)), *map(floats, (2, 3, 2, 3, 2, 2)))


@kernel(TILES, floats(5), floats(4), *_INPUTS, floats(3))
def _hidden(
    tiles: Any,
    tape: Any,
    sums: Any,
    at: Parts,
    space: Any,
    x: Any,
    mask: Any,
    q: Any,
    wx: Any,
    wp: Any,
    start: Any,
) -> None:
    """Fill the tape, and sum s and its square over the real slots."""
    (_, count, slots, m, _), d, room = tape.shape, x.shape[2], rows_of(space)
    for place in range(len(tiles)):
        tile, total = tiles[place], rows_of(sums) + place * 2 * m
        first, steps = tile[LANES], slots - tile[LANES]
        load(room + at.x, tile, floats_of(x) + first * d, slots * d, steps, d)
        load(room + at.mask, tile, floats_of(mask) + first, slots, 1, steps)
        project(room + at.base, floats_of(wx), d, 1, m, d, room + at.x, steps)
        clear(total, 2 * m)
        for c in range(count):
            load(room + at.q, tile, floats_of(q) + c * d, count * d, 1, d)
            load(room + at.start, tile, floats_of(start) + c * m, count * m, 1, m)
            for t in range(steps):
                s, real = rows_of(tape) + ((place * count + c) * slots + t) * m, room[at.mask + t]
                for j in range(d):
                    room[at.products + j] = room[at.x + t * d + j] * room[at.q + j]
                product(s, room + (at.base + t * m), floats_of(wp), d, 1, m, d, room + at.products)
                for j in range(m):
                    s[j] = (s[j] + room[at.start + j]) * real
                    total[j] += s[j]
                    total[m + j] += s[j] * s[j]


@kernel(TILES, *map(floats, (5, 2, 2, 3)))
def _weigh(tiles: Any, tape: Any, space: Any, dice: Any, weights: Any) -> None:
    (_, count, slots, m, _), found, v = tape.shape, rows_of(space), floats_of(dice)
    for place in range(len(tiles)):
        first, steps = tiles[place, LANES], slots - tiles[place, LANES]
        for c in range(count):
            for t in range(steps):
                s, total = rows_of(tape) + ((place * count + c) * slots + t) * m, row(0)
                for j in range(m):
                    total += s[j] * (v[2 * m + j] + v[3 * m + j] * sigmoid(v[j] * s[j] + v[m + j]))
                found[t] = total
            store(found, tiles[place], floats_of(weights) + (c * slots + first), count * slots, 1, steps)


@kernel(TILES, *map(floats, (5, 4, 2, 2, 3)))
def _sum_back(tiles: Any, tape: Any, sums: Any, space: Any, dice: Any, dweights: Any) -> None:
    """Sum the gradients of `plain`, of `gated` and of n, and the last times n. All are 0 on padding."""
    (_, count, slots, m, _), given, v = tape.shape, rows_of(space), floats_of(dice)
    for place in range(len(tiles)):
        first, steps, total = tiles[place, LANES], slots - tiles[place, LANES], rows_of(sums) + place * 4 * m
        clear(total, 4 * m)
        for c in range(count):
            load(given, tiles[place], floats_of(dweights) + (c * slots + first), count * slots, 1, steps)
            for t in range(steps):
                s = rows_of(tape) + ((place * count + c) * slots + t) * m
                for j in range(m):
                    n, dplain = v[j] * s[j] + v[m + j], given[t] * s[j]
                    p = sigmoid(n)
                    dn = dplain * v[3 * m + j] * p * (1 - p)
                    total[j] += dplain
                    total[m + j] += dplain * p
                    total[2 * m + j] += dn
                    total[3 * m + j] += dn * n


@kernel(TILES, floats(5), *_INPUTS, *map(floats, (2, 3, 3, 3, 3, 1, 1)))
def _backward(
    tiles: Any,
    tape: Any,
    at: Parts,
    space: Any,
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
    (_, count, slots, m, _), d, room, v = tape.shape, x.shape[2], rows_of(space), floats_of(dice)
    for place in range(len(tiles)):
        tile = tiles[place]
        first, steps = tile[LANES], slots - tile[LANES]
        load(room + at.x, tile, floats_of(x) + first * d, slots * d, steps, d)
        load(room + at.mask, tile, floats_of(mask) + first, slots, 1, steps)
        clear(room + at.base, steps * m)
        clear(room + at.dx, steps * d)
        for c in range(count):
            load(room + at.q, tile, floats_of(q) + c * d, count * d, 1, d)
            load(room + at.weights, tile, floats_of(dweights) + (c * slots + first), count * slots, 1, steps)
            clear(room + at.start, m)
            clear(room + at.dq, d)
            for t in range(steps):
                s, ds = rows_of(tape) + ((place * count + c) * slots + t) * m, room + (at.ds + t * m)
                for j in range(m):
                    n, given = v[j] * s[j] + v[m + j], room[at.weights + t]
                    p = sigmoid(n)
                    dn = given * s[j] * v[3 * m + j] * p * (1 - p) - v[4 * m + j] - n * v[5 * m + j]
                    ds[j] = (given * (v[2 * m + j] + v[3 * m + j] * p) + v[j] * dn) * room[at.mask + t]
                    room[at.base + t * m + j] += ds[j]
                    room[at.start + j] += ds[j]
                project(room + at.dproduct, floats_of(wp), 1, d, d, m, ds, 1)
                for j in range(d):
                    room[at.products + t * d + j] = room[at.x + t * d + j] * room[at.q + j]
                    room[at.dx + t * d + j] += room[at.dproduct + j] * room[at.q + j]
                    room[at.dq + j] += room[at.dproduct + j] * room[at.x + t * d + j]
            add_outer(floats_of(dwp), m, d, room + at.ds, m, room + at.products, steps)
            store(room + at.dq, tile, floats_of(dq) + c * d, count * d, 1, d)
            store(room + at.start, tile, floats_of(dstart) + c * m, count * m, 1, m)
        add_outer(floats_of(dwx), m, d, room + at.base, m, room + at.x, steps)
        for t in range(steps):
            own = room + (at.dx + t * d)
            product(own, own, floats_of(wx), 1, d, d, m, room + (at.base + t * m))
        store(room + at.dx, tile, floats_of(dx) + first * d, slots * d, steps, d)
