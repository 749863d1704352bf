"""SLi-Rec: Yu et al., "Adaptive User Modeling with Long and Short-Term Preferences for Personalized
Recommendation", IJCAI 2019.
"""

import torch
from torch import Tensor, nn

from wearout.rankers.neural.baselines import SliRecSettings
from wearout.rankers.neural.models.attention import SoftmaxAttention
from wearout.rankers.neural.models.layers import log_time, mlp, relu
from wearout.rankers.neural.models.recurrent import TimeLstm
from wearout.rankers.neural.network import History, Items, Network, Predictor, Sizes, masked_softmax


class SliRecNetwork(Network):
    any_length = True

    def __init__(self, settings: SliRecSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d = settings.width
        self.importance = nn.Sequential(nn.Linear(d, d), nn.Tanh(), nn.Linear(d, 1, bias=False))
        self.lstm = TimeLstm(d)
        self.attention = SoftmaxAttention(d, settings.attention_hidden, relu)
        self.mixture = mlp(3 * d + 1, settings.attention_hidden)
        self.predictor = Predictor(2 * d, settings.hidden)

    def long_term(self, history: History) -> Tensor:
        """The long-term interest [B, 1, d]: a weighted mean of the events, ignoring their order and times."""
        x = self.events(history)
        return masked_softmax(self.importance(x).transpose(1, 2), history.mask[:, None], 2) @ x

    def short_term(self, history: History, e: Tensor) -> Tensor:
        """The short-term interests [B, C, d]: each candidate attends over the time-aware LSTM's outputs."""
        outputs = self.lstm(self.events(history) * self.input_scale, history)
        return self.attention(outputs, e * self.input_scale, history.mask) @ outputs

    def forward(self, history: History, candidates: Items) -> Tensor:
        e = candidates.vectors
        short, long = self.short_term(history, e), self.long_term(history).expand_as(e)
        since_last_event = log_time(history.age[:, -1:, None]).expand_as(e[:, :, :1])
        short_share = self.mixture(torch.cat((short, long, e, since_last_event), 2)).sigmoid()
        return self.predictor(torch.cat((long + short_share * (short - long), e), 2))
