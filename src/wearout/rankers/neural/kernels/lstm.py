"""`recurrent.timed_outputs` on tiles. The backward pass runs the forward one again."""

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
    clear,
    floats_of,
    matvec,
    routine,
    sigmoid,
    tanh,
    vectors_of,
)
from wearout.runtime.compiled import kernel
from wearout.runtime.threads import in_threads


class LstmOffsets(NamedTuple):
    """Of a tile's room. A leading d marks a gradient."""

    x: int
    gates: int
    """For each step: proposal, input, forget, output, interval and span."""
    cells: int
    outputs: int
    doutputs: int
    dcell: int


def _allocate_workspace(slots: int, n: int, d: int) -> tuple[LstmOffsets, np.ndarray]:
    return allocate(LstmOffsets._make([*((slots + 1) * size for size in (n, 6 * d, d, d, d)), d]))


class TimeLstmKernel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, w: Tensor, u: Tensor, mask: Tensor) -> Tensor:
        inputs, shards, sizes = (
            [as_array(x), as_array(w), as_array(u)],
            make_shards(mask),
            (*x.shape[1:], u.shape[1]),
        )
        outputs = torch.zeros(*mask.shape, u.shape[1])
        in_threads(
            lambda tiles: _forward(tiles, *_allocate_workspace(*sizes), *inputs, outputs.numpy()), shards
        )
        context.saved = shards, inputs, sizes
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, doutputs: Tensor) -> tuple[Tensor | None, ...]:
        shards, (x, w, u), sizes = context.saved
        given, dx = as_array(doutputs), np.zeros_like(x)
        dw, du = sum_gradients(
            lambda tiles, *sums: _backward(tiles, *_allocate_workspace(*sizes), x, w, u, given, dx, *sums),
            shards,
            w,
            u,
        )
        return torch.from_numpy(dx), dw, du, None


@routine
def _recurrence(
    at: LstmOffsets, memory: VectorPointer, w: FloatPointer, u: FloatPointer, n: int, d: int, steps: int
) -> None:
    clear(memory + at.cells, d)
    clear(memory + at.outputs, d)
    for t in range(steps):
        gates, cell, output = (
            memory + (at.gates + t * 6 * d),
            memory + (at.cells + t * d),
            memory + (at.outputs + t * d),
        )
        project(gates, w, n, 1, 6 * d, n, memory + (at.x + t * n), 1)
        matvec(gates, gates, u, d, 1, 4 * d, d, output)
        for j in range(d, 6 * d):
            gates[j] = sigmoid(gates[j])
        for j in range(d):
            gates[j] = tanh(gates[j])
            cell[d + j] = (
                gates[2 * d + j] * gates[4 * d + j] * cell[j] + gates[d + j] * gates[5 * d + j] * gates[j]
            )
        for j in range(d):
            output[d + j] = gates[3 * d + j] * tanh(cell[d + j])


@routine
def _step_back(at: LstmOffsets, memory: VectorPointer, u: FloatPointer, d: int, t: int) -> None:
    """The step's gates give way to the gradients of what they were squashed from."""
    gates, cell = memory + (at.gates + t * 6 * d), memory + (at.cells + t * d)
    doutput, dcell = memory + (at.doutputs + t * d), memory + at.dcell
    for j in range(d):
        proposal, enter, forget, out = gates[j], gates[d + j], gates[2 * d + j], gates[3 * d + j]
        interval, span, squashed = gates[4 * d + j], gates[5 * d + j], tanh(cell[d + j])
        gradient = dcell[j] + doutput[d + j] * out * (1 - squashed * squashed)
        dcell[j], added = gradient * forget * interval, gradient * enter * span
        gates[j] = added * (1 - proposal * proposal)
        gates[d + j], gates[5 * d + j] = added * proposal * (1 - enter), added * proposal * (1 - span)
        gates[2 * d + j], gates[4 * d + j] = (
            dcell[j] * cell[j] * (1 - forget),
            dcell[j] * cell[j] * (1 - interval),
        )
        gates[3 * d + j] = doutput[d + j] * squashed * out * (1 - out)
    matvec(doutput, doutput, u, 1, d, d, 4 * d, gates)


_INPUTS = (TILES, numba.typeof(LstmOffsets._make([0] * 6)), *map(float_array, (2, 3, 2, 2, 3)))


@kernel(*_INPUTS)
def _forward(tiles: Any, at: LstmOffsets, workspace: Any, x: Any, w: Any, u: Any, outputs: Any) -> None:
    (_, slots, n), d, memory = x.shape, u.shape[1], vectors_of(workspace)
    for tile in tiles:
        first, steps = tile[LANES], slots - tile[LANES]
        load(memory + at.x, tile, floats_of(x) + first * n, slots * n, steps, n)
        _recurrence(at, memory, floats_of(w), floats_of(u), n, d, steps)
        store(memory + (at.outputs + d), tile, floats_of(outputs) + first * d, slots * d, steps, d)


@kernel(*_INPUTS, *map(float_array, (3, 1, 1)))
def _backward(
    tiles: Any,
    at: LstmOffsets,
    workspace: Any,
    x: Any,
    w: Any,
    u: Any,
    doutputs: Any,
    dx: Any,
    dw: Any,
    du: Any,
) -> None:
    (_, slots, n), d, memory = x.shape, u.shape[1], vectors_of(workspace)
    for tile in tiles:
        first, steps = tile[LANES], slots - tile[LANES]
        load(memory + at.x, tile, floats_of(x) + first * n, slots * n, steps, n)
        _recurrence(at, memory, floats_of(w), floats_of(u), n, d, steps)
        clear(memory + at.doutputs, d)
        clear(memory + at.dcell, d)
        load(memory + (at.doutputs + d), tile, floats_of(doutputs) + first * d, slots * d, steps, d)
        for back in range(steps):
            _step_back(at, memory, floats_of(u), d, steps - 1 - back)
        add_weight_gradient(floats_of(du), 4 * d, d, memory + at.gates, 6 * d, memory + at.outputs, steps)
        add_weight_gradient(floats_of(dw), 6 * d, n, memory + at.gates, 6 * d, memory + at.x, steps)
        project(memory + at.x, floats_of(w), 1, n, n, 6 * d, memory + at.gates, steps)
        store(memory + at.x, tile, floats_of(dx) + first * n, slots * n, steps, n)
