"""Ways of attending over a history."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from wearout.rankers.neural.kernels.batching import can_use_kernels
from wearout.rankers.neural.kernels.dice import ActivationUnitKernel
from wearout.rankers.neural.models.layers import Dice
from wearout.rankers.neural.network import masked_softmax


class ActivationUnit(nn.Module):
    """DIN's MLP on [x, q, x - q, x * q], with one hidden layer and Dice.

    A linear layer's part for x - q folds into its parts for x and q, so it has none of its own.
    """

    def __init__(self, width: int, hidden: int):
        super().__init__()
        self.event, self.product = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.query, self.dice, self.out = nn.Linear(width, hidden), Dice(hidden), nn.Linear(hidden, 1)

    def forward(self, x: Tensor, queries: Tensor, mask: Tensor) -> Tensor:
        """x [B, L, d], queries [B, C, d] -> weights [B, C, L], zero on padding."""
        start, real = self.query(queries), mask[:, None]
        if can_use_kernels(x):
            outer_layer = self.out.weight * torch.stack((self.dice.slope, 1 - self.dice.slope))
            matrices = self.event.weight, self.product.weight, outer_layer
            return (
                ActivationUnitKernel.apply(x, queries, start, *matrices, mask, self.dice.norm) + self.out.bias
            ) * real
        hidden = self.product(x[:, None] * queries[:, :, None]) + self.event(x)[:, None] + start[:, :, None]
        if not self.training:
            return self.out(self.dice(hidden))[..., 0] * real
        real = real.expand(hidden.shape[:3])  # Padding must stay out of Dice's moments.
        return hidden.new_zeros(real.shape).masked_scatter(real, self.out(self.dice(hidden[real])))


class BilinearAttention(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.match = nn.Linear(width, width, bias=False)
        # The query starts by looking for its like, whatever the scale of new embeddings.
        self.match.weight.data += torch.eye(width)

    def forward(self, states: Tensor, queries: Tensor, mask: Tensor) -> Tensor:
        """softmax over l of h_l W q: states [B, L, d], queries [B, C, d] -> [B, C, L]."""
        return masked_softmax(self.match(queries) @ states.transpose(1, 2), mask[:, None], 2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.width, self.heads = width, heads
        self.inputs, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, attention_bias: Tensor, last: bool = False) -> Tensor:
        """x [B, L, d] -> [B, L, d], or only the last slot's [B, 1, d]. `attention_bias` comes from `attention_bias_for`."""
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


def attention_bias_for(allowed: Tensor) -> Tensor:
    """What to add to attention's logits, given bool [B, L or 1, L]: whether a slot may look at another."""
    return (~allowed[:, None]).float() * -1e9
