"""Recurrent layers over histories that are padded in front: a GRU and SLi-Rec's time-aware LSTM.

These layers have no bias parameters. `with_bias` appends an input that is 1 on events and 0 on padding, so
that a zero state stays zero until the first event.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from wearout.rankers.neural.models.layers import log_time
from wearout.rankers.neural.network import History

TIME_WIDTH = 8
"""How many features the time-aware LSTM derives from one duration."""

Cell = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""One step for N histories: (state [N, ...], W x [N, n], U, gates [N, ...]) -> the next state.

It must compile with TorchScript, and leave the initial state unchanged on padding.
"""


def with_bias(x: Tensor, mask: Tensor) -> Tensor:
    """Append a constant input: [B, L, n] -> [B, L, n + 1], zero on padding."""
    return pad(x, (0, 1), value=1.0) * mask[..., None]


def scan(
    cell: Cell, initial: Tensor, x: Tensor, w: Tensor, u: Tensor, gates: Tensor, mask: Tensor, every: bool
) -> Tensor:
    """Run a recurrent cell over each history, from its oldest event to its newest.

    Args:
        cell: The function that makes one step.
        initial: The states [B, ...] before the first event. They must be zero if `every` is true.
        x: The inputs [B, L, n].
        w: The input weights.
        u: The recurrent weights.
        gates: Further inputs [B, L, ...] of the cell, which do not depend on its state.
        mask: [B, L], false on padding.
        every: Whether to return the state after every slot, or only after the last.

    Returns:
        The states [B, L or 1, ...].
    """
    if torch.jit.is_tracing():
        return _scripted_loop(cell)(initial, x @ w.T, u, gates, every)

    # To skip the padding, sort the histories longest first. At each slot, those that have begun are then the
    # first `counts[slot]`, and the others join the batch when their first event comes.
    order = mask.sum(1).argsort(descending=True, stable=True)
    begun = mask[order].T
    counts = begun.sum(1).tolist()
    slot, rank = begun.nonzero(as_tuple=True)
    events = order[rank] * mask.shape[1] + slot
    step_inputs = (x.flatten(0, 1).index_select(0, events) @ w.T).split(counts)
    step_gates = gates.flatten(0, 1).index_select(0, events).split(counts)
    *joining, without_events = initial.index_select(0, order).split(np.diff([0, *counts, len(mask)]).tolist())

    state, states = initial[:0], []
    for joined, projected, gate in zip(joining, step_inputs, step_gates, strict=True):
        state = cell(torch.cat((state, joined)), projected, u, gate)
        states.append(state)
    if not every:
        return torch.cat((state, without_events)).index_select(0, order.argsort())[:, None]
    padded = state.new_zeros(mask.numel(), *state.shape[1:])
    return padded.index_copy_(0, events, torch.cat(states)).unflatten(0, mask.shape)


@cache
def _scripted_loop(cell: Cell) -> Callable[..., Tensor]:
    """The loop of `scan` for ONNX export. Tracing would unroll it to a fixed length; TorchScript does not."""

    def loop(state: Tensor, projected: Tensor, u: Tensor, gates: Tensor, every: bool) -> Tensor:
        states: list[Tensor] = []
        for t in range(projected.shape[1]):
            state = cell(state, projected[:, t], u, gates[:, t])
            if every:
                states.append(state)
        return torch.stack(states, 1) if every else state[:, None]

    return torch.jit.script(loop)


def gru_gates(projected: Tensor, recurrent: Tensor) -> tuple[Tensor, Tensor]:
    """The update gate and the proposed state [N, C, d] of `nn.GRU`, from W x [N, 3d] and U h [N, C, 3d]."""
    x_reset, x_keep, x_proposal = projected[:, None].chunk(3, 2)
    h_reset, h_keep, h_proposal = recurrent.chunk(3, 2)
    proposal = (x_proposal + (x_reset + h_reset).sigmoid() * h_proposal).tanh()
    return 1 - (x_keep + h_keep).sigmoid(), proposal


