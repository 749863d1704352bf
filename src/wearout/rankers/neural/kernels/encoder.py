"""The PyTorch autograd function that runs FRec's forward and backward kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from wearout.rankers.neural.kernels.backward import backward
from wearout.rankers.neural.kernels.forward import forward
from wearout.rankers.neural.kernels.layout import make_layout
from wearout.rankers.neural.models.frec import FrecEncoding, FrecNetwork
from wearout.rankers.neural.network import History, Items
from wearout.runtime.simd import LANES, empty_vectors
from wearout.runtime.threads import in_threads

SHARDS = 8
"""The most tasks that a batch is split into, and so the most cores that the kernels use.

Each shard sums its own gradients, and the shards' sums are added in order. Their number is fixed so that the
rounding, and with it the trained network, is the same on any number of cores.
"""


class FusedEncoder:
    """Replaces `FrecNetwork.encode` on a CPU. The interests and their weights come without gradients."""

    def __init__(self, network: FrecNetwork):
        self.layout, self.channels = make_layout(
            network.settings, network.channels, network.click_mark is not None
        )
        self.spare: np.ndarray | None = None
        """The workspace of the last finished pass. Reusing it avoids page faults in every step."""

    def __call__(self, network: FrecNetwork, history: History, candidates: Items) -> FrecEncoding:
        matrices, vectors = _flat_weights(network)
        if network.sizes.impressions:
            repeats = network.repeats(history, candidates)
        else:
            repeats = torch.zeros(1, 1, 1, dtype=torch.bool)  # The kernel does not read it.
        keep = torch.is_grad_enabled()
        outputs = _EncodeKernel.apply(
            matrices, vectors, history.packed, candidates.vectors, self, history, repeats, keep
        )
        return FrecEncoding(*outputs)

    def take_workspace(self, tiles: int, candidates: int) -> np.ndarray:
        """Memory for the intermediate values of so many tiles, with so many candidates each."""
        rows = int(self.layout["history"][0] + candidates * self.layout["candidate"][0])
        memory, self.spare = self.spare, None
        if memory is None or memory.shape[0] < tiles or memory.shape[1] < rows:
            return empty_vectors(tiles, rows)
        return memory


def _flat_weights(network: FrecNetwork) -> tuple[Tensor, Tensor]:
    """The network's weight matrices and vectors, each joined into one tensor in `make_layout`'s order."""
    mlp1, mlp2, mlp3, unit = network.interests, network.fusion.mlp, network.fatigue_mlp, network.recurrent
    layers = [mlp1.hidden, mlp1.out, *network.fusion.cross.layers, mlp2.hidden]
    layers += [*network.cross.layers, mlp3.hidden, unit.w, unit.u, unit.v]
    matrices: list[Any] = [layer.weight for layer in layers]
    matrices += [layer.weight.mT for layer in network.convolutions.layers]
    vectors = [mlp1.hidden.bias, mlp2.hidden.bias, mlp2.out.weight[0]]
    vectors += [mlp3.hidden.bias, mlp3.out.weight[0], mlp3.out.bias, unit.w.bias]
    if network.click_mark is not None:
        vectors.append(network.click_mark)
    return torch.cat([matrix.flatten() for matrix in matrices]), torch.cat(vectors)


def _tiles(lengths: np.ndarray) -> np.ndarray:
    """Group histories of similar length: their indices [tiles, LANES], longest first, filled up with -1."""
    order = np.argsort(-lengths, kind="stable")
    return np.append(order, np.full(-len(lengths) % LANES, -1)).reshape(-1, LANES)


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


class _EncodeKernel(torch.autograd.Function):
    """Equations 1 to 9 as one differentiable operation. `matrices` and `vectors` are `_flat_weights`."""

    @staticmethod
    def forward(
        context: Any,
        matrices: Tensor,
        vectors: Tensor,
        events: Tensor,
        candidates: Tensor,
        encoder: FusedEncoder,
        history: History,
        repeats: Tensor,
        keep: bool,
    ) -> tuple[Tensor, ...]:
        at, mask = encoder.layout[0], history.mask.numpy()
        histories, count, d = candidates.shape
        lengths = mask.sum(axis=1)
        if mask.shape[1] > at["clicked"] - at["mask"] or lengths.sum() != len(events) or d != at["d"]:
            # The kernels check no bounds.
            raise ValueError("The histories do not fit the network's settings.")
        members, offsets = _tiles(lengths), np.append(0, lengths.cumsum())
        spread = empty_vectors(at["vectors"])
        spread[: len(vectors)], spread[len(vectors) :] = _as_array(vectors)[:, None], 0
        memory = encoder.take_workspace(len(members), count if keep else 1)
        common = (encoder.layout, encoder.channels, _as_array(matrices), spread, members, offsets, memory)
        shards = [np.arange(first, len(members), SHARDS) for first in range(min(SHARDS, len(members)))]
        inputs = (_as_array(events), history.clicked.numpy()[mask], _as_array(candidates), _as_array(repeats))
        outputs = (
            torch.empty(histories, count, 3 * d),
            torch.zeros(histories, count, min(mask.shape[1], at["window"])),
            torch.empty(histories, at["k"], d),
            torch.empty(histories, count, at["k"]),
        )
        arrays = [output.numpy() for output in outputs]
        in_threads(lambda shard: forward(*common, shard, *inputs, keep, *arrays), shards)
        if keep:
            context.saved = encoder, common, shards, len(vectors), events.shape, candidates.shape
        else:
            encoder.spare = memory
        context.mark_non_differentiable(*outputs[2:])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(
        context: Any, dfeatures: Tensor, devent_fatigue: Tensor, *_: Tensor
    ) -> tuple[Tensor | None, ...]:
        encoder, common, shards, vectors, *shapes = context.saved
        del context.saved
        at, given = encoder.layout[0], (_as_array(dfeatures), _as_array(devent_fatigue))
        dinputs = [torch.empty(shape) for shape in shapes]
        arrays = [gradient.numpy() for gradient in dinputs]

        def run(shard: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            dmatrices, dvectors = np.zeros(at["matrices"] + 3, np.float32), empty_vectors(at["vectors"])
            dvectors[:] = 0
            scratch = empty_vectors(at["history"] + at["candidate"])
            backward(*common, shard, *given, scratch, dmatrices, dvectors, *arrays)
            return dmatrices[:-3], dvectors[:vectors].sum(axis=1)

        dweights = [
            torch.from_numpy(np.sum(parts, axis=0)) for parts in zip(*in_threads(run, shards), strict=True)
        ]
        encoder.spare = common[-1]
        return *dweights, *dinputs, None, None, None, None
