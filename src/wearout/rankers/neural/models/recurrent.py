"""Recurrent layers. A bias is an input that is 1 on events, so padding leaves the state at zero."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from wearout.rankers.neural.kernels.batching import can_use_kernels
from wearout.rankers.neural.kernels.gru import GruKernel
from wearout.rankers.neural.kernels.lstm import TimeLstmKernel
from wearout.rankers.neural.models.layers import log_time
from wearout.rankers.neural.network import History

TIME_WIDTH = 8
"""Of the features that the time-aware LSTM makes of one span of time."""


def with_bias(x: Tensor, mask: Tensor) -> Tensor:
    """[B, L, n] -> [B, L, n + 1], zero on padding."""
    return pad(x, (0, 1), value=1.0) * mask[..., None]


@torch.jit.script_if_tracing  # A loop in the exported graph, so that it takes histories of any length.
def multi_channel_gru(projected: Tensor, u: Tensor, read: Tensor, write: Tensor, every: bool) -> Tensor:
    """A GRU with K channels of state. Its gates see their mix by `read`; `write` scales each one's update.

    W x [B, L, 3d], U [3d, d], read [B, L, K], write [B, C, L, K] -> the states [B, C, L or 1, K, d].
    """
    state = torch.zeros_like(write[:, :, 0, :, None] * u[0])
    states: list[Tensor] = []
    d = u.shape[1]
    for t in range(projected.shape[1]):
        given, own = projected[:, t, None], (read[:, t, None, :, None] * state).sum(2) @ u.t()
        gates = (given[:, :, : 2 * d] + own[:, :, : 2 * d]).sigmoid()
        proposal = (given[:, :, 2 * d :] + gates[:, :, :d] * own[:, :, 2 * d :]).tanh()
        update = write[:, :, t, :, None] * (1 - gates[:, :, None, d:])
        state = state + update * (proposal[:, :, None] - state)
        if every:
            states.append(state)
    return torch.stack(states, 2) if every else state[:, :, None]


@torch.jit.script_if_tracing
def time_lstm(projected: Tensor, u: Tensor) -> Tensor:
    """An LSTM in which one time gate scales the old cell and another the new input.

    W x [B, L, 6d] (proposal, input, forget, output, interval, span), U [4d, d] -> the outputs [B, L, d].
    """
    d = u.shape[1]
    times = projected[:, :, 4 * d :].sigmoid()
    cell = output = torch.zeros_like(projected[:, 0, :d])
    outputs: list[Tensor] = []
    for t in range(projected.shape[1]):
        total = projected[:, t, : 4 * d] + output @ u.t()
        gates, timed = total[:, d:].sigmoid(), times[:, t]
        cell = gates[:, d : 2 * d] * timed[:, :d] * cell + gates[:, :d] * timed[:, d:] * total[:, :d].tanh()
        output = gates[:, 2 * d :] * cell.tanh()
        outputs.append(output)
    return torch.stack(outputs, 1)


class Gru(nn.Module):
    def __init__(self, inputs: int, units: int):
        super().__init__()
        self.cell = nn.GRU(inputs + 1, units, bias=False, batch_first=True)

    def forward(self, x: Tensor, mask: Tensor, every: bool = True) -> Tensor:
        """x [B, L, n] -> the states [B, L, units], or only the last, [B, 1, units]."""
        if can_use_kernels(x):
            ones = x.new_ones(*mask.shape, 1)
            return self.multi_channel(x, mask, ones, ones[:, None], every).flatten(1, 3)
        states = self.cell(with_bias(x, mask))[0]
        return states if every else states[:, -1:]

    def multi_channel(
        self, x: Tensor, mask: Tensor, read: Tensor, write: Tensor, every: bool = False
    ) -> Tensor:
        """See `multi_channel_gru`."""
        inputs, (w, u) = with_bias(x, mask), self.cell.parameters()
        if can_use_kernels(x):
            return GruKernel.apply(inputs, w, u, read, write, mask, x.shape[1] if every else 1)
        return multi_channel_gru(inputs @ w.T, u, read, write, every)


class TimeLstm(nn.Module):
    """SLi-Rec's LSTM. It knows an event's interval since the one before, and its span until now."""

    links: Tensor

    def __init__(self, width: int):
        super().__init__()
        self.interval, self.span = nn.Linear(1, TIME_WIDTH), nn.Linear(1, TIME_WIDTH)
        self.w = nn.Linear(width + 2 * TIME_WIDTH + 1, 6 * width, bias=False)
        self.u = nn.Linear(width, 4 * width, bias=False)
        # Each time feature reaches its own gate and the output gate, and nothing else.
        links = torch.ones(6, width, self.w.in_features)
        links[[0, 1, 2, 5], :, width : width + TIME_WIDTH] = 0
        links[[0, 1, 2, 4], :, width + TIME_WIDTH : -1] = 0
        self.register_buffer("links", links.flatten(0, 1), persistent=False)
        # Two gates in a row at one half would forget three quarters of the cell at every step.
        self.w.weight.data.view(6, width, -1)[[2, 4, 5], :, -1] += 2

    def forward(self, x: Tensor, history: History) -> Tensor:
        """x [B, L, d] -> the outputs [B, L, d]."""
        age = history.age
        interval = (torch.cat((age[:, :1], age[:, :-1]), 1) - age).clamp(min=0)
        times = self.interval(log_time(interval)[..., None]), self.span(log_time(age)[..., None])
        inputs = with_bias(torch.cat((x, torch.cat(times, 2).tanh()), 2), history.mask)
        w = self.w.weight * self.links
        if can_use_kernels(x):
            return TimeLstmKernel.apply(inputs, w, self.u.weight, history.mask)
        return time_lstm(inputs @ w.T, self.u.weight)