def gru_cell(state: Tensor, projected: Tensor, u: Tensor, scales: Tensor) -> Tensor:
    """A GRU step for C states [N, C, d] of each history. `scales` [N, C] multiply their update gates."""
    update, proposal = gru_gates(projected, state @ u.t())
    return state + scales[:, :, None] * update * (proposal - state)


def time_lstm_cell(state: Tensor, projected: Tensor, u: Tensor, time_gates: Tensor) -> Tensor:
    """An LSTM step in which one time gate scales the old cell and another the new input.

    `state` [N, 2d] is the output followed by the cell, and `time_gates` [N, 2d] the two gates.
    """
    output, cell = state.chunk(2, 1)
    interval_gate, age_gate = time_gates.chunk(2, 1)
    proposal, input_gate, forget_gate, output_gate = (projected + output @ u.t()).chunk(4, 1)
    cell = forget_gate.sigmoid() * interval_gate * cell + input_gate.sigmoid() * age_gate * proposal.tanh()
    return torch.cat((output_gate.sigmoid() * cell.tanh(), cell), 1)


class Gru(nn.Module):
    """A GRU that ignores padding."""

    def __init__(self, inputs: int, units: int):
        super().__init__()
        self.gru = nn.GRU(inputs + 1, units, bias=False, batch_first=True)

    def forward(self, x: Tensor, mask: Tensor, every: bool = True) -> Tensor:
        """x [B, L, n] -> the state after every slot, [B, L, units], or after the last, [B, 1, units]."""
        if x.is_cpu and not torch.jit.is_tracing():
            initial = x.new_zeros(len(x), 1, self.gru.hidden_size)
            return self.run(gru_cell, initial, x, mask[..., None].float(), mask, every)[:, :, 0]
        states = self.gru(with_bias(x, mask))[0]  # ONNX Runtime and cuDNN have a fused GRU.
        return states if every else states[:, -1:]

    def run(
        self, cell: Cell, initial: Tensor, x: Tensor, gates: Tensor, mask: Tensor, every: bool = False
    ) -> Tensor:
        """Run `cell`, a variant of the GRU step, with this layer's weights. See `scan`."""
        w, u = self.gru.parameters()
        return scan(cell, initial, with_bias(x, mask), w, u, gates, mask, every)


class TimeLstm(nn.Module):
    """SLi-Rec's LSTM, which also reads each event's interval since the previous event, and its age."""

    connections: Tensor

    def __init__(self, width: int):
        super().__init__()
        self.width = width
        self.interval, self.age = nn.Linear(1, TIME_WIDTH), nn.Linear(1, TIME_WIDTH)
        # The rows of W: the proposal, then the input, forget, output, interval and age gates.
        self.w = nn.Linear(width + 2 * TIME_WIDTH + 1, 6 * width, bias=False)
        self.u = nn.Linear(width, 4 * width, bias=False)
        # Each duration's features reach its own gate and the output gate, and nothing else.
        connections = torch.ones(6, width, self.w.in_features)
        connections[[0, 1, 2, 5], :, width : width + TIME_WIDTH] = 0
        connections[[0, 1, 2, 4], :, width + TIME_WIDTH : -1] = 0
        self.register_buffer("connections", connections.flatten(0, 1), persistent=False)
        # Start the forget and time gates open. At one half each, a step would erase 75% of the cell.
        self.w.weight.data.view(6, width, -1)[[2, 4, 5], :, -1] += 2

    def forward(self, x: Tensor, history: History) -> Tensor:
        """x [B, L, d] -> the outputs [B, L, d]."""
        age, d = history.age, self.width
        interval = (torch.cat((age[:, :1], age[:, :-1]), 1) - age).clamp(min=0)
        times = self.interval(log_time(interval)[..., None]), self.age(log_time(age)[..., None])
        inputs = with_bias(torch.cat((x, torch.cat(times, 2).tanh()), 2), history.mask)
        w, w_time = (self.w.weight * self.connections).split([4 * d, 2 * d])
        time_gates = (inputs @ w_time.T).sigmoid()
        initial = torch.zeros_like(time_gates[:, 0])
        states = scan(time_lstm_cell, initial, inputs, w, self.u.weight, time_gates, history.mask, every=True)
        return states[:, :, :d]
