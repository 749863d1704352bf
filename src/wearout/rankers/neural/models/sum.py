"""SUM: Lian et al., "Multi-Interest-Aware User Modeling for Large-Scale Sequential Recommendations", 2021."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from wearout.rankers.neural.baselines import SumSettings
from wearout.rankers.neural.models.recurrent import Gru, gru_gates
from wearout.rankers.neural.network import History, Items, Network, Predictor, Sizes, Step


def memory_cell(memory: Tensor, projected: Tensor, u: Tensor, addresses: Tensor) -> Tensor:
    """A GRU step for K memory channels [N, K, d], given their read and write weights [N, 2K].

    The gates see the event and the mix of channels that it reads: the paper's instance-level attention.
    """
    read, write = addresses[:, :, None].chunk(2, 1)
    update, proposal = gru_gates(projected, (read * memory).sum(1, keepdim=True) @ u.t())
    return memory + write * update * (proposal - memory)


class SumNetwork(Network):
    any_length = True

    def __init__(self, settings: SumSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d = settings.width
        self.heads, self.gru = nn.Linear(d, settings.interests, bias=False), Gru(d, d)
        self.debuff = nn.Parameter(torch.tensor(-0.02))
        """log(alpha). An event is written with strength alpha ** (its cosine with the previous event)."""
        self.reader = nn.Linear(d, d, bias=False)
        self.predictor = Predictor(2 * d, settings.hidden)

    def addresses(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each event's read and write weights, both [B, L, K + 1]. The last channel is the highway."""
        shares = pad(self.heads(x).softmax(2), (0, 1), value=1.0)
        directions = normalize(x, dim=2, eps=1e-6)
        proximity = (directions * pad(directions, (0, 0, 1, 0))[:, :-1]).sum(2, keepdim=True)
        return shares / 2, shares * (self.debuff * proximity).exp()

    def memory(self, history: History, every: bool) -> Tensor:
        """The memory channels after every slot, [B, L, K + 1, d], or only after the last."""
        x = self.events(history) * self.input_scale
        read, write = self.addresses(x)
        initial = torch.zeros_like(read[:, 0, :, None] * x[:, :1])
        return self.gru.run(memory_cell, initial, x, torch.cat((read, write), 2), history.mask, every)

    def score(self, memory: Tensor, e: Tensor) -> Tensor:
        """Each candidate [B, C, d] attends over the channels [B, K + 1, d]."""
        attention = (self.reader(e * self.input_scale) @ memory.transpose(1, 2)).softmax(2)
        return self.predictor(torch.cat((attention @ memory, e), 2))

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.score(self.memory(history, every=False)[:, 0], candidates.vectors)

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor | float]:
        if step.source is None:
            return super().training_scores(step)
        memory, e = self.memory(step.history, every=True).flatten(0, 1), step.candidates.vectors
        if step.shared is not None:
            e = torch.cat((e, step.shared.vectors.expand(len(e), -1, -1)), 1)
        return self.score(memory.index_select(0, step.source), e), 0.0
