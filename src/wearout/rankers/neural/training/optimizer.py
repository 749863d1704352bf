"""Adam for networks: PyTorch's for the layers, and a lazy one for the embedding rows that a step touched."""

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim.adam import adam

from wearout.rankers.neural.network import Network
from wearout.runtime.compiled import kernel, prefetch

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_MAX_NORM = 5.0
"""The layers' gradient is clipped to this norm, against the rare spikes of recurrent networks."""


class NetworkOptimizer:
    """Adam with L2, whose step takes the same time however large the embedding tables are.

    It calls PyTorch's functional Adam, because creating a `torch.optim.Adam` imports the whole compiler,
    which takes over a second. `torch.optim.SparseAdam` has no L2, and is ten times as slow as `_update_rows`.
    """

    def __init__(self, network: Network):
        self.rate, self.l2 = network.settings.learning_rate, network.settings.l2
        self.tables = [table for table in network.embeddings.parameters() if table.numel()]
        embeddings = set(network.embeddings.parameters())
        self.dense = [p for p in network.parameters() if p not in embeddings and p.requires_grad]
        self._steps = torch.zeros((), dtype=torch.int64)
        self._means = [torch.zeros_like(p) for p in self.dense]
        self._squares = [torch.zeros_like(p) for p in self.dense]
        # A row's two moments lie side by side, [rows, 2, width], so that they are fetched together.
        self._table_moments = [table.new_zeros(len(table), 2, table.shape[1]) for table in self.tables]
        self._first_seen = np.full(max(len(table) for table in self.tables), -1, np.int32)

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return int(self._steps)

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint must keep. Writing into them restores the optimizer."""
        tensors = (self._steps, *self._means, *self._squares, *self._table_moments)
        return {str(number): tensor for number, tensor in enumerate(tensors)}

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, and clear them."""
        clip_grad_norm_(self.dense, _MAX_NORM, foreach=True)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.dense]
        self._adam(list(self.dense), gradients, self._means, self._squares)
        for table, moments in zip(self.tables, self._table_moments, strict=True):
            if table.grad is not None:
                update = self._update_table_on_cpu if table.is_cpu else self._update_table
                update(table, table.grad, moments)
        for parameter in (*self.dense, *self.tables):
            parameter.grad = None
        self._steps += 1

    def _adam(
        self, weights: list[Tensor], gradients: list[Tensor], means: list[Tensor], squares: list[Tensor]
    ) -> None:
        """Update the weights and both moments in place."""
        steps = list(torch.full((len(weights),), float(self.steps), device=weights[0].device))
        adam(
            weights, gradients, means, squares, [], steps,
            fused=True, lr=self.rate, beta1=_BETA1, beta2=_BETA2, eps=_EPSILON, weight_decay=self.l2,
            amsgrad=False, maximize=False,
        )  # fmt: skip

    def _update_table(self, table: Tensor, gradient: Tensor, moments: Tensor) -> None:
        """Update the rows that a sparse gradient names, on any device."""
        gradient = gradient.coalesce()
        rows = gradient.indices()[0]
        weights, means, squares = table[rows], moments[rows, 0], moments[rows, 1]
        self._adam([weights], [gradient.values()], [means], [squares])
        table[rows], moments[rows, 0], moments[rows, 1] = weights, means, squares

    def _update_table_on_cpu(self, table: Tensor, gradient: Tensor, moments: Tensor) -> None:
        """The same as `_update_table`, without the sort that coalescing needs."""
        # These two methods are PyTorch's documented way to read an uncoalesced tensor.
        rows, values = gradient._indices()[0].contiguous().numpy(), gradient._values().contiguous().numpy()
        # Adam's bias corrections are folded into the step size and epsilon.
        step = self.steps + 1
        correction = (1 - _BETA2**step) ** 0.5
        rate, epsilon = self.rate * correction / (1 - _BETA1**step), _EPSILON * correction
        weights = table.detach().numpy()
        _update_rows(weights, rows, values, moments.numpy(), self._first_seen, rate, epsilon, self.l2)


@kernel(
    *(numba.float32[:, ::1], numba.int64[::1], numba.float32[:, ::1], numba.float32[:, :, ::1]),
    *(numba.int32[::1], numba.float32, numba.float32, numba.float32),
    fastmath=True,
)
def _update_rows(
    table: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    moments: np.ndarray,
    first_seen: np.ndarray,
    rate: float,
    epsilon: float,
    l2: float,
) -> None:
    """Take an Adam step for `rows`, whose gradients are `values`.

    A row may appear several times. Its gradients are first summed into its first appearance, which the
    scratch array `first_seen` records. That array is all -1 before and after the call.
    """
    width = table.shape[1]
    for place in range(len(rows)):
        first = first_seen[rows[place]]
        if first < 0:
            first_seen[rows[place]] = place
        else:
            for j in range(width):
                values[first, j] += values[place, j]
    for place in range(len(rows)):
        row, upcoming = rows[place], rows[min(place + 8, len(rows) - 1)]
        for j in range(0, width, 16):
            prefetch(table, upcoming * width + j)
            prefetch(moments, 2 * upcoming * width + j)
            prefetch(moments, (2 * upcoming + 1) * width + j)
        if first_seen[row] == place:
            first_seen[row] = -1
            for j in range(width):
                gradient = values[place, j] + l2 * table[row, j]
                mean = moments[row, 0, j] + np.float32(1 - _BETA1) * (gradient - moments[row, 0, j])
                square = moments[row, 1, j] + np.float32(1 - _BETA2) * (
                    gradient * gradient - moments[row, 1, j]
                )
                moments[row, 0, j], moments[row, 1, j] = mean, square
                table[row, j] -= rate * mean / (np.sqrt(square) + epsilon)
