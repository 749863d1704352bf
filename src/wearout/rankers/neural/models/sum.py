"""SUM: Lian et al., "Multi-Interest-Aware User Modeling for Large-Scale Sequential Recommendations", 2021."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from wearout.rankers.neural.baselines import SumSettings
from wearout.rankers.neural.models.recurrent import Gru
from wearout.rankers.neural.network import History, Items, Network, Predictor, Sizes, Step


class SumNetwork(Network):
    any_length = True

    def __init__(self, settings: SumSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d = settings.width
        self.heads, self.cell = nn.Linear(d, settings.interests, bias=False), Gru(d, d)
        self.debuff = nn.Parameter(torch.tensor(-0.02))
        """log alpha. An event is written with strength alpha ** (its cosine with the one before)."""
        self.reader = nn.Linear(d, d, bias=False)
        self.predictor = Predictor(2 * d, settings.hidden)

    def addresses(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """How much each event reads and writes each channel, both [B, L, K + 1]. The highway is last."""
        shares = pad(self.heads(x).softmax(2), (0, 1), value=1.0)
        directions = normalize(x, dim=2, eps=1e-6)
        proximity = (directions * pad(directions, (0, 0, 1, 0))[:, :-1]).sum(2, keepdim=True)
        return shares / 2, shares * (self.debuff * proximity).exp()

    def memory(self, history: History, every: bool) -> Tensor:
        """[B, L or 1, K + 1, d]. The gates see the event and what it reads: instance-level attention."""
        x = self.events(history) * self.settings.width**0.5
        read, write = self.addresses(x)
        return self.cell.multi_channel(x, history.mask, read, write[:, None], every).flatten(1, 2)

    def score(self, memory: Tensor, e: Tensor) -> Tensor:
        """Each candidate [B, C, d] attends over the channels [B, K + 1, d]."""
        attention = (self.reader(e * self.settings.width**0.5) @ memory.transpose(1, 2)).softmax(2)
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
