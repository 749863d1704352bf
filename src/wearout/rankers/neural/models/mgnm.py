"""MGNM: Tian et al., SIGIR 2022.

The paper is "When Multi-Level Meets Multi-Interest: A Multi-Grained Neural Model for Sequential
Recommendation". The item graph is the only tensor of size L by L. To keep a single copy of it in memory,
masking and normalisation are applied to the vectors that it multiplies.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, leaky_relu

from wearout.rankers.neural.baselines import MgnmSettings
from wearout.rankers.neural.models.layers import CapsuleVotes, routing_shares, squash
from wearout.rankers.neural.models.recurrent import with_bias
from wearout.rankers.neural.network import History, Items, Network, Sizes, Step


class SequentialCapsules(nn.Module):
    """Dynamic routing from one level's items [B, L, d] to its interests [B, K, d].

    After the first round of routing, a BiLSTM adds information about their order to the items.
    """

    def __init__(self, settings: MgnmSettings):
        super().__init__()
        d, k = settings.width, settings.interests
        self.width, self.interests, self.iterations = d, k, settings.iterations
        self.votes = CapsuleVotes(settings.history_length, d, k)
        self.outputs = nn.Parameter(torch.eye(d) + torch.randn(k, d, d) * d**-0.5)
        self.order = nn.LSTM(d + 1, math.ceil(d / 2), bias=False, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        order = self.order(with_bias(x, mask))[0][:, :, : self.width]
        votes = self.votes(x + order * mask[..., None])
        with torch.no_grad():  # As in ComiRec, no gradient flows through the routing.
            logits = torch.zeros_like(votes[:, None, :, 0])
            for iteration in range(self.iterations - 1):
                current = votes if iteration else self.votes(x)
                capsules = squash(routing_shares(logits, self.interests) @ current)
                logits = logits + capsules @ current.transpose(1, 2)
        capsules = squash(routing_shares(logits, self.interests) @ votes)
        by_interest = capsules.reshape(-1, self.interests, self.width).transpose(0, 1)
        return (by_interest @ self.outputs).transpose(0, 1).relu()


class MgnmNetwork(Network):
    any_length = True
    uses_users = True
    settings: MgnmSettings

    def __init__(self, settings: MgnmSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        self.convolution = nn.Linear(settings.width, settings.width, bias=False)
        self.capsules = SequentialCapsules(settings)

    def levels(self, history: History) -> tuple[list[Tensor], Tensor]:
        """The items [B, L, d] after 0, 1, ... convolutions, and the graph's mean edge.

        A_ij = sigmoid((x_i * x_j) . user), and a convolution is leaky_relu((I + D^-1/2 A D^-1/2) H W).
        """
        x, real = self.events(history) * self.input_scale, history.mask[..., None].float()
        graph = ((x * history.user[:, None]) @ x.transpose(1, 2)).sigmoid_()
        degrees = graph @ real * real
        scale, levels = (degrees + 1e-6).rsqrt() * real, [x]
        for _ in range(self.settings.layers):
            x = leaky_relu(self.convolution(x + scale * (graph @ (scale * x))), 0.2)
            levels.append(x)
        return levels, degrees.sum() / real.sum(1).square().sum().clamp(min=1)

    def interests(self, levels: list[Tensor], mask: Tensor) -> Tensor:
        """The interests of all levels, [B, levels * K, d]. One capsule network serves every level."""
        return torch.cat([self.capsules(x, mask) for x in levels], 1) * self.input_scale

    def level_scores(self, interests: Tensor, e: Tensor) -> Tensor:
        """[B, levels, C]: at each level, the candidate attends over the interests."""
        shape = (e.shape[0], self.settings.layers + 1, self.settings.interests, -1)
        matches = (interests @ e.transpose(1, 2)).reshape(shape)
        return (matches.softmax(2) * matches).sum(2)

    def queries(self, history: History) -> Tensor:
        return self.interests(self.levels(history)[0], history.mask)

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.level_scores(self.queries(history), candidates.vectors).amax(1)

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor]:
        """The auxiliary loss keeps the graph sparse and, on a click-only log, trains each level alone."""
        levels, density = self.levels(step.history)
        scores = self.level_scores(self.interests(levels, step.history.mask), step.candidates.vectors)
        loss = self.settings.sparsity * density
        if not self.sizes.impressions:
            by_level = scores.flatten(0, 1)
            loss = loss + cross_entropy(by_level, by_level.new_zeros(len(by_level), dtype=torch.int64))
        return scores.amax(1), loss
