"""Data-parallel training: each process holds the whole network, and takes a share of every step.

Every process must call the same methods in the same order.

The collectives are PyTorch's, without its `DistributedDataParallel` wrapper. That sends all gradients through
one backend, and only gloo takes sparse ones, so on GPUs the dense ones would lose NCCL. It also refuses
`SyncBatchNorm` on a CPU, and wants the loss to come out of one `forward`.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

_TIMEOUT = timedelta(days=7)
"""The others wait while the leader reads the log or fits trees. A process that dies is noticed at once."""


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a fit. Rank 0 leads. A team of one sends nothing."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "ProcessGroup":
        """The processes that `torchrun` started."""
        gpus = torch.cuda.is_available() and distributed.is_nccl_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_TIMEOUT)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def leave(self) -> None:
        distributed.destroy_process_group()

    def split_rows(self, count: int) -> list[slice]:
        """Each rank's rows among `count`. None is repeated or left out, so a share may be empty."""
        return [slice(count * r // self.size, count * (r + 1) // self.size) for r in range(self.size)]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give each tensor the values that the leader's has."""
        for tensor in tensors if self.size > 1 else ():
            if tensor.numel():
                distributed.broadcast(tensor.detach(), 0)

    def broadcast_json(self, message: Any) -> Any:
        """The leader's JSON `message`, on every process. PyTorch's own way would pickle it."""
        text = torch.tensor(list(json.dumps(message).encode()), dtype=torch.uint8)
        self.broadcast([length := torch.tensor(len(text))])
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
        """Make each batch norm see the whole step."""
        for name, child in module.named_children() if self.size > 1 else ():
            if isinstance(child, nn.BatchNorm1d):
                setattr(module, name, _SyncBatchNorm(child))
            self.sync_batch_norms(child)


SINGLE_PROCESS = ProcessGroup()


class _AllReduce(torch.autograd.Function):
    """Over all processes. The loss is the sum of theirs, so the gradient is such a sum too."""

    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        distributed.all_reduce(total := own.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _AllReduce.forward(context, gradients[0])


class _SyncBatchNorm(nn.BatchNorm1d):
    def __init__(self, norm: nn.BatchNorm1d):
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine)
        self.load_state_dict(norm.state_dict())

    def forward(self, input: Tensor) -> Tensor:
        """[rows, features]."""
        if not self.training:
            return super().forward(input)
        rows = input.double()
        own = torch.stack((rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))))
        total, squares, count = _AllReduce.apply(own)
        count = count.detach().clamp(min=1)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        kept: Any = self.running_mean, self.running_var
        for running, new in zip(kept, (mean, variance * count / (count - 1).clamp(min=1)), strict=True):
            running.lerp_(new.detach().float(), self.momentum)
        normal = (input - mean.float()) * (variance + self.eps).rsqrt().float()
        return normal * self.weight + self.bias if self.affine else normal
