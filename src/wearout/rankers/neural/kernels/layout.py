"""Where FRec's kernels keep each weight and each intermediate value, as offsets into flat arrays."""

from itertools import accumulate, pairwise

import numba
import numpy as np

from wearout.rankers.neural.settings import FrecSettings


def make_layout(settings: FrecSettings, g: int, marks: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the layout, as an array of one record, and the channels before and after each convolution.

    The record holds the network's sizes, the offset of each value within its area, and under each area's own
    name its total size. Gradients are laid out like their values.

    Args:
        settings: The network's settings.
        g: The channels of the similarity matrix.
        marks: Whether clicked events get a learned mark added to their vectors.
    """
    d, k, t, layers = settings.width, settings.interests, settings.window, settings.cross_layers
    slots, m, span = settings.history_length, settings.width // 2, settings.kernel_width
    channels = [2 * g, *settings.channels]
    widest = max(3 * d, 2 * t, *channels)
    fields = {
        "d": d, "k": k, "g": g, "window": t, "span": span, "layers": layers, "attention_width": m,
        "convolutions": len(settings.channels), "marks": marks,
        "crossed": settings.cross, "fusion": settings.fusion, "gated": settings.fatigue_gates,
    }  # fmt: skip
    areas = {
        # The weights, in the order in which `FusedEncoder` joins them. Matrices are counted in floats,
        # and the other three areas in SIMD vectors.
        "matrices": {
            "w_attend": m * d, "w_attend_out": k * m, "w_p": layers * t * t, "w_mlp2": 2 * t * t,
            "w_q": layers * g * g, "w_mlp3": 2 * g * g,
            "w_input": 3 * d * d, "w_state": 3 * d * d, "w_fatigue": 2 * d * channels[-1],
            "w_convolve": span * sum(before * after for before, after in pairwise(channels)),
        },
        "vectors": {
            "b_attend": m, "b_mlp2": t, "w_mlp2_out": t, "b_mlp3": g, "w_mlp3_out": g, "b_mlp3_out": 1,
            "b_input": 3 * d, "mark": d, "zero": widest,
        },
        # What a tile computes once for its histories. `inverse` is 1 / |H_k|, `directions` H_k / |H_k|,
        # `projected` each event's product with those, and `inputs` the W x + b of equation 8.
        "history": {
            "mask": slots, "clicked": slots, "x": slots * d, "marked": marks * slots * d,
            "attend": slots * m, "attention": slots * k, "interests": k * d, "inverse": k,
            "directions": k * d, "projected": t * k, "inputs": 3 * t * d,
        },
        # What it computes for each candidate. `p` holds [P_C, P_0]. `activations` holds [Q_C, Q_0] and then
        # each convolution's output. The `_saved` values are the cross layers', kept for the backward pass.
        "candidate": {
            "e": d, "spare": d, "distance": t * k, "p": 2 * k * t, "p_saved": 2 * layers * k * t,
            "mlp2_hidden": k * t, "weights": k,
            "q_saved": 2 * layers * t * g, "mlp3_hidden": t * g, "event_fatigue": t,
            "states": (t + 1) * d, "gates": 3 * t * d, "reset": t * d,
            "activations": (span - 1 + t) * sum(channels),
        },
    }  # fmt: skip
    for area, parts in areas.items():
        fields |= zip((*parts, area), accumulate(parts.values(), initial=0), strict=True)
    if not marks:
        fields["marked"] = fields["x"]
    return np.array([tuple(fields.values())], [(name, np.int64) for name in fields]), np.array(channels)


COMMON_ARGUMENTS = (
    numba.from_dtype(make_layout(FrecSettings.model_construct(), 1, False)[0].dtype)[::1],  # The layout.
    numba.int64[::1],  # The channels before and after each convolution.
    numba.float32[::1],  # The matrices.
    numba.float32[:, ::1],  # The biases and other vectors, each value repeated in every lane.
    numba.int64[:, ::1],  # Each tile's histories, longest first, then -1.
    numba.int64[::1],  # Where each history's events start.
    numba.float32[:, :, ::1],  # The workspace of each tile.
    numba.int64[::1],  # The tiles to work on.
)
"""The arguments that both kernels begin with."""
