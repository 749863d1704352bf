"""CLSR: Zheng et al., "Disentangling Long and Short-Term Interests for Recommendation", WWW 2022."""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from wearout.rankers.neural.baselines import ClsrSettings
from wearout.rankers.neural.models.attention import ActivationUnit
from wearout.rankers.neural.models.layers import masked_mean
from wearout.rankers.neural.models.recurrent import Gru, TimeLstm
from wearout.rankers.neural.network import History, Items, Network, Predictor, Sizes, Step, masked_softmax


class AttentionPooling(nn.Module):
    """Values [B, L, d], weighted by how well their keys suit each query [B, C, d] -> [B, C, d]."""

    def __init__(self, settings: ClsrSettings):
        super().__init__()
        self.keys = nn.Linear(settings.width, settings.width, bias=False)
        self.attention = ActivationUnit(settings.width, settings.attention_width)

    def forward(self, values: Tensor, queries: Tensor, mask: Tensor) -> Tensor:
        return masked_softmax(self.attention(self.keys(values), queries, mask), mask[:, None], 2) @ values


class ClsrNetwork(Network):
    any_length = True
    uses_users = True
    settings: ClsrSettings

    def __init__(self, settings: ClsrSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d = settings.width
        self.long, self.short = AttentionPooling(settings), AttentionPooling(settings)
        self.intention, self.query, self.lstm = Gru(d, d), nn.Linear(2 * d, d), TimeLstm(d)
        self.context, self.mixture = Gru(d, d), Predictor(4 * d, (d,))
        self.predictor = Predictor(2 * d, settings.hidden)

    def interests(self, history: History, e: Tensor) -> tuple[Tensor, Tensor]:
        """Long term [B, 1, d], whose query is the user; short term [B, C, d], whose query is a GRU and e."""
        x, mask, scale = self.events(history), history.mask, self.settings.width**0.5
        intention = self.intention(x * scale, mask, every=False).expand_as(e)
        queries = self.query(torch.cat((intention, e * scale), 2))
        return self.long(x, history.user[:, None], mask), self.short(
            self.lstm(x * scale, history), queries, mask
        )

    def score(self, long: Tensor, short: Tensor, history: History, e: Tensor) -> Tensor:
        context = self.context(self.events(history) * self.settings.width**0.5, history.mask, every=False)
        share = self.mixture(torch.cat((context.expand_as(e), e, long.expand_as(e), short), 2)).sigmoid()
        return self.predictor(torch.cat((short + share[..., None] * (long - short), e), 2))

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.score(*self.interests(history, candidates.vectors), history, candidates.vectors)

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor]:
        history, e = step.history, step.candidates.vectors
        long, short = self.interests(history, e)
        contrast = self.settings.contrast_weight * self.contrast(long, short, history)
        return self.score(long, short, history, e), contrast

    def contrast(self, long: Tensor, short: Tensor, history: History) -> Tensor:
        """Four triplet losses: an interest and its proxy must be nearer each other than the other pair.

        The proxies are the means of all events and of the most recent, so only longer histories count.
        """
        x, mask, recent = self.events(history), history.mask, self.settings.recent
        proxies = masked_mean(x, mask), masked_mean(x[:, -recent:], mask[:, -recent:])
        (long_own, long_other), (short_other, short_own) = (
            [torch.linalg.vector_norm(interest - proxy, dim=2) for proxy in proxies]
            for interest in (long, short)
        )
        triplets = [
            relu(own - other + self.settings.margin)
            for own in (long_own, short_own)
            for other in (long_other, short_other)
        ]
        counted = mask.sum(1) > recent
        return (torch.stack([loss.mean(1) for loss in triplets]) * counted).sum() / counted.sum().clamp(min=1)
