"""The FRec networks that are trained and saved. They pick the fastest implementation of `encode`."""

import torch

from wearout.rankers.neural.kernels.encoder import FusedEncoder
from wearout.rankers.neural.kernels.onnx_encoder import encode_for_export
from wearout.rankers.neural.models.frec import FrecEncoding, FrecNetwork
from wearout.rankers.neural.models.frec_plus import FrecPlusNetwork
from wearout.rankers.neural.network import History, Items, Sizes
from wearout.rankers.neural.settings import FrecSettings


class FusedFrec(FrecNetwork):
    """FRec with compiled kernels on a CPU, and a layout suited to ONNX Runtime when it is exported."""

    any_length = True

    def __init__(self, settings: FrecSettings, sizes: Sizes, extra_features: int = 0):
        super().__init__(settings, sizes, extra_features)
        self.fused_encoder = FusedEncoder(self)

    @property
    def has_own_threads(self) -> bool:
        return self.settings.fused and self.offset.is_cpu

    def encode(self, history: History, candidates: Items) -> FrecEncoding:
        if torch.jit.is_tracing():
            return encode_for_export(self, history, candidates)
        if self.has_own_threads and history.packed.dim() == 2:  # Export checks give no packed vectors.
            return self.fused_encoder(self, history, candidates)
        return super().encode(history, candidates)


class FusedFrecPlus(FrecPlusNetwork, FusedFrec):
    """`frec-plus` on top of that fast `encode`."""
