"""ComiRec: Cen et al., "Controllable Multi-Interest Framework for Recommendation", KDD 2020.

Both forms draw K interests from the history, and the one that best matches a candidate gives its score.
"""

import torch
from torch import Tensor, nn

from wearout.rankers.neural.baselines import ComiRecDrSettings, ComiRecSaSettings
from wearout.rankers.neural.models.layers import newest, squash
from wearout.rankers.neural.network import DotNetwork, History, Sizes, masked_softmax


class RoutingNetwork(DotNetwork):
    """ComiRec-DR: each event votes for each interest, through a matrix for that interest and position."""

    any_length = True
    settings: ComiRecDrSettings

    def __init__(self, settings: ComiRecDrSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d, k = settings.width, settings.interests
        noise = torch.randn(settings.history_length, d, k * d) * d**-0.5
        self.transforms = nn.Parameter(torch.eye(d).repeat(1, k) + noise / 2)
        self.temperature = nn.Parameter(torch.ones(()))
        """Capsules are shorter than 1, which would keep the softmax flat. This changes no ranking."""

    def votes(self, history: History) -> Tensor:
        """[B * K, L, d], zero on padding."""
        votes = self.events(history).transpose(0, 1) @ newest(self.transforms, history)
        return votes.reshape(history.mask.shape[1], -1, self.settings.width).transpose(0, 1)

    def route(self, votes: Tensor) -> Tensor:
        """[B * K, 1, L]: each event's shares among the interests. It leans to those that agree with it."""
        logits = torch.zeros_like(votes[:, None, :, 0])
        for turn in range(self.settings.iterations):
            shares = (
                logits.reshape(-1, self.settings.interests, votes.shape[1]).softmax(1).reshape(logits.shape)
            )
            if turn + 1 < self.settings.iterations:
                logits = logits + squash(shares @ votes) @ votes.transpose(1, 2)
        return shares

    def queries(self, history: History) -> Tensor:
        votes, (k, d) = self.votes(history), (self.settings.interests, self.settings.width)
        return squash(self.route(votes.detach()) @ votes).reshape(-1, k, d) * (
            self.temperature.abs() * d**0.5
        )


class SelfAttentiveNetwork(DotNetwork):
    """ComiRec-SA: each interest is a weighted mean of the events. Their positions bear on the weights."""

    any_length = True

    def __init__(self, settings: ComiRecSaSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d, hidden = settings.width, settings.attention_width
        self.positions = nn.Parameter(torch.randn(settings.history_length, d) * settings.init_scale)
        self.attention = nn.Sequential(
            nn.Linear(d, hidden, bias=False), nn.Tanh(), nn.Linear(hidden, settings.interests, bias=False)
        )

    def queries(self, history: History) -> Tensor:
        x, scale = self.events(history), self.settings.width**0.5
        logits = self.attention((x + newest(self.positions, history)) * scale).transpose(1, 2)
        return masked_softmax(logits, history.mask[:, None], 2) @ x * scale
