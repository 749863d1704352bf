"""AdaMCT: Jiang et al., "Adaptive Mixture of CNN-Transformer for Sequential Recommendation", CIKM 2023.

Its layers look both ways, so each target needs a pass of its own.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from wearout.rankers.neural.baselines import AdaMctSettings
from wearout.rankers.neural.models.attention import SelfAttention, attention_bias_for
from wearout.rankers.neural.models.layers import Dropout, masked_mean, newest
from wearout.rankers.neural.network import DotNetwork, History, Sizes


class SqueezeExcitation(nn.Module):
    """x [B, L, d] -> a weight for each slot [B, L, 1]. With a sigmoid, not a softmax, several can be high."""

    def __init__(self, settings: AdaMctSettings):
        super().__init__()
        self.slots = settings.history_length
        narrow = max(self.slots // settings.reduction, 1)
        self.excite = nn.Sequential(nn.Linear(self.slots, narrow), nn.ReLU(), nn.Linear(narrow, self.slots))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        missing = self.slots - x.shape[1]
        return self.excite(pad(x.mean(2) * mask, (missing, 0)))[:, missing:, None].sigmoid()


class AdaMctLayer(nn.Module):
    def __init__(self, settings: AdaMctSettings):
        super().__init__()
        d, self.span = settings.width, settings.kernel_width
        self.attention = SelfAttention(d, settings.heads)
        self.convolution = nn.Conv2d(d, d, (1, self.span), padding=(0, self.span // 2))
        self.norms = nn.ModuleList(nn.LayerNorm(d) for _ in range(3))
        self.excitations = nn.ModuleList(SqueezeExcitation(settings) for _ in range(2))
        self.mixture, self.out, self.dropout = nn.Linear(d, 1), nn.Linear(d, d), Dropout(settings.dropout)

    def local_share(self, x: Tensor, mask: Tensor) -> Tensor:
        """The adaptive mixture unit: [B, 1, 1], one weight for a whole sequence."""
        return self.mixture(masked_mean(x, mask)).sigmoid()

    def forward(self, x: Tensor, mask: Tensor, last: bool) -> Tensor:
        """x [B, L, d], zero on padding -> the same, or only its last slot."""
        kept = slice(-1 if last else 0, None)
        # As an image with its channels last, x is convolved where it lies.
        local = self.convolution(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
        branches = local[:, : x.shape[1]].relu(), self.attention(x, attention_bias_for(mask[:, None]))
        share = self.local_share(x, mask)
        local, distant = (
            norm(self.dropout(branch[:, kept])) * (excitation(branch, mask)[:, kept] * weight)
            for branch, norm, excitation, weight in zip(
                branches, self.norms, self.excitations, (share, 1 - share), strict=False
            )
        )
        return self.norms[2](x[:, kept] + self.dropout(self.out(local + distant))) * mask[:, kept, None]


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
        x = self.prepare(self.events(history) + newest(self.positions, history)) * history.mask[..., None]
        for layer in self.layers:
            x = layer(x, history.mask, layer is self.layers[-1])
        return self.out(x)
