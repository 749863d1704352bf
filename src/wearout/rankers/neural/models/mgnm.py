"""MGNM: Tian et al., "When Multi-Level Meets Multi-Interest: A Multi-Grained Neural Model for Sequential
Recommendation", SIGIR 2022.

The graph is the only tensor of L by L. It is built by one matrix product, and masked and normalised through
the vectors that it multiplies, so a step keeps a single copy of it.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, leaky_relu

from wearout.rankers.neural.baselines import MgnmSettings
from wearout.rankers.neural.models.layers import squash
from wearout.rankers.neural.models.recurrent import with_bias
from wearout.rankers.neural.network import History, Items, Network, Sizes, Step, masked_softmax


class SequentialCapsules(nn.Module):
    """One level's items [B, L, d] -> its interests [B, K, d].

    After the first round of routing, a BiLSTM adds the order to the items. An item's vote is linear in it,
    so the votes are never formed: the capsule's matrix is applied to the weighted sum.
    """

    def __init__(self, settings: MgnmSettings):
        super().__init__()
        d, k, self.iterations = settings.width, settings.interests, settings.iterations
        self.votes = nn.Parameter(torch.eye(d) + torch.randn(k, d, d) * d**-0.5)
        self.outputs = nn.Parameter(torch.eye(d) + torch.randn(k, d, d) * d**-0.5)
        self.order = nn.LSTM(d + 1, -(-d // 2), bias=False, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        logits = torch.zeros_like(x[:, None, :, 0] * self.votes[:, :1, 0])
        for turn in range(self.iterations):
            capsules = squash(_each(masked_softmax(logits, mask[:, None], 2) @ x, self.votes))
            if turn + 1 < self.iterations:
                logits = logits + _each(capsules, self.votes.transpose(1, 2)) @ x.transpose(1, 2)
            if not turn:
                x = x + self.order(with_bias(x, mask))[0][:, :, : x.shape[2]]
        return _each(capsules, self.outputs).relu()


def _each(vectors: Tensor, matrices: Tensor) -> Tensor:
    """[B, K, d], each times its own of [K, d, d]."""
    return (vectors.transpose(0, 1) @ matrices).transpose(0, 1)


class MgnmNetwork(Network):
    any_length = True
    uses_users = True
    settings: MgnmSettings

    def __init__(self, settings: MgnmSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        self.convolution = nn.Linear(settings.width, settings.width, bias=False)
        self.capsules = nn.ModuleList(SequentialCapsules(settings) for _ in range(settings.layers + 1))

    def levels(self, history: History) -> tuple[list[Tensor], Tensor]:
        """The items [B, L, d] after 0, 1, ... convolutions, and the graph's mean edge.

        A_ij = sigmoid((x_i * x_j) . user), and a convolution is leaky_relu((I + D^-1/2 A D^-1/2) H W).
        """
        x, real = self.events(history) * self.settings.width**0.5, history.mask[..., None].float()
        graph = ((x * history.user[:, None]) @ x.transpose(1, 2)).sigmoid_()
        degrees = graph @ real * real
        scale, levels = (degrees + 1e-6).rsqrt() * real, [x]
        for _ in range(self.settings.layers):
            x = leaky_relu(self.convolution(x + scale * (graph @ (scale * x))), 0.2)
            levels.append(x)
        return levels, degrees.sum() / real.sum(1).square().sum().clamp(min=1)

    def interests(self, levels: list[Tensor], mask: Tensor) -> Tensor:
        """[B, levels * K, d]."""
        found = [capsules(x, mask) for capsules, x in zip(self.capsules, levels, strict=True)]
        return torch.cat(found, 1) * self.settings.width**0.5

    def level_scores(self, interests: Tensor, e: Tensor) -> Tensor:
        """[B, levels, C]: at each level, the candidate attends over the interests."""
        shape = (e.shape[0], len(self.capsules), self.settings.interests, -1)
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
