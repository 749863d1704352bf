"""SASRec: Kang and McAuley, "Self-Attentive Sequential Recommendation", ICDM 2018."""

import numpy as np
import torch
from torch import Tensor, nn

from wearout.rankers.neural.baselines import SasRecSettings
from wearout.rankers.neural.models.attention import SelfAttention, causal_attention_bias
from wearout.rankers.neural.models.layers import Dropout, newest
from wearout.rankers.neural.network import History, SequenceNetwork, Sizes, Step, sequence_scores


class TransformerBlock(nn.Module):
    """Self-attention, then a feed-forward layer at each slot; each as x + dropout(layer(norm(x)))."""

    def __init__(self, settings: SasRecSettings):
        super().__init__()
        d = settings.width
        self.norm, self.attention = nn.LayerNorm(d), SelfAttention(d, settings.heads)
        self.dropout = Dropout(settings.dropout)
        self.feed = nn.Sequential(nn.LayerNorm(d), nn.Linear(d, d), nn.ReLU(), nn.Linear(d, d))

    def forward(self, x: Tensor, attention_bias: Tensor, last: bool) -> Tensor:
        x = (x[:, -1:] if last else x) + self.dropout(self.attention(self.norm(x), attention_bias, last))
        return x + self.dropout(self.feed(x))


class SasRecNetwork(SequenceNetwork):
    any_length = True

    def __init__(self, settings: SasRecSettings, sizes: Sizes):
        super().__init__(settings, sizes)
        self.positions = nn.Parameter(
            torch.randn(settings.history_length, settings.width) * settings.init_scale
        )
        self.blocks = nn.ModuleList(TransformerBlock(settings) for _ in range(settings.layers))
        self.dropout, self.norm = Dropout(settings.dropout), nn.LayerNorm(settings.width)

    def inputs(self, history: History) -> Tensor:
        x = self.events(history) * self.input_scale + newest(self.positions, history.mask)
        return x * history.mask[..., None]

    def encode(self, x: Tensor, sequence: Tensor, last: bool = False) -> Tensor:
        """Run the blocks. A slot attends only within its `sequence` [B, L], since several may share a row."""
        attention_bias = causal_attention_bias(sequence)
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x, attention_bias, last and block is self.blocks[-1])
        return self.norm(x)

    def states(self, history: History) -> Tensor:
        return self.encode(self.inputs(history), history.mask)

    def queries(self, history: History) -> Tensor:
        return self.encode(self.inputs(history), history.mask, last=True)

    def training_scores(self, step: Step) -> tuple[Tensor, Tensor | float]:
        """Pack short sequences into shared rows, so that little work is spent on padding."""
        if step.source is None:
            return super().training_scores(step)
        slots = step.history.mask.shape[1]
        taken, places = (
            torch.from_numpy(part).to(step.source) for part in pack(step.history.mask.cpu().numpy())
        )
        x = self.inputs(step.history).flatten(0, 1).index_select(0, taken.clamp(min=0))
        states = self.encode(x.unflatten(0, (-1, slots)), (taken // slots).view(-1, slots))
        return sequence_scores(states.flatten(0, 1).index_select(0, places[step.source]), step), 0.0


def pack(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lay histories end to end in rows of L slots, each whole in one row.

    Returns the old flat slot of each new one (-1 if it is empty), and the new slot of each old one.
    """
    slots, lengths = mask.shape[1], mask.sum(axis=1)
    ends, used = np.zeros(len(mask), np.int64), 0
    for history in np.argsort(-lengths, kind="stable").tolist():
        if lengths[history] > -used % slots:
            used += -used % slots
        used = ends[history] = used + lengths[history]
    places = (ends[:, None] + np.arange(-slots, 0)).ravel()
    taken = np.full(used + -used % slots, -1)
    taken[places[mask.ravel()]] = np.flatnonzero(mask)
    return taken, places
