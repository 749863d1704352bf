"""Adam, with embeddings updated only in the rows that a step touched."""

import numba
import numpy as np
import torch
from torch import Tensor

from wearout.rankers.neural.network import Network
from wearout.runtime.compiled import kernel, prefetch

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_MAX_NORM = 5.0
"""The dense gradient is clipped to this length, against the rare spikes of recurrent networks."""


class NetworkOptimizer:
    def __init__(self, network: Network):
        self.rate, self.l2 = network.settings.learning_rate, network.settings.l2
        self.tables = [table for table in network.embeddings.parameters() if table.numel()]
        sparse = set(network.embeddings.parameters())
        self.dense = [p for p in network.parameters() if p not in sparse and p.requires_grad]
        self.sizes = [p.numel() for p in self.dense]
        self.state = {
            "steps": torch.zeros((), dtype=torch.int64),
            "dense": self.dense[0].new_zeros(2, sum(self.sizes)),
        }
        """All that a checkpoint must keep. Each table has its two moments side by side: [rows, 2, width]."""
        for number, table in enumerate(self.tables):
            self.state[f"table{number}"] = table.new_zeros(len(table), 2, table.shape[1])
        self._slots = np.full(max(len(table) for table in self.tables), -1, np.int32)

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, and clear them."""
        steps = int(self.state["steps"].add_(1))
        rate = self.rate * (1 - _BETA2**steps) ** 0.5 / (1 - _BETA1**steps)
        gradient = torch.cat(
            [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in self.dense]
        )
        gradient *= (_MAX_NORM / gradient.norm()).clamp(max=1)
        gradient.add_(torch.cat([p.flatten() for p in self.dense]), alpha=self.l2)
        changes = _change(gradient, *self.state["dense"]).split(self.sizes)
        for parameter, change in zip(self.dense, changes, strict=True):
            parameter.sub_(change.view_as(parameter), alpha=rate)
            parameter.grad = None
        for number, table in enumerate(self.tables):
            if table.grad is not None:
                self._update_table(table, table.grad, self.state[f"table{number}"], rate)
                table.grad = None

    def _update_table(self, table: Tensor, gradient: Tensor, moments: Tensor, rate: float) -> None:
        if table.device.type != "cpu":
            update_rows(table, gradient, moments, rate, self.l2)
            return
        rows, values = gradient._indices()[0].contiguous().numpy(), gradient._values().contiguous().numpy()
        _update_rows(table.detach().numpy(), rows, values, moments.numpy(), self._slots, rate, self.l2)


def _change(gradient: Tensor, mean: Tensor, square: Tensor) -> Tensor:
    mean.lerp_(gradient, 1 - _BETA1)
    square.lerp_(gradient * gradient, 1 - _BETA2)
    return mean / square.sqrt().add_(_EPSILON)


def update_rows(table: Tensor, gradient: Tensor, moments: Tensor, rate: float, l2: float) -> None:
    """One step for the rows of a sparse gradient, on any device."""
    gradient = gradient.coalesce()
    rows = gradient.indices()[0]
    touched = moments[rows]
    table[rows] -= rate * _change(gradient.values() + l2 * table[rows], touched[:, 0], touched[:, 1])
    moments[rows] = touched


@kernel(
    *(numba.float32[:, ::1], numba.int64[::1], numba.float32[:, ::1], numba.float32[:, :, ::1]),
    *(numba.int32[::1], numba.float32, numba.float32),
    fastmath=True,
)
def _update_rows(
    table: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    moments: np.ndarray,
    slots: np.ndarray,
    rate: float,
    l2: float,
) -> None:
    """`update_rows` without the sort: a row's values are summed into the first of them. `slots` is all -1."""
    width = table.shape[1]
    for place in range(len(rows)):
        first = slots[rows[place]]
        if first < 0:
            slots[rows[place]] = place
        else:
            for j in range(width):
                values[first, j] += values[place, j]
    for place in range(len(rows)):
        row, soon = rows[place], rows[min(place + 8, len(rows) - 1)]
        for j in range(0, width, 16):
            prefetch(table, soon * width + j)
            prefetch(moments, 2 * soon * width + j)
            prefetch(moments, (2 * soon + 1) * width + j)
        if slots[row] == place:
            slots[row] = -1
            for j in range(width):
                gradient = values[place, j] + l2 * table[row, j]
                mean = moments[row, 0, j] + np.float32(1 - _BETA1) * (gradient - moments[row, 0, j])
                square = moments[row, 1, j] + np.float32(1 - _BETA2) * (
                    gradient * gradient - moments[row, 1, j]
                )
                moments[row, 0, j], moments[row, 1, j] = mean, square
                table[row, j] -= rate * mean / (np.sqrt(square) + np.float32(_EPSILON))
