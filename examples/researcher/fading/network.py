"""A user likes what resembles their clicks, less a penalty for each recent impression of the same item."""

import torch

from wearout.networks import Network


class FadingNetwork(Network):
    any_length = True

    def __init__(self, settings, sizes):
        super().__init__(settings, sizes)
        self.appeal = torch.nn.Linear(settings.width, 1)
        self.wear = torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, history, candidates):
        clicked = history.clicked[:, :, None]  # [B, L, 1]
        taste = (history.vectors * clicked).sum(1) / (1 + clicked.sum(1))  # [B, d]
        liking = candidates.vectors @ taste[:, :, None] + self.appeal(candidates.vectors)  # [B, C, 1]

        fresh = 0.5 ** (history.age.float() / 3600 / self.settings.half_life_hours) * history.mask  # [B, L]
        same = candidates.key[:, :, None] == history.key[:, None, :]  # [B, C, L]
        return liking[:, :, 0] - self.wear * (same * fresh[:, None, :]).sum(2)  # [B, C]
