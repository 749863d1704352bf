"""Small layers that several baselines share."""

import numpy as np
import torch
from torch import Tensor, nn

from wearout.rankers.neural.network import History

_LEVELS = 2**16


class Dice(nn.Module):
    """DIN's activation: a leaky ReLU that bends at the mean of its input, as softly as that is spread."""

    def __init__(self, size: int):
        super().__init__()
        self.norm = nn.BatchNorm1d(size, affine=False)
        self.slope = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        rectified = self.norm(x.flatten(0, -2)).sigmoid().reshape(x.shape)
        return x * torch.addcmul(self.slope, rectified, 1 - self.slope)


class DicePredictor(nn.Module):
    """An MLP with Dice: an interest and a candidate, both [B, C, d], and any further features -> [B, C]."""

    def __init__(self, width: int, hidden: tuple[int, ...], extra: int = 0):
        super().__init__()
        inputs = 3 * width + extra
        self.layers = nn.Sequential(nn.BatchNorm1d(inputs))
        for size in hidden:
            self.layers.extend([nn.Linear(inputs, size), Dice(size)])
            inputs = size
        self.layers.append(nn.Linear(inputs, 1))

    def forward(self, interest: Tensor, e: Tensor, *extra: Tensor) -> Tensor:
        features = torch.cat((interest, e, interest * e, *extra), 2)
        return self.layers(features.flatten(0, 1)).reshape(e.shape[:2])


class Dropout(nn.Dropout):
    """On a CPU, PyTorch draws a random number for each value. Here one draw serves four."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        count, dropped = input.numel(), min(round(self.p * _LEVELS), _LEVELS - 1)
        draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
        kept = (draws.view(np.uint16)[:count] >= dropped).astype(np.float32)
        kept *= _LEVELS / (_LEVELS - dropped)
        return input * torch.from_numpy(kept).view(input.shape)


def newest(table: Tensor, history: History) -> Tensor:
    """The last rows of a table with one for each slot, so that a row always means the same recency."""
    return table[table.shape[0] - history.mask.shape[1] :]


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """[B, L, d] -> [B, 1, d]; zero if there is only padding."""
    weights = mask[:, None].float()
    return weights / weights.sum(2, keepdim=True).clamp(min=1) @ x


def log_time(seconds: Tensor) -> Tensor:
    """From -1.6 for no time, through 0 for an hour, to 1.8 for a year."""
    return ((seconds.float() + 1).log() - np.log(3600)) / 5


def squash(x: Tensor) -> Tensor:
    """A capsule's activation: the same direction, with length |x|^2 / (1 + |x|^2)."""
    square = x.square().sum(-1, keepdim=True)
    return x * ((square + 1e-12).sqrt() / (1 + square))
