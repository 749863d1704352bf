"""Data-parallel training: each process holds the whole network, and takes a share of every step.

Every process must call the same methods in the same order.

This uses PyTorch's collectives directly. `DistributedDataParallel` sends all gradients through one backend,
and only gloo takes sparse ones, so on GPUs the dense ones could not use NCCL. It also refuses `SyncBatchNorm`
on a CPU, and needs the loss to come from a single `forward` call.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

_TIMEOUT = timedelta(days=7)
"""Long, because workers wait while rank 0 reads the log or fits trees. A dead process is noticed at once."""


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that share a fit. Rank 0 coordinates. A group of one process does no communication."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "ProcessGroup":
        """Join the processes that `torchrun` started."""
        gpus = torch.cuda.is_available() and distributed.is_nccl_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_TIMEOUT)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def leave(self) -> None:
        distributed.destroy_process_group()

    def split_rows(self, count: int) -> list[slice]:
        """Divide `count` rows among the ranks. No row is repeated or dropped, so a slice may be empty."""
        return [slice(count * r // self.size, count * (r + 1) // self.size) for r in range(self.size)]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over all processes, and return it."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's values."""
        for tensor in tensors if self.size > 1 else ():
            if tensor.numel():
                distributed.broadcast(tensor.detach(), 0)

    def broadcast_json(self, message: Any) -> Any:
        """Return rank 0's `message` on every process. It goes as JSON, where PyTorch would pickle it."""
        text = torch.tensor(list(json.dumps(message).encode()), dtype=torch.uint8)
        length = torch.tensor(len(text))
        self.broadcast([length])
        self.broadcast([text.resize_(int(length))])
        return json.loads(text.numpy().tobytes())

    @torch.no_grad()
    def all_reduce_gradients(
        self, dense: list[nn.Parameter], tables: list[nn.Parameter], loss: Tensor
    ) -> float:
        """Give every process the sum of all gradients, and return the sum of the losses."""
        if self.size == 1:
            return loss.item()
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in dense]
        total = self.all_reduce(torch.cat([part.flatten() for part in (*parts, loss)]))
        for parameter, part in zip(dense, total[:-1].split([p.numel() for p in dense]), strict=True):
            parameter.grad = part.view_as(parameter)
        for table in tables:
            if table.grad is not None:
                table.grad = self.all_reduce(table.grad.coalesce().cpu()).to(table.device)
        return total[-1].item()

    def sync_batch_norms(self, module: nn.Module) -> None:
        """Replace each batch norm in `module` with one that takes its statistics over all processes."""
        for name, child in module.named_children() if self.size > 1 else ():
            if isinstance(child, nn.BatchNorm1d):
                setattr(module, name, _SyncBatchNorm(child))
            self.sync_batch_norms(child)


SINGLE_PROCESS = ProcessGroup()


class _AllReduce(torch.autograd.Function):
    """A differentiable sum over all processes. The loss sums theirs, so its gradient is summed too."""

    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        total = own.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _AllReduce.forward(context, gradients[0])


class _SyncBatchNorm(nn.BatchNorm1d):
    """A batch norm over the rows of all processes. Unlike PyTorch's, it works on a CPU."""

    def __init__(self, norm: nn.BatchNorm1d):
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine)
        self.load_state_dict(norm.state_dict())

    def forward(self, input: Tensor) -> Tensor:
        """Normalise this process's share, [rows, features]."""
        if not self.training:
            return super().forward(input)
        rows = input.double()
        own = torch.stack((rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))))
        total, squares, count = _AllReduce.apply(own)
        count = count.detach().clamp(min=1)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        statistics: Any = self.running_mean, self.running_var
        for running, new in zip(statistics, (mean, variance * count / (count - 1).clamp(min=1)), strict=True):
            running.lerp_(new.detach().float(), self.momentum)
        normal = (input - mean.float()) * (variance + self.eps).rsqrt().float()
        return normal * self.weight + self.bias if self.affine else normal
