"""DIEN: Zhou et al., "Deep Interest Evolution Network for Click-Through Rate Prediction", AAAI 2019."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from wearout.rankers.neural.baselines import DienSettings
from wearout.rankers.neural.models.attention import BilinearAttention
from wearout.rankers.neural.models.layers import DicePredictor
from wearout.rankers.neural.models.recurrent import Gru
from wearout.rankers.neural.network import History, Items, Network, Sizes, Step


class DienNetwork(Network):
    any_length = True
    settings: DienSettings

    def __init__(self, settings: DienSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d = settings.width
        self.extractor, self.attention, self.evolver = Gru(d, d), BilinearAttention(d), Gru(d, d)
        self.predictor = DicePredictor(d, settings.hidden)

    def interests(self, history: History) -> Tensor:
        """The interest extractor: [B, L, d]."""
        return self.extractor(self.events(history) * self.settings.width**0.5, history.mask)

    def evolve(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        """AUGRU, whose update gate is scaled by the attention [B, C, L]: the last states [B, C, d]."""
        read = torch.ones_like(interests[:, :, :1])
        return self.evolver.multi_channel(interests, mask, read, attention[..., None]).flatten(2)

    def score(self, interests: Tensor, mask: Tensor, e: Tensor) -> Tensor:
        attention = self.attention(interests, e * self.settings.width**0.5, mask)
        return self.predictor(self.evolve(interests, attention, mask), e)

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.score(self.interests(history), history.mask, candidates.vectors)

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor]:
        interests = self.interests(step.history)
        scores = self.score(interests, step.history.mask, step.candidates.vectors)
        return scores, self.settings.auxiliary_weight * next_click_loss(interests, step)


def next_click_loss(interests: Tensor, step: Step) -> Tensor:
    """The auxiliary loss: each interest that a click follows must tell that click from a sampled item."""
    history, before = step.history, interests[:, :-1]
    counted = history.clicked[:, 1:] * history.mask[:, :-1]
    clicked = (before * history.vectors[:, 1:]).sum(2)
    sampled = (before * step.draw(tuple(counted.shape)).vectors).sum(2)
    return ((softplus(-clicked) + softplus(sampled)) * counted).sum() / counted.sum().clamp(min=1)
