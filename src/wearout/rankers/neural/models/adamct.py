"""AdaMCT: Jiang et al., "Adaptive Mixture of CNN-Transformer for Sequential Recommendation", CIKM 2023.

Its attention is causal, but its convolution, excitation and mixture also read later slots. So unlike SASRec,
it needs a separate pass for each target.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from wearout.rankers.neural.baselines import AdaMctSettings
from wearout.rankers.neural.models.attention import SelfAttention, causal_attention_bias
from wearout.rankers.neural.models.layers import Dropout, masked_mean, newest
from wearout.rankers.neural.network import DotNetwork, History, Sizes


class SqueezeExcitation(nn.Module):
    """Weights [B, L, 1] for the slots of x [B, L, d]. They are sigmoids, so that several can be high."""

    def __init__(self, settings: AdaMctSettings):
        super().__init__()
        self.slots = settings.history_length
        narrow = max(self.slots // settings.reduction, 1)
        self.excite = nn.Sequential(nn.Linear(self.slots, narrow), nn.ReLU(), nn.Linear(narrow, self.slots))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        missing = self.slots - x.shape[1]
        return self.excite(pad(x.mean(2) * mask, (missing, 0)))[:, missing:, None].sigmoid()


class AdaMctLayer(nn.Module):
    """A convolution (the local branch) and self-attention (the global one), mixed by a learned weight."""

    def __init__(self, settings: AdaMctSettings):
        super().__init__()
        d, span = settings.width, settings.kernel_width
        self.encode = nn.Sequential(nn.Linear(d, d), Dropout(settings.dropout), nn.LayerNorm(d))
        self.convolution = nn.Conv2d(d, d, (1, span), padding=(0, span // 2))
        self.attention = SelfAttention(d, settings.heads)
        self.local_norm, self.global_norm, self.out_norm = nn.LayerNorm(d), nn.LayerNorm(d), nn.LayerNorm(d)
        self.local_excitation = SqueezeExcitation(settings)
        self.global_excitation = SqueezeExcitation(settings)
        self.mixture, self.out, self.dropout = nn.Linear(d, 1), nn.Linear(d, d), Dropout(settings.dropout)

    def local_share(self, x: Tensor, mask: Tensor) -> Tensor:
        """The adaptive mixture unit: the local branch's weight [B, 1, 1], one for a whole sequence."""
        return self.mixture(masked_mean(x, mask)).sigmoid()

    def local_branch(self, x: Tensor) -> Tensor:
        """Convolution, layer norm and ReLU: [B, L, d] -> [B, L, d]."""
        # Viewed as a channels-last image of height 1, x is convolved without being copied.
        convolved = self.convolution(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
        return self.local_norm(convolved[:, : x.shape[1]]).relu()

    def global_branch(self, x: Tensor, mask: Tensor) -> Tensor:
        """Causal self-attention: [B, L, d] -> [B, L, d]."""
        return self.attention(x, causal_attention_bias(mask))

    def forward(self, x: Tensor, mask: Tensor, last: bool) -> Tensor:
        """x [B, L, d] -> [B, L, d], zero on padding; or only the last slot if `last` is true."""
        wanted = slice(-1 if last else 0, None)
        x = self.encode(x) * mask[..., None]
        local, attended = self.local_branch(x), self.global_branch(x, mask)
        share = self.local_share(x, mask)
        local_weight = self.local_excitation(local, mask)[:, wanted] * share
        # The excitation reads each slot's mean, which the layer norm would flatten, so it comes first.
        global_weight = self.global_excitation(attended, mask)[:, wanted] * (1 - share)
        attended = self.global_norm(self.dropout(attended[:, wanted]))
        mixed = local[:, wanted] * local_weight + attended * global_weight
        return self.out_norm(x[:, wanted] + self.dropout(self.out(mixed))) * mask[:, wanted, None]


class AdaMctNetwork(DotNetwork):
    any_length = True

    def __init__(self, settings: AdaMctSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d = settings.width
        self.positions = nn.Parameter(torch.randn(settings.history_length, d) * settings.init_scale)
        self.prepare = nn.Sequential(nn.LayerNorm(d), Dropout(settings.dropout))
        self.layers = nn.ModuleList(AdaMctLayer(settings) for _ in range(settings.layers))
        self.out = nn.Linear(d, d)

    def queries(self, history: History) -> Tensor:
        x = self.prepare(self.events(history) + newest(self.positions, history.mask))
        for layer in self.layers:
            x = layer(x, history.mask, layer is self.layers[-1])
        return self.out(x)
