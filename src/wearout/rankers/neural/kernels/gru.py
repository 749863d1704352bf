"""`recurrent.remember` on tiles. The backward pass runs the forward one again, to stay in cache."""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor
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
    FloatPointer,
    VectorPointer,
    add_scaled,
    clear,
    dot,
    floats_of,
    routine,
    sigmoid,
    splat,
    tanh,
    vectors_of,
)
from wearout.runtime.compiled import kernel
from wearout.runtime.threads import in_threads


class GruOffsets(NamedTuple):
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


def _allocate_workspace(slots: int, n: int, d: int, k: int) -> tuple[GruOffsets, np.ndarray]:
    each_step = (n, 3 * d, k, k, k * d, d, 4 * d, 3 * d, k, k)
    return allocate(GruOffsets._make([*((slots + 1) * size for size in each_step), k * d, k * d]))


class GruKernel(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, w: Tensor, u: Tensor, read: Tensor, write: Tensor, mask: Tensor, kept: int
    ) -> Tensor:
        """The states [B, C, kept, K, d] after the last `kept` slots."""
        (histories, slots, n), (_, count, _, k), d = x.shape, write.shape, u.shape[1]
        inputs = [as_array(tensor) for tensor in (x, w, u, read.expand(histories, slots, k), write)]
        shards, states = make_shards(mask), torch.zeros(histories, count, kept, k, d)
        in_threads(
            lambda tiles: _forward(tiles, *_allocate_workspace(slots, n, d, k), *inputs, states.numpy()),
            shards,
        )
        context.saved = shards, inputs, (slots, n, d, k)
        return states

    @staticmethod
    @once_differentiable
    def backward(context: Any, dstates: Tensor) -> tuple[Tensor | None, ...]:
        shards, inputs, sizes = context.saved
        x, w, u, read, write = inputs
        given, found = as_array(dstates), [np.zeros_like(part) for part in (x, read, write)]
        dw, du = sum_gradients(
            lambda tiles, *sums: _backward(
                tiles, *_allocate_workspace(*sizes), *inputs, given, *found, *sums
            ),
            shards,
            w,
            u,
        )
        dx, dread, dwrite = map(torch.from_numpy, found)
        return dx, dw, du, dread, dwrite, None, None


@routine
def _recurrence(at: GruOffsets, memory: VectorPointer, u: FloatPointer, d: int, k: int, steps: int) -> None:
    clear(memory + at.states, k * d)
    for t in range(steps):
        state, mixed = memory + (at.states + t * k * d), memory + (at.mixed + t * d)
        given, gates = memory + (at.projected + t * 3 * d), memory + (at.gates + t * 4 * d)
        clear(mixed, d)
        for i in range(k):
            add_scaled(mixed, memory[at.read + t * k + i], state + i * d, d)
        project(gates, u, d, 1, 3 * d, d, mixed, 1)
        for j in range(2 * d):
            gates[j] = sigmoid(given[j] + gates[j])
        for j in range(d):
            gates[d + j] = 1 - gates[d + j]
            gates[3 * d + j] = tanh(given[2 * d + j] + gates[j] * gates[2 * d + j])
        for i in range(k):
            weight, before, after = memory[at.write + t * k + i], state + i * d, state + (k + i) * d
            for j in range(d):
                after[j] = before[j] + weight * gates[d + j] * (gates[3 * d + j] - before[j])


@routine
def _step_back(at: GruOffsets, memory: VectorPointer, u: FloatPointer, d: int, k: int, t: int) -> None:
    """Take `dstate` back through step t. The step's gates give way to the gradient of U's product."""
    state, gates = memory + (at.states + t * k * d), memory + (at.gates + t * 4 * d)
    dstate, dgiven, dwrite = (
        memory + at.dstate,
        memory + (at.dprojected + t * 3 * d),
        memory + (at.dwrite + t * k),
    )
    clear(dwrite, k)
    for j in range(d):
        reset, update, proposal = gates[j], gates[d + j], gates[3 * d + j]
        dupdate = dproposal = splat(0)
        for i in range(k):
            gradient, change = dstate[i * d + j], proposal - state[i * d + j]
            weighted = memory[at.write + t * k + i] * gradient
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
    dmixed = memory + at.spare
    project(dmixed, u, 1, d, d, 3 * d, gates, 1)
    for i in range(k):
        add_scaled(dstate + i * d, memory[at.read + t * k + i], dmixed, d)
        memory[at.dread + t * k + i] += dot(dmixed, state + i * d, d)


