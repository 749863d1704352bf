"""`recurrent.remember` on tiles. The backward pass runs the forward one again, to stay in cache."""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from wearout.rankers.neural.kernels.simd import (
    LANES,
    Floats,
    Rows,
    add_scaled,
    clear,
    dot,
    floats_of,
    routine,
    row,
    rows_of,
    sigmoid,
    tanh,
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
    projected: int
    read: int
    write: int
    states: int
    mixed: int
    """The channels as they are read."""
    gates: int
    """For each step: reset, update, the proposal's recurrent part, and the proposal."""
    dprojected: int
    dread: int
    dwrite: int
    dstate: int
    spare: int


def _room(slots: int, n: int, d: int, k: int) -> tuple[Parts, np.ndarray]:
    each_step = (n, 3 * d, k, k, k * d, d, 4 * d, 3 * d, k, k)
    return lay_out(Parts._make([*((slots + 1) * size for size in each_step), k * d, k * d]))


class Remember(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, w: Tensor, u: Tensor, read: Tensor, write: Tensor, mask: Tensor, kept: int
    ) -> Tensor:
        """The states [B, C, kept, K, d] after the last `kept` slots."""
        (histories, slots, n), (_, count, _, k), d = x.shape, write.shape, u.shape[1]
        inputs = [array(tensor) for tensor in (x, w, u, read.expand(histories, slots, k), write)]
        shares, states = deal(mask), torch.zeros(histories, count, kept, k, d)
        in_threads(lambda tiles: _forward(tiles, *_room(slots, n, d, k), *inputs, states.numpy()), shares)
        context.kept = shares, inputs, (slots, n, d, k)
        return states

    @staticmethod
    @once_differentiable
    def backward(context: Any, dstates: Tensor) -> tuple[Tensor | None, ...]:
        shares, inputs, sizes = context.kept
        x, w, u, read, write = inputs
        given, found = array(dstates), [np.zeros_like(part) for part in (x, read, write)]
        dw, du = sum_gradients(
            lambda tiles, *sums: _backward(tiles, *_room(*sizes), *inputs, given, *found, *sums), shares, w, u
        )
        dx, dread, dwrite = map(torch.from_numpy, found)
        return dx, dw, du, dread, dwrite, None, None


@routine
def _run(at: Parts, room: Rows, u: Floats, d: int, k: int, steps: int) -> None:
    clear(room + at.states, k * d)
    for t in range(steps):
        state, mixed = room + (at.states + t * k * d), room + (at.mixed + t * d)
        given, gates = room + (at.projected + t * 3 * d), room + (at.gates + t * 4 * d)
        clear(mixed, d)
        for i in range(k):
            add_scaled(mixed, room[at.read + t * k + i], state + i * d, d)
        project(gates, u, d, 1, 3 * d, d, mixed, 1)
        for j in range(2 * d):
            gates[j] = sigmoid(given[j] + gates[j])
        for j in range(d):
            gates[d + j] = 1 - gates[d + j]
            gates[3 * d + j] = tanh(given[2 * d + j] + gates[j] * gates[2 * d + j])
        for i in range(k):
            weight, before, after = room[at.write + t * k + i], state + i * d, state + (k + i) * d
            for j in range(d):
                after[j] = before[j] + weight * gates[d + j] * (gates[3 * d + j] - before[j])


@routine
def _step_back(at: Parts, room: Rows, u: Floats, d: int, k: int, t: int) -> None:
    """Take `dstate` back through step t. The step's gates give way to the gradient of U's product."""
    state, gates = room + (at.states + t * k * d), room + (at.gates + t * 4 * d)
    dstate, dgiven, dwrite = room + at.dstate, room + (at.dprojected + t * 3 * d), room + (at.dwrite + t * k)
    clear(dwrite, k)
    for j in range(d):
        reset, update, proposal = gates[j], gates[d + j], gates[3 * d + j]
        dupdate = dproposal = row(0)
        for i in range(k):
            gradient, change = dstate[i * d + j], proposal - state[i * d + j]
            weighted = room[at.write + t * k + i] * gradient
            dwrite[i] += gradient * update * change
            dupdate += weighted * change
            dproposal += weighted * update
            dstate[i * d + j] = gradient - weighted * update
        dproposal *= 1 - proposal * proposal
        gates[j] = dproposal * gates[2 * d + j] * reset * (1 - reset)
        gates[d + j] = dupdate * update * (update - 1)
        gates[2 * d + j] = dproposal * reset
        dgiven[j] += gates[j]
        dgiven[d + j] += gates[d + j]
        dgiven[2 * d + j] += dproposal
    dmixed = room + at.spare
    project(dmixed, u, 1, d, d, 3 * d, gates, 1)
    for i in range(k):
        add_scaled(dstate + i * d, room[at.read + t * k + i], dmixed, d)
        room[at.dread + t * k + i] += dot(dmixed, state + i * d, d)


_INPUTS = (TILES, numba.typeof(Parts._make([0] * 12)), *map(floats, (2, 3, 2, 2, 3, 4, 5)))


@kernel(*_INPUTS)
def _forward(
    tiles: Any, at: Parts, space: Any, x: Any, w: Any, u: Any, read: Any, write: Any, states: Any
) -> None:
    (_, slots, n), (_, count, kept, k, d), room = x.shape, states.shape, rows_of(space)
    for tile in tiles:
        first, steps = tile[LANES], slots - tile[LANES]
        load(room + at.x, tile, floats_of(x) + first * n, slots * n, steps, n)
        load(room + at.read, tile, floats_of(read) + first * k, slots * k, steps, k)
        project(room + at.projected, floats_of(w), n, 1, 3 * d, n, room + at.x, steps)
        for c in range(count):
            load(
                room + at.write, tile, floats_of(write) + (c * slots + first) * k, count * slots * k, steps, k
            )
            _run(at, room, floats_of(u), d, k, steps)
            some, size = min(kept, steps), k * d
            target = floats_of(states) + ((c + 1) * kept - some) * size
            store(
                room + (at.states + (steps + 1 - some) * size), tile, target, count * kept * size, some, size
            )


@kernel(*_INPUTS, *map(floats, (3, 3, 4, 1, 1)))
def _backward(
    tiles: Any,
    at: Parts,
    space: Any,
    x: Any,
    w: Any,
    u: Any,
    read: Any,
    write: Any,
    dstates: Any,
    dx: Any,
    dread: Any,
    dwrite: Any,
    dw: Any,
    du: Any,
) -> None:
    (_, slots, n), (_, count, kept, k, d), room = x.shape, dstates.shape, rows_of(space)
    for tile in tiles:
        first, steps, size = tile[LANES], slots - tile[LANES], k * d
        load(room + at.x, tile, floats_of(x) + first * n, slots * n, steps, n)
        load(room + at.read, tile, floats_of(read) + first * k, slots * k, steps, k)
        project(room + at.projected, floats_of(w), n, 1, 3 * d, n, room + at.x, steps)
        clear(room + at.dprojected, steps * 3 * d)
        clear(room + at.dread, steps * k)
        for c in range(count):
            own = (c * slots + first) * k
            load(room + at.write, tile, floats_of(write) + own, count * slots * k, steps, k)
            _run(at, room, floats_of(u), d, k, steps)
            clear(room + at.dstate, size)
            for back in range(steps):
                if back < kept:
                    source = floats_of(dstates) + ((c + 1) * kept - 1 - back) * size
                    load(room + at.spare, tile, source, count * kept * size, 1, size)
                    add_scaled(room + at.dstate, row(1), room + at.spare, size)
                _step_back(at, room, floats_of(u), d, k, steps - 1 - back)
            add_outer(floats_of(du), 3 * d, d, room + at.gates, 4 * d, room + at.mixed, steps)
            store(room + at.dwrite, tile, floats_of(dwrite) + own, count * slots * k, steps, k)
        add_outer(floats_of(dw), 3 * d, n, room + at.dprojected, 3 * d, room + at.x, steps)
        project(room + at.x, floats_of(w), 1, n, n, 3 * d, room + at.dprojected, steps)
        store(room + at.x, tile, floats_of(dx) + first * n, slots * n, steps, n)
        store(room + at.dread, tile, floats_of(dread) + first * k, slots * k, steps, k)
