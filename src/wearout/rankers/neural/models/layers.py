"""Small layers that several baselines share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

_LEVELS = 2**16


class _BatchNormOfAnySize(nn.BatchNorm1d):
    """A batch norm that uses its running statistics when a training batch has fewer than two rows."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and len(input) < 2:
            return batch_norm(input, self.running_mean, self.running_var, eps=self.eps)
        return super().forward(input)


class Dice(nn.Module):
    """DIN's activation: a soft leaky ReLU whose bend adapts to the mean and variance of its input."""

    def __init__(self, size: int):
        super().__init__()
        self.norm = _BatchNormOfAnySize(size, affine=False)
        self.slope = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        rectified = self.norm(x.flatten(0, -2)).sigmoid().reshape(x.shape)
        return x * torch.addcmul(self.slope, rectified, 1 - self.slope)


def relu(size: int) -> nn.Module:
    """A ReLU for `mlp`, which passes each activation the size of its layer."""
    return nn.ReLU()


def mlp(inputs: int, hidden: tuple[int, ...], activation: Callable[[int], nn.Module] = relu) -> nn.Sequential:
    """An MLP from [..., inputs] to [..., 1]."""
    layers = nn.Sequential()
    for size in hidden:
        layers.extend([nn.Linear(inputs, size), activation(size)])
        inputs = size
    return layers.append(nn.Linear(inputs, 1))


class DicePredictor(nn.Module):
    """An MLP with Dice that scores an interest and a candidate, both [B, C, d], and `extra` features."""

    def __init__(self, width: int, hidden: tuple[int, ...], extra: int = 0):
        super().__init__()
        inputs = 3 * width + extra
        self.layers = nn.Sequential(nn.BatchNorm1d(inputs), *mlp(inputs, hidden, Dice))

    def forward(self, interest: Tensor, e: Tensor, *extra: Tensor) -> Tensor:
        features = torch.cat((interest, e, interest * e, *extra), 2)
        return self.layers(features.flatten(0, 1)).reshape(e.shape[:2])


class Dropout(nn.Dropout):
    """Dropout that is faster on a CPU: one 64-bit random number serves four values."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        count, dropped = input.numel(), min(round(self.p * _LEVELS), _LEVELS - 1)
        draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
        keep = (draws.view(np.uint16)[:count] >= dropped).astype(np.float32)
        keep *= _LEVELS / (_LEVELS - dropped)
        return input * torch.from_numpy(keep).view(input.shape)


def newest(table: Tensor, x: Tensor) -> Tensor:
    """The last L rows of a per-slot table, for x [B, L, ...], so that a row always means one recency."""
    return table[table.shape[0] - x.shape[1] :]


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean over the events: [B, L, d] -> [B, 1, d]. It is zero for an empty history."""
    weights = mask[:, None].float()
    return weights / weights.sum(2, keepdim=True).clamp(min=1) @ x


def log_time(seconds: Tensor) -> Tensor:
    """A duration on a log scale: -1.6 for no time, 0 for an hour, and 1.8 for a year."""
    return ((seconds.float() + 1).log() - np.log(3600)) / 5


class CapsuleVotes(nn.Module):
    """Each event's vote for each of K interest capsules, through a matrix for that interest and position."""

    def __init__(self, slots: int, width: int, interests: int):
        super().__init__()
        noise = torch.randn(slots, width, interests * width) * width**-0.5
        self.matrices = nn.Parameter(torch.eye(width).repeat(1, interests) + noise / 2)

    def forward(self, x: Tensor) -> Tensor:
        """x [B, L, d] -> the votes [B * K, L, d]."""
        votes = x.transpose(0, 1) @ newest(self.matrices, x)
        return votes.reshape(x.shape[1], -1, self.matrices.shape[1]).transpose(0, 1)


def routing_shares(logits: Tensor, interests: int) -> Tensor:
    """Split each event among the interests: a softmax over K of the routing logits [B * K, 1, L]."""
    return logits.reshape(-1, interests, logits.shape[2]).softmax(1).reshape(logits.shape)


def squash(x: Tensor) -> Tensor:
    """A capsule's activation: the same direction, with length |x|^2 / (1 + |x|^2)."""
    square = x.square().sum(-1, keepdim=True)
    return x * ((square + 1e-12).sqrt() / (1 + square))
