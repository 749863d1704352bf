"""Caser: Tang and Wang, "Personalized Top-N Sequential Recommendation via Convolutional Sequence
Embedding", WSDM 2018.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from wearout.rankers.neural.baselines import CaserSettings
from wearout.rankers.neural.models.layers import Dropout
from wearout.rankers.neural.network import DotNetwork, History, Sizes


class CaserNetwork(DotNetwork):
    trains_on_any_length = True
    uses_users = True

    def __init__(self, settings: CaserSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        d, self.span = settings.width, settings.span
        heights = range(1, self.span + 1)
        self.horizontal = nn.ModuleList(
            nn.Linear(height * d, settings.horizontal_filters) for height in heights
        )
        self.vertical = nn.Linear(self.span, settings.vertical_filters)
        features = self.span * settings.horizontal_filters + d * settings.vertical_filters
        self.sequence = nn.Sequential(Dropout(settings.dropout), nn.Linear(features, d), nn.ReLU())
        self.out = nn.Linear(2 * d, d)

    def queries(self, history: History) -> Tensor:
        """Horizontal filters detect runs of items anywhere in the span. Vertical ones weigh by recency."""
        recent = self.events(history)[:, -self.span :]
        image = pad(recent, (0, 0, self.span - recent.shape[1], 0)) * self.input_scale
        features = [self.vertical(image.transpose(1, 2)).flatten(1)]
        for height, filters in enumerate(self.horizontal, 1):
            runs = torch.cat([image[:, row : self.span - height + 1 + row] for row in range(height)], 2)
            features.append(filters(runs).amax(1).relu())
        return self.out(torch.cat((self.sequence(torch.cat(features, 1)), history.user), 1))[:, None]
