"""The kernels behind one autograd function."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from wearout.rankers.neural.kernels.backward import backward
from wearout.rankers.neural.kernels.forward import forward
from wearout.rankers.neural.kernels.plan import make_plan
from wearout.rankers.neural.kernels.simd import empty_rows
from wearout.rankers.neural.kernels.tiles import array, members_of
from wearout.rankers.neural.models.frec import FrecNetwork, Reading
from wearout.rankers.neural.network import History, Items
from wearout.runtime.threads import in_threads


class FusedReader:
    """Stands in for `FrecNetwork.read`. The interests and their weights come back without gradients."""

    def __init__(self, network: FrecNetwork, threads: int):
        self.threads = threads
        self.plan, self.channels = make_plan(
            network.settings, network.channels, network.click_mark is not None
        )
        self.spare: np.ndarray | None = None
        """The room of the last finished pass. Fresh memory would cost page faults in every step."""

    def __call__(self, network: FrecNetwork, history: History, candidates: Items) -> Reading:
        interests, fusion, tiredness = network.interests, network.fusion, network.tiredness
        matrices = [
            *(interests.hidden, interests.out),
            *(*fusion.cross.layers, fusion.mlp.hidden, *network.cross.layers),
            *(tiredness.hidden, network.recurrent.w, network.recurrent.u, network.recurrent.v),
        ]
        weights: list[Any] = [layer.weight for layer in matrices]
        weights += [layer.weight.mT for layer in network.convolutions.layers]
        vectors = [
            *(interests.hidden.bias, fusion.mlp.hidden.bias, fusion.mlp.out.weight[0], tiredness.hidden.bias),
            *(tiredness.out.weight[0], tiredness.out.bias, network.recurrent.w.bias),
            *([] if network.click_mark is None else [network.click_mark]),
        ]
        repeats = (
            network.repeats(history, candidates) if network.sizes.impressions else torch.zeros(1, 1, 1) > 0
        )
        return Reading(
            *_Read.apply(
                *(torch.cat([weight.flatten() for weight in weights]), torch.cat(vectors)),
                *(history.packed, candidates.vectors, self, history, repeats, torch.is_grad_enabled()),
            )
        )

    def take_room(self, tiles: int, candidates: int) -> np.ndarray:
        rows = int(self.plan["history"][0] + candidates * self.plan["candidate"][0])
        room, self.spare = self.spare, None
        if room is None or room.shape[0] < tiles or room.shape[1] < rows:
            return empty_rows(tiles, rows)
        return room

    def share_out(self, steps: np.ndarray) -> list[np.ndarray]:
        """Tiles for each thread, by their windows' lengths. Timing plays no part, so sums repeat exactly."""
        shares: list[list[int]] = [[] for _ in range(min(self.threads, len(steps)))]
        loads = [0] * len(shares)
        for tile, cost in enumerate(steps.tolist()):
            lightest = loads.index(min(loads))
            shares[lightest].append(tile)
            loads[lightest] += cost + 3
        return [np.array(share) for share in shares]


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        matrices: Tensor,
        vectors: Tensor,
        events: Tensor,
        candidates: Tensor,
        reader: FusedReader,
        history: History,
        repeats: Tensor,
        keep: bool,
    ) -> tuple[Tensor, ...]:
        at, mask = reader.plan[0], history.mask.numpy()
        histories, count, d = candidates.shape
        lengths = mask.sum(axis=1)
        if mask.shape[1] > at["clicked"] - at["mask"] or lengths.sum() != len(events) or d != at["d"]:
            # The kernels check no bounds.
            raise ValueError("The histories do not fit the network's settings.")
        members, offsets = members_of(lengths), np.append(0, lengths.cumsum())
        spread = empty_rows(at["vectors"])
        spread[: len(vectors)], spread[len(vectors) :] = array(vectors)[:, None], 0
        room = reader.take_room(len(members), count if keep else 1)
        tiles = reader.plan, reader.channels, array(matrices), spread, members, offsets, room
        shares = reader.share_out(np.minimum(lengths[members[:, 0]], at["window"]))
        inputs = (array(events), history.clicked.numpy()[mask], array(candidates), array(repeats))
        outputs = (
            torch.empty(histories, count, 3 * d),
            torch.zeros(histories, count, min(mask.shape[1], at["window"])),
            torch.empty(histories, at["k"], d),
            torch.empty(histories, count, at["k"]),
        )
        arrays = [output.numpy() for output in outputs]
        in_threads(lambda share: forward(*tiles, share, *inputs, keep, *arrays), shares)
        if keep:
            context.kept = reader, tiles, shares, len(vectors), events.shape, candidates.shape
        else:
            reader.spare = room
        context.mark_non_differentiable(*outputs[2:])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(
        context: Any, dfeatures: Tensor, dtiredness: Tensor, *_: Tensor
    ) -> tuple[Tensor | None, ...]:
        reader, tiles, shares, vectors, *shapes = context.kept
        del context.kept
        at, given = reader.plan[0], (array(dfeatures), array(dtiredness))
        dinputs = [torch.empty(shape) for shape in shapes]
        arrays = [gradient.numpy() for gradient in dinputs]

        def run(share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            dmatrices, dvectors = np.zeros(at["matrices"] + 3, np.float32), empty_rows(at["vectors"])
            dvectors[:] = 0
            scratch = empty_rows(at["history"] + at["candidate"])
            backward(*tiles, share, *given, scratch, dmatrices, dvectors, *arrays)
            return dmatrices[:-3], dvectors[:vectors].sum(axis=1)

        dweights = [
            torch.from_numpy(np.sum(parts, axis=0)) for parts in zip(*in_threads(run, shares), strict=True)
        ]
        reader.spare = tiles[-1]
        return *dweights, *dinputs, None, None, None, None
