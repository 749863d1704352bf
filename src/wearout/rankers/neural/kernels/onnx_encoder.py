"""FRec's equations 1 to 9, rearranged for ONNX Runtime.

Channels come first and all N = B * C candidates last. Many small matrix products thus become one wide
product, the convolutions run over a single image, and the recurrence is a loop over the window's events.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, leaky_relu, pad

from wearout.rankers.neural.models.frec import (
    EPSILON,
    SLOPE,
    CrossLayers,
    FrecEncoding,
    FrecNetwork,
    ScalarMlp,
)
from wearout.rankers.neural.network import History, Items


def encode_for_export(network: FrecNetwork, history: History, candidates: Items) -> FrecEncoding:
    """The same result as `FrecNetwork.encode`, for tracing."""
    settings, e = network.settings, candidates.vectors
    window, (histories, count, d) = slice(-settings.window, None), e.shape
    x, real = network.events(history), history.mask[:, window].float().T  # [T, B]
    interests = network.interests(x, history.mask)
    directions = interests * ((interests * interests).sum(2, keepdim=True) + EPSILON).rsqrt()
    targets = (directions @ e.transpose(1, 2)).transpose(0, 1)[:, None]  # [K, 1, B, C]
    events = (directions @ history.vectors[:, window].transpose(1, 2)).permute(1, 2, 0)  # [K, T, B]
    similar = (real[..., None] / ((targets - events[..., None]).abs() + 1)).flatten(2)  # [K, T, N]

    if settings.fusion:
        padded = pad(similar, (0, 0, settings.window, 0))[:, window]
        logits = _scalar(network.fusion.mlp, _cross(network.fusion.cross, padded))[:, 0].T
    else:
        logits = similar[:, 0].T * 0
    weights = logits.softmax(1).reshape(histories, count, -1)
    long_term = weights @ interests

    if network.sizes.impressions:
        same = network.repeats(history, candidates).float().permute(2, 0, 1)
        clicked = history.clicked[:, window].T[..., None].expand_as(same)
        similar = torch.cat((similar, same.flatten(1)[None], clicked.flatten(1)[None]))
    crossed = _cross(network.cross, similar.flatten(1))  # [2G, T * N]
    event_fatigue = _scalar(network.fatigue_mlp, crossed).reshape(-1, histories, count) * real[..., None]

    q, v = crossed.reshape(1, 2 * network.channels, -1, histories * count), network.recurrent.v.weight
    if settings.fatigue_gates:
        lead = len(settings.channels) * (settings.kernel_width - 1)
        q = pad(q, (0, 0, lead, 0))  # Once for all layers, since zeros convolve to zeros.
        for layer in network.convolutions.layers:
            filters: Any = layer.weight
            q = leaky_relu(conv2d(q, filters[..., None]), SLOPE)
    else:
        q, v = q[:, :1], v[:, :1] * 0
    z, r, proposal = network.recurrent.w(x[:, window].transpose(0, 1)).split(settings.width, 2)
    # One history's inputs broadcast over its candidates inside the products. Several must be repeated.
    copies = 1 + (count - 1) * torch.as_tensor(histories > 1).long()
    inputs = (z + (real[..., None] - 1) * 1e4, r, proposal)  # The update gate is shut on padding.
    u_z, u_r, u_proposal = network.recurrent.u.weight.split(settings.width)
    short_term = _scripted()(
        long_term.flatten(0, 1),
        q.permute(0, 2, 3, 1).flatten(0, 1),
        *(part[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2) for part in inputs),
        *(torch.cat(pair, 1).T for pair in zip((u_z, u_r), v.split(settings.width), strict=True)),
        u_proposal.T,
    )
    features = torch.cat((long_term, short_term.reshape(histories, count, d), e), 2)
    return FrecEncoding(features, event_fatigue.permute(1, 2, 0), interests, weights)


def _cross(cross: CrossLayers, first: Tensor) -> Tensor:
    """`CrossLayers`, along the second last axis."""
    x = first
    for layer in cross.layers:
        mixed = layer.get_parameter("weight") @ x
        x = first * mixed + x if cross.crossed else leaky_relu(mixed, SLOPE)
    return torch.cat((x, first), -2)


def _scalar(mlp: ScalarMlp, x: Tensor) -> Tensor:
    """`ScalarMlp`, along the second last axis, which it keeps with size 1."""
    out = mlp.out.weight @ leaky_relu(mlp.hidden.weight @ x + mlp.hidden.bias[:, None], SLOPE)
    return out if mlp.out.bias is None else out + mlp.out.bias


def _recurrence(
    state: Tensor, q: Tensor, z_in: Tensor, r_in: Tensor, p_in: Tensor, w_z: Tensor, w_r: Tensor, w_p: Tensor
) -> Tensor:
    """Equation 8. Each `_in` is W x + b for every step, and each `w_` holds U, with V below it for a gate."""
    for t in range(q.size(0)):
        both = torch.cat((state, q[t]), 1)
        z = torch.sigmoid(torch.addmm(z_in[t], both, w_z))
        r = torch.sigmoid(torch.addmm(r_in[t], both, w_r))
        state = state + z * (torch.tanh(torch.addmm(p_in[t], r * state, w_p)) - state)
    return state


@cache
def _scripted() -> Callable[..., Tensor]:
    """Tracing would unroll the loop to a fixed length; a script keeps it a loop."""
    return torch.jit.script(_recurrence)
