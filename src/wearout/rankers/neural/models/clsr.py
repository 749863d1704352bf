"""CLSR: Zheng et al., "Disentangling Long and Short-Term Interests for Recommendation", WWW 2022."""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from wearout.rankers.neural.baselines import ClsrSettings
from wearout.rankers.neural.models.attention import SoftmaxAttention
from wearout.rankers.neural.models.layers import log_time, masked_mean
from wearout.rankers.neural.models.recurrent import Gru, TimeLstm, gru_cell
from wearout.rankers.neural.network import History, Items, Network, Predictor, Sizes, Step


class AttentionPooling(nn.Module):
    """Average values [B, L, d] with attention weights for each query [B, C, d], giving [B, C, d]."""

    def __init__(self, settings: ClsrSettings):
        super().__init__()
        self.keys = nn.Linear(settings.width, settings.width, bias=False)
        self.attention = SoftmaxAttention(settings.width, (settings.attention_width,))

    def forward(self, values: Tensor, queries: Tensor, mask: Tensor) -> Tensor:
        return self.attention(self.keys(values), queries, mask) @ values


class ClsrNetwork(Network):
    any_length = True
    uses_users = True
    user_vectors = 2
    settings: ClsrSettings

    def __init__(self, settings: ClsrSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d = settings.width
        self.long, self.short = AttentionPooling(settings), AttentionPooling(settings)
        self.intention, self.query, self.lstm = Gru(d, d), nn.Linear(2 * d, d), TimeLstm(d)
        self.context, self.mixture = Gru(d, d), Predictor(4 * d + 1, (d,))
        self.predictor = Predictor(2 * d, settings.hidden)

    def interests(self, history: History, e: Tensor) -> tuple[Tensor, Tensor]:
        """The long-term interest [B, 1, d] and the short-term interests [B, C, d] for the candidates `e`.

        The user's first vector is the long-term query. The second is the initial state of the intention
        GRU, whose last state forms the short-term query together with the candidate.
        """
        x, mask = self.events(history), history.mask
        scaled = x * self.input_scale
        long_user, short_user = history.user[:, None].split(self.settings.width, 2)
        intention = self.intention.run(gru_cell, short_user, scaled, mask[..., None].float(), mask)[:, 0]
        queries = self.query(torch.cat((intention.expand_as(e), e * self.input_scale), 2))
        return self.long(x, long_user, mask), self.short(self.lstm(scaled, history), queries, mask)

    def score(self, long: Tensor, short: Tensor, history: History, e: Tensor) -> Tensor:
        """Mix the two interests with a learned weight for each history and candidate, and score the mix."""
        context = self.context(self.events(history) * self.input_scale, history.mask, every=False)
        since_last_event = log_time(history.age[:, -1:, None]).expand_as(e[:, :, :1])
        features = torch.cat((context.expand_as(e), e, long.expand_as(e), short, since_last_event), 2)
        long_share = self.mixture(features).sigmoid()[..., None]
        return self.predictor(torch.cat((short + long_share * (long - short), e), 2))

    def forward(self, history: History, candidates: Items) -> Tensor:
        return self.score(*self.interests(history, candidates.vectors), history, candidates.vectors)

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor]:
        history, e = step.history, step.candidates.vectors
        long, short = self.interests(history, e)
        contrast = self.settings.contrast_weight * self.contrast(long, short, history)
        long_user, short_user = history.user.chunk(2, 1)
        discrepancy = self.settings.discrepancy_weight * (long_user - short_user).square().mean()
        return self.score(long, short, history, e), contrast - discrepancy

    def contrast(self, long: Tensor, short: Tensor, history: History) -> Tensor:
        """The contrastive loss: four triplets that tie each interest to its own proxy, and not the other's.

        The long-term proxy is the mean of all events, and the short-term proxy the mean of the `recent`
        newest. Histories too short for the two to differ are left out.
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
