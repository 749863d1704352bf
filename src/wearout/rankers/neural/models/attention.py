"""Attention layers: from a candidate to the events of a history, and among the events themselves."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from wearout.rankers.neural.models.layers import Dice, mlp
from wearout.rankers.neural.network import masked_softmax


class ActivationUnit(nn.Module):
    """DIN's attention: an MLP on [x, q, x - q, x * q] gives a weight to each pair of event x and query q.

    The first layer's weights for x - q fold into those for x and q, so it has none of its own.
    """

    def __init__(self, width: int, hidden: tuple[int, ...], activation: Callable[[int], nn.Module] = Dice):
        super().__init__()
        self.event = nn.Linear(width, hidden[0], bias=False)
        self.query = nn.Linear(width, hidden[0])
        self.product = nn.Linear(width, hidden[0], bias=False)
        self.rest = nn.Sequential(activation(hidden[0]), *mlp(hidden[0], hidden[1:], activation))

    def forward(self, x: Tensor, queries: Tensor, mask: Tensor) -> Tensor:
        """x [B, L, d], queries [B, C, d] -> weights [B, C, L], zero on padding."""
        if torch.jit.is_tracing():  # An exported graph weighs every slot, and then masks the padding.
            weights = self._weigh(x[:, :, None], queries[:, None], self.query(queries)[:, None])
            return weights.transpose(1, 2) * mask[:, None]
        # Leaving out the padding saves time, and keeps it out of Dice's batch statistics.
        events = mask.flatten().nonzero()[:, 0]
        history = events // mask.shape[1]
        weights = self._weigh(
            x.flatten(0, 1).index_select(0, events)[:, None],
            queries.index_select(0, history),
            self.query(queries).index_select(0, history),
        )
        padded = weights.new_zeros(mask.numel(), queries.shape[1]).index_copy_(0, events, weights)
        return padded.unflatten(0, mask.shape).transpose(1, 2)

    def _weigh(self, x: Tensor, queries: Tensor, projected_queries: Tensor) -> Tensor:
        return self.rest(self.product(x * queries) + self.event(x) + projected_queries)[..., 0]


class SoftmaxAttention(ActivationUnit):
    """An `ActivationUnit` whose weights go through a softmax over each history's events."""

    def forward(self, x: Tensor, queries: Tensor, mask: Tensor) -> Tensor:
        return masked_softmax(super().forward(x, queries, mask), mask[:, None], 2)


class SelfAttention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, width: int, heads: int):
        super().__init__()
        self.width, self.heads = width, heads
        self.inputs, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, attention_bias: Tensor, last: bool = False) -> Tensor:
        """x [B, L, d] -> [B, L, d], or [B, 1, d] if only the `last` slot is wanted.

        `attention_bias` comes from `causal_attention_bias`.
        """
        if last:
            (w_q, w_kv), (b_q, b_kv) = (
                p.split([self.width, 2 * self.width]) for p in self.inputs.parameters()
            )
            parts = linear(x[:, -1:], w_q, b_q), *linear(x, w_kv, b_kv).split(self.width, 2)
            attention_bias = attention_bias[:, :, -1:]
        else:
            parts = self.inputs(x).split(self.width, 2)
        shape = (x.shape[0], -1, self.heads, self.width // self.heads)
        q, k, v = (part.reshape(shape).transpose(1, 2) for part in parts)
        return self.out(scaled_dot_product_attention(q, k, v, attention_bias).transpose(1, 2).flatten(2))


def causal_attention_bias(sequence: Tensor) -> Tensor:
    """An additive mask that lets a slot attend to itself and to earlier slots of the same sequence.

    `sequence` [B, L] labels the slots. The history mask will do, since it tells padding from events.
    """
    slots = torch.arange(sequence.shape[1], device=sequence.device)
    allowed = (sequence[:, :, None] == sequence[:, None]) & (slots[:, None] >= slots)
    return (~allowed[:, None]).float() * -1e9