_INPUTS = (TILES, numba.typeof(GruOffsets._make([0] * 12)), *map(float_array, (2, 3, 2, 2, 3, 4, 5)))


@kernel(*_INPUTS)
def _forward(
    tiles: Any, at: GruOffsets, workspace: Any, x: Any, w: Any, u: Any, read: Any, write: Any, states: Any
) -> None:
    (_, slots, n), (_, count, kept, k, d), memory = x.shape, states.shape, vectors_of(workspace)
    for tile in tiles:
        first, steps = tile[LANES], slots - tile[LANES]
        load(memory + at.x, tile, floats_of(x) + first * n, slots * n, steps, n)
        load(memory + at.read, tile, floats_of(read) + first * k, slots * k, steps, k)
        project(memory + at.projected, floats_of(w), n, 1, 3 * d, n, memory + at.x, steps)
        for c in range(count):
            load(
                memory + at.write,
                tile,
                floats_of(write) + (c * slots + first) * k,
                count * slots * k,
                steps,
                k,
            )
            _recurrence(at, memory, floats_of(u), d, k, steps)
            some, size = min(kept, steps), k * d
            target = floats_of(states) + ((c + 1) * kept - some) * size
            store(
                memory + (at.states + (steps + 1 - some) * size),
                tile,
                target,
                count * kept * size,
                some,
                size,
            )


@kernel(*_INPUTS, *map(float_array, (3, 3, 4, 1, 1)))
def _backward(
    tiles: Any,
    at: GruOffsets,
    workspace: Any,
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
    (_, slots, n), (_, count, kept, k, d), memory = x.shape, dstates.shape, vectors_of(workspace)
    for tile in tiles:
        first, steps, size = tile[LANES], slots - tile[LANES], k * d
        load(memory + at.x, tile, floats_of(x) + first * n, slots * n, steps, n)
        load(memory + at.read, tile, floats_of(read) + first * k, slots * k, steps, k)
        project(memory + at.projected, floats_of(w), n, 1, 3 * d, n, memory + at.x, steps)
        clear(memory + at.dprojected, steps * 3 * d)
        clear(memory + at.dread, steps * k)
        for c in range(count):
            own = (c * slots + first) * k
            load(memory + at.write, tile, floats_of(write) + own, count * slots * k, steps, k)
            _recurrence(at, memory, floats_of(u), d, k, steps)
            clear(memory + at.dstate, size)
            for back in range(steps):
                if back < kept:
                    source = floats_of(dstates) + ((c + 1) * kept - 1 - back) * size
                    load(memory + at.spare, tile, source, count * kept * size, 1, size)
                    add_scaled(memory + at.dstate, splat(1), memory + at.spare, size)
                _step_back(at, memory, floats_of(u), d, k, steps - 1 - back)
            add_weight_gradient(floats_of(du), 3 * d, d, memory + at.gates, 4 * d, memory + at.mixed, steps)
            store(memory + at.dwrite, tile, floats_of(dwrite) + own, count * slots * k, steps, k)
        add_weight_gradient(floats_of(dw), 3 * d, n, memory + at.dprojected, 3 * d, memory + at.x, steps)
        project(memory + at.x, floats_of(w), 1, n, n, 3 * d, memory + at.dprojected, steps)
        store(memory + at.x, tile, floats_of(dx) + first * n, slots * n, steps, n)
        store(memory + at.dread, tile, floats_of(dread) + first * k, slots * k, steps, k)
