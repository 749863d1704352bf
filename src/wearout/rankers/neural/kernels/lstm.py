"""`recurrent.timed_outputs` on tiles. The backward pass runs the forward one again."""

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
    clear,
    floats_of,
    product,
    routine,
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
    gates: int
    """For each step: proposal, input, forget, output, interval and span."""
    cells: int
    outputs: int
    doutputs: int
    dcell: int


def _room(slots: int, n: int, d: int) -> tuple[Parts, np.ndarray]:
    return lay_out(Parts._make([*((slots + 1) * size for size in (n, 6 * d, d, d, d)), d]))


class TimedOutputs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, w: Tensor, u: Tensor, mask: Tensor) -> Tensor:
        inputs, shares, sizes = [array(x), array(w), array(u)], deal(mask), (*x.shape[1:], u.shape[1])
        outputs = torch.zeros(*mask.shape, u.shape[1])
        in_threads(lambda tiles: _forward(tiles, *_room(*sizes), *inputs, outputs.numpy()), shares)
        context.kept = shares, inputs, sizes
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, doutputs: Tensor) -> tuple[Tensor | None, ...]:
        shares, (x, w, u), sizes = context.kept
        given, dx = array(doutputs), np.zeros_like(x)
        dw, du = sum_gradients(
            lambda tiles, *sums: _backward(tiles, *_room(*sizes), x, w, u, given, dx, *sums), shares, w, u
        )
        return torch.from_numpy(dx), dw, du, None


@routine
def _run(at: Parts, room: Rows, w: Floats, u: Floats, n: int, d: int, steps: int) -> None:
    clear(room + at.cells, d)
    clear(room + at.outputs, d)
    for t in range(steps):
        gates, cell, output = (
            room + (at.gates + t * 6 * d),
            room + (at.cells + t * d),
            room + (at.outputs + t * d),
        )
        project(gates, w, n, 1, 6 * d, n, room + (at.x + t * n), 1)
        product(gates, gates, u, d, 1, 4 * d, d, output)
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
def _step_back(at: Parts, room: Rows, u: Floats, d: int, t: int) -> None:
    """The step's gates give way to the gradients of what they were squashed from."""
    gates, cell = room + (at.gates + t * 6 * d), room + (at.cells + t * d)
    doutput, dcell = room + (at.doutputs + t * d), room + at.dcell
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
    product(doutput, doutput, u, 1, d, d, 4 * d, gates)


_INPUTS = (TILES, numba.typeof(Parts._make([0] * 6)), *map(floats, (2, 3, 2, 2, 3)))


@kernel(*_INPUTS)
def _forward(tiles: Any, at: Parts, space: Any, x: Any, w: Any, u: Any, outputs: Any) -> None:
    (_, slots, n), d, room = x.shape, u.shape[1], rows_of(space)
    for tile in tiles:
        first, steps = tile[LANES], slots - tile[LANES]
        load(room + at.x, tile, floats_of(x) + first * n, slots * n, steps, n)
        _run(at, room, floats_of(w), floats_of(u), n, d, steps)
        store(room + (at.outputs + d), tile, floats_of(outputs) + first * d, slots * d, steps, d)


@kernel(*_INPUTS, *map(floats, (3, 1, 1)))
def _backward(
    tiles: Any, at: Parts, space: Any, x: Any, w: Any, u: Any, doutputs: Any, dx: Any, dw: Any, du: Any
) -> None:
    (_, slots, n), d, room = x.shape, u.shape[1], rows_of(space)
    for tile in tiles:
        first, steps = tile[LANES], slots - tile[LANES]
        load(room + at.x, tile, floats_of(x) + first * n, slots * n, steps, n)
        _run(at, room, floats_of(w), floats_of(u), n, d, steps)
        clear(room + at.doutputs, d)
        clear(room + at.dcell, d)
        load(room + (at.doutputs + d), tile, floats_of(doutputs) + first * d, slots * d, steps, d)
        for back in range(steps):
            _step_back(at, room, floats_of(u), d, steps - 1 - back)
        add_outer(floats_of(du), 4 * d, d, room + at.gates, 6 * d, room + at.outputs, steps)
        add_outer(floats_of(dw), 6 * d, n, room + at.gates, 6 * d, room + at.x, steps)
        project(room + at.x, floats_of(w), 1, n, n, 6 * d, room + at.gates, steps)
        store(room + at.x, tile, floats_of(dx) + first * n, slots * n, steps, n)
