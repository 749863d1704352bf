"""DIEN: Zhou et al., "Deep Interest Evolution Network for Click-Through Rate Prediction", AAAI 2019."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from wearout.rankers.neural.baselines import DienSettings
from wearout.rankers.neural.models.attention import SoftmaxAttention
from wearout.rankers.neural.models.layers import DicePredictor, mlp, relu
from wearout.rankers.neural.models.recurrent import Gru, gru_cell
from wearout.rankers.neural.network import History, Items, Network, Sizes, Step


class DienNetwork(Network):
    """One GRU extracts an interest from each event, and a second evolves those relevant to the candidate."""

    any_length = True
    settings: DienSettings

    def __init__(self, settings: DienSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d = settings.width
        self.extractor, self.evolver = Gru(d, d), Gru(d, d)
        self.attention = SoftmaxAttention(d, settings.attention_hidden, relu)
        self.next_click = mlp(2 * d, settings.auxiliary_hidden)
        self.predictor = DicePredictor(d, settings.hidden, extra=2 * d)

    def interests(self, history: History) -> Tensor:
        """The interest extractor's states, [B, L, d]."""
        return self.extractor(self.events(history) * self.input_scale, history.mask)

    def evolve(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        """The last states [B, C, d] of AUGRU, a GRU whose update gate is scaled by `attention` [B, C, L]."""
        initial = torch.zeros_like(attention[:, :, :1] * interests[:, :1])
        return self.evolver.run(gru_cell, initial, interests, attention.transpose(1, 2), mask)[:, 0]

    def score(self, interests: Tensor, history: History, e: Tensor) -> Tensor:
        """The scores of the candidates `e`, from the evolved interest and the sum of the history."""
        attention = self.attention(interests, e * self.input_scale, history.mask)
        total = self.events(history).sum(1, keepdim=True).expand_as(e)
        return self.predictor(self.evolve(interests, attention, history.mask), e, total, total * e)

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.score(self.interests(history), history, candidates.vectors)

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor]:
        interests = self.interests(step.history)
        scores = self.score(interests, step.history, step.candidates.vectors)
        return scores, self.settings.auxiliary_weight * self.next_click_loss(interests, step)

    def next_click_loss(self, interests: Tensor, step: Step) -> Tensor:
        """The auxiliary loss: from the interest before a click, an MLP must tell it from a sampled item."""
        history = step.history
        before_click = (history.clicked[:, 1:] > 0) & history.mask[:, :-1]
        before, clicked = interests[:, :-1][before_click], history.vectors[:, 1:][before_click]
        sampled = step.draw((len(before),)).vectors
        positive = self.next_click(torch.cat((before, clicked * self.input_scale), 1))
        negative = self.next_click(torch.cat((before, sampled * self.input_scale), 1))
        return (softplus(-positive) + softplus(negative)).sum() / max(len(before), 1)
