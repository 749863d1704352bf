"""ComiRec: Cen et al., "Controllable Multi-Interest Framework for Recommendation", KDD 2020.

Both forms draw K interests from the history, and the one that best matches a candidate gives its score.
"""

import torch
from torch import Tensor, nn

from wearout.rankers.neural.baselines import ComiRecDrSettings, ComiRecSaSettings
from wearout.rankers.neural.models.layers import CapsuleVotes, newest, routing_shares, squash
from wearout.rankers.neural.network import DotNetwork, History, Sizes, masked_softmax


class RoutingNetwork(DotNetwork):
    """ComiRec-DR: each event votes for each interest, through a matrix for that interest and position."""

    any_length = True
    settings: ComiRecDrSettings

    def __init__(self, settings: ComiRecDrSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        self.votes = CapsuleVotes(settings.history_length, settings.width, settings.interests)
        self.temperature = nn.Parameter(torch.ones(()))
        """Scales the scores for the softmax, as capsules are shorter than 1. It changes no ranking."""

    def route(self, votes: Tensor) -> Tensor:
        """Dynamic routing: an event's shares [B * K, 1, L] go to the interests that its votes agree with."""
        logits = torch.zeros_like(votes[:, None, :, 0])
        for iteration in range(self.settings.iterations):
            shares = routing_shares(logits, self.settings.interests)
            if iteration + 1 < self.settings.iterations:
                logits = logits + squash(shares @ votes) @ votes.transpose(1, 2)
        return shares

    def queries(self, history: History) -> Tensor:
        votes = self.votes(self.events(history))
        capsules = squash(self.route(votes.detach()) @ votes)
        scale = self.temperature.abs() * self.input_scale
        return capsules.reshape(-1, self.settings.interests, self.settings.width) * scale


class SelfAttentiveNetwork(DotNetwork):
    """ComiRec-SA: each interest is a mean of the events, weighted by their content and position."""

    any_length = True

    def __init__(self, settings: ComiRecSaSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d, hidden = settings.width, settings.attention_width
        self.positions = nn.Parameter(torch.randn(settings.history_length, d) * settings.init_scale)
        self.attention = nn.Sequential(
            nn.Linear(d, hidden, bias=False), nn.Tanh(), nn.Linear(hidden, settings.interests, bias=False)
        )

    def queries(self, history: History) -> Tensor:
        x, scale = self.events(history), self.input_scale
        logits = self.attention((x + newest(self.positions, history.mask)) * scale).transpose(1, 2)
        return masked_softmax(logits, history.mask[:, None], 2) @ x * scale
