"""The kernels behind one autograd function."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from wearout.rankers.neural.kernels.backward import backward
from wearout.rankers.neural.kernels.batching import as_array, group_by_length
from wearout.rankers.neural.kernels.forward import forward
from wearout.rankers.neural.kernels.layout import make_layout
from wearout.rankers.neural.kernels.simd import empty_vectors
from wearout.rankers.neural.models.frec import FrecEncoding, FrecNetwork
from wearout.rankers.neural.network import History, Items
from wearout.runtime.threads import in_threads


class FusedEncoder:
    """Stands in for `FrecNetwork.encode`. The interests and their weights come back without gradients."""

    def __init__(self, network: FrecNetwork, threads: int):
        self.threads = threads
        self.layout, self.channels = make_layout(
            network.settings, network.channels, network.click_mark is not None
        )
        self.spare: np.ndarray | None = None
        """The room of the last finished pass. Fresh memory would cost page faults in every step."""

    def __call__(self, network: FrecNetwork, history: History, candidates: Items) -> FrecEncoding:
        interests, fusion, fatigue_mlp = network.interests, network.fusion, network.fatigue_mlp
        matrices = [
            *(interests.hidden, interests.out),
            *(*fusion.cross.layers, fusion.mlp.hidden, *network.cross.layers),
            *(fatigue_mlp.hidden, network.recurrent.w, network.recurrent.u, network.recurrent.v),
        ]
        weights: list[Any] = [layer.weight for layer in matrices]
        weights += [layer.weight.mT for layer in network.convolutions.layers]
        vectors = [
            *(
                interests.hidden.bias,
                fusion.mlp.hidden.bias,
                fusion.mlp.out.weight[0],
                fatigue_mlp.hidden.bias,
            ),
            *(fatigue_mlp.out.weight[0], fatigue_mlp.out.bias, network.recurrent.w.bias),
            *([] if network.click_mark is None else [network.click_mark]),
        ]
        repeats = (
            network.repeats(history, candidates) if network.sizes.impressions else torch.zeros(1, 1, 1) > 0
        )
        return FrecEncoding(
            *_EncodeKernel.apply(
                *(torch.cat([weight.flatten() for weight in weights]), torch.cat(vectors)),
                *(history.packed, candidates.vectors, self, history, repeats, torch.is_grad_enabled()),
            )
        )

    def take_workspace(self, tiles: int, candidates: int) -> np.ndarray:
        rows = int(self.layout["history"][0] + candidates * self.layout["candidate"][0])
        memory, self.spare = self.spare, None
        if memory is None or memory.shape[0] < tiles or memory.shape[1] < rows:
            return empty_vectors(tiles, rows)
        return memory

    def share_out(self, steps: np.ndarray) -> list[np.ndarray]:
        """Tiles for each thread, by their windows' lengths. Timing plays no part, so sums repeat exactly."""
        shards: list[list[int]] = [[] for _ in range(min(self.threads, len(steps)))]
        loads = [0] * len(shards)
        for tile, cost in enumerate(steps.tolist()):
            lightest = loads.index(min(loads))
            shards[lightest].append(tile)
            loads[lightest] += cost + 3
        return [np.array(shard) for shard in shards]


class _EncodeKernel(torch.autograd.Function):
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
        members, offsets = group_by_length(lengths), np.append(0, lengths.cumsum())
        spread = empty_vectors(at["vectors"])
        spread[: len(vectors)], spread[len(vectors) :] = as_array(vectors)[:, None], 0
        memory = encoder.take_workspace(len(members), count if keep else 1)
        tiles = (encoder.layout, encoder.channels, as_array(matrices), spread, members, offsets, memory)
        shards = encoder.share_out(np.minimum(lengths[members[:, 0]], at["window"]))
        inputs = (as_array(events), history.clicked.numpy()[mask], as_array(candidates), as_array(repeats))
        outputs = (
            torch.empty(histories, count, 3 * d),
            torch.zeros(histories, count, min(mask.shape[1], at["window"])),
            torch.empty(histories, at["k"], d),
            torch.empty(histories, count, at["k"]),
        )
        arrays = [output.numpy() for output in outputs]
        in_threads(lambda shard: forward(*tiles, shard, *inputs, keep, *arrays), shards)
        if keep:
            context.saved = encoder, tiles, shards, len(vectors), events.shape, candidates.shape
        else:
            encoder.spare = memory
        context.mark_non_differentiable(*outputs[2:])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(
        context: Any, dfeatures: Tensor, devent_fatigue: Tensor, *_: Tensor
    ) -> tuple[Tensor | None, ...]:
        encoder, tiles, shards, vectors, *shapes = context.saved
        del context.saved
        at, given = encoder.layout[0], (as_array(dfeatures), as_array(devent_fatigue))
        dinputs = [torch.empty(shape) for shape in shapes]
        arrays = [gradient.numpy() for gradient in dinputs]

        def run(shard: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            dmatrices, dvectors = np.zeros(at["matrices"] + 3, np.float32), empty_vectors(at["vectors"])
            dvectors[:] = 0
            scratch = empty_vectors(at["history"] + at["candidate"])
            backward(*tiles, shard, *given, scratch, dmatrices, dvectors, *arrays)
            return dmatrices[:-3], dvectors[:vectors].sum(axis=1)

        dweights = [
            torch.from_numpy(np.sum(parts, axis=0)) for parts in zip(*in_threads(run, shards), strict=True)
        ]
        encoder.spare = tiles[-1]
        return *dweights, *dinputs, None, None, None, None
