"""DFN (Xie et al., 2022) as the FRec paper defines it: DIN plus counts of the user's recent events."""

import torch
from torch import Tensor

from wearout.rankers.neural.baselines import DinSettings
from wearout.rankers.neural.models.din import DinNetwork
from wearout.rankers.neural.network import History, Items, Sizes

HOURS = (1, 3, 24)


def recent_counts(history: History, candidates: Items) -> Tensor:
    """[B, C, 6]: the number of events within each of `HOURS`, then the same for the candidate's category.

    For a candidate with no category, the last three count repeats of the item itself.
    """
    recent = torch.stack([history.mask & (history.age <= hours * 3600) for hours in HOURS], 2).float()
    category = candidates.category[:, :, None]
    alike = (category == history.category[:, None]) & (category != 0)
    alike = (alike | (candidates.key[:, :, None] == history.key[:, None])).float() @ recent
    return torch.cat((recent.sum(1, keepdim=True).expand_as(alike), alike), 2)


class DfnNetwork(DinNetwork):
    def __init__(self, settings: DinSettings, sizes: Sizes):
        super().__init__(settings, sizes, extra=2 * len(HOURS))

    def forward(self, history: History, candidates: Items) -> Tensor:
        counts = recent_counts(history, candidates).log1p()
        return self.predictor(self.interest(history, candidates), candidates.vectors, counts)
