"""The forward pass of FRec's equations 1 to 9, as a Numba kernel.

Throughout, `at` is the record of sizes and offsets from `make_layout`. It indexes four areas: `w` the weight
matrices, `v` the weight vectors, `h` a tile's values for its histories, and `c` those for one candidate. The
tile's longest history has `length` events, and the newest `n` of them are the window.
"""

from typing import Any

import numba
import numpy as np

from wearout.rankers.neural.kernels.layout import COMMON_ARGUMENTS
from wearout.rankers.neural.kernels.linalg import (
    add_scaled,
    clear,
    copy,
    dot,
    from_lane,
    matvec,
    routine,
    to_lane,
)
from wearout.rankers.neural.models.frec import EPSILON, SLOPE
from wearout.runtime.compiled import kernel
from wearout.runtime.simd import (
    LANES,
    FloatPointer,
    VectorPointer,
    exp,
    floats_of,
    if_positive,
    sigmoid,
    splat,
    sqrt,
    tanh,
    vectors_of,
)


@routine
def _leaky_relu(x: VectorPointer, count: int) -> None:
    for i in range(count):
        x[i] *= if_positive(x[i], 1, SLOPE)


@routine
def _softmax(x: VectorPointer, step: int, count: int) -> None:
    """A softmax, in place, over `count` values that lie `step` apart."""
    top, total = x[0], splat(0)
    for i in range(count):
        top = if_positive(x[i * step] - top, x[i * step], top)
    for i in range(count):
        x[i * step] = exp(x[i * step] - top)
        total += x[i * step]
    for i in range(count):
        x[i * step] /= total


@routine
def _history(at: Any, w: FloatPointer, v: VectorPointer, h: VectorPointer, length: int, n: int) -> None:
    """Equation 1, and the parts of equations 2 and 8 that all candidates share."""
    d, k, m, zero = at.d, at.k, at.attention_width, v + at.zero
    x, marked, attention = h + at.x, h + at.marked, h + at.attention
    for t in range(length):
        if at.marks:
            copy(marked + t * d, x + t * d, d)
            add_scaled(marked + t * d, h[at.clicked + t], v + at.mark, d)
        hidden = h + (at.attend + t * m)
        matvec(hidden, v + at.b_attend, w + at.w_attend, d, 1, m, d, marked + t * d)
        for j in range(m):
            hidden[j] = tanh(hidden[j])
        matvec(attention + t * k, zero, w + at.w_attend_out, m, 1, k, m, hidden)
        for i in range(k):
            attention[t * k + i] = if_positive(h[at.mask + t], attention[t * k + i], -1e30)
    for i in range(k):
        interest, direction = h + (at.interests + i * d), h + (at.directions + i * d)
        _softmax(attention + i, k, length)
        clear(interest, d)
        for t in range(length):
            attention[t * k + i] *= h[at.mask + t]
            add_scaled(interest, attention[t * k + i], marked + t * d, d)
        h[at.inverse + i] = 1 / sqrt(dot(interest, interest, d) + EPSILON)
        clear(direction, d)
        add_scaled(direction, h[at.inverse + i], interest, d)
        for t in range(n):
            h[at.projected + t * k + i] = dot(x + (length - n + t) * d, direction, d)
    for t in range(n):
        event = marked + (length - n + t) * d
        matvec(h + (at.inputs + 3 * t * d), v + at.b_input, w + at.w_input, d, 1, 3 * d, d, event)


@routine
def _cross(
    at: Any,
    matrix: FloatPointer,
    zero: VectorPointer,
    size: int,
    count: int,
    out: VectorPointer,
    saved: VectorPointer,
) -> None:
    """Equations 4 and 6: fill X_C in `count` pairs [X_C, X_0]. `saved` gets each layer's [X_c, W X_c]."""
    for i in range(count):
        x = out + 2 * i * size
        copy(x, x + size, size)
        for layer in range(at.layers):
            before = saved + 2 * (layer * count + i) * size
            mixed = before + size
            copy(before, x, size)
            matvec(mixed, zero, matrix + layer * size * size, size, 1, size, size, before)
            for j in range(size):
                x[j] = (
                    x[size + j] * mixed[j] + x[j]
                    if at.crossed
                    else mixed[j] * if_positive(mixed[j], 1, SLOPE)
                )


@routine
def _scalar_mlp(
    matrix: FloatPointer,
    bias: VectorPointer,
    last: VectorPointer,
    size: int,
    count: int,
    x: VectorPointer,
    hidden: VectorPointer,
    out: VectorPointer,
) -> None:
    """MLP2 or MLP3, for each of `count` inputs of length 2 * size."""
    for i in range(count):
        matvec(hidden + i * size, bias, matrix, 2 * size, 1, size, 2 * size, x + 2 * i * size)
        _leaky_relu(hidden + i * size, size)
        out[i] = dot(hidden + i * size, last, size)


@routine
def _similarity(
    at: Any, w: FloatPointer, v: VectorPointer, h: VectorPointer, c: VectorPointer, first: int, n: int
) -> None:
    """Equations 2, 4 to 6 and 9. The window starts at the history's event `first`."""
    d, k, g, window, zero = at.d, at.k, at.g, at.window, v + at.zero
    q = c + (at.activations + (at.span - 1) * 2 * g)
    for i in range(k):
        target, p = dot(c + at.e, h + (at.directions + i * d), d), c + (at.p + (2 * i + 1) * window)
        clear(p, window - n)
        for t in range(n):
            distance = c[at.distance + t * k + i] = target - h[at.projected + t * k + i]
            similar = h[at.mask + first + t] / (1 + distance * if_positive(distance, 1, -1))
            p[window - n + t] = q[(2 * t + 1) * g + i] = similar
        c[at.weights + i] = splat(0)
    if at.fusion:
        _cross(at, w + at.w_p, zero, window, k, c + at.p, c + at.p_saved)
        _scalar_mlp(
            w + at.w_mlp2,
            v + at.b_mlp2,
            v + at.w_mlp2_out,
            window,
            k,
            c + at.p,
            c + at.mlp2_hidden,
            c + at.weights,
        )
    _softmax(c + at.weights, 1, k)
    clear(c + at.states, d)
    for i in range(k):
        add_scaled(c + at.states, c[at.weights + i], h + (at.interests + i * d), d)
    _cross(at, w + at.w_q, zero, g, n, q, c + at.q_saved)
    _scalar_mlp(
        w + at.w_mlp3, v + at.b_mlp3, v + at.w_mlp3_out, g, n, q, c + at.mlp3_hidden, c + at.event_fatigue
    )
    for t in range(n):
        c[at.event_fatigue + t] = (c[at.event_fatigue + t] + v[at.b_mlp3_out]) * h[at.mask + first + t]


@routine
def _recurrence(
    at: Any,
    channels: np.ndarray,
    w: FloatPointer,
    v: VectorPointer,
    h: VectorPointer,
    c: VectorPointer,
    first: int,
    n: int,
) -> None:
    """Equations 7 and 8.

    The time steps lie one after another, behind `span - 1` steps of zeros. A convolution's input at one step
    is therefore contiguous, and its filters act as one matrix.
    """
    d, lead = at.d, at.span - 1
    q, filters, width = c + at.activations, w + at.w_convolve, channels[0]
    clear(q, lead * width)
    for layer in range(at.convolutions * at.gated):
        after, out, reach = channels[layer + 1], q + (lead + at.window) * width, at.span * width
        clear(out, lead * after)
        for t in range(n):
            step, skip = out + (lead + t) * after, max(lead - t, 0) * width
            matvec(
                step,
                v + at.zero,
                filters + skip,
                reach,
                1,
                after,
                reach - skip,
                q + (t * width + skip),
                step + after,
            )
            _leaky_relu(step, after)
        q, filters, width = out, filters + after * reach, after
    for t in range(n):
        state, gates, inputs = (
            c + (at.states + t * d),
            c + (at.gates + 3 * t * d),
            h + (at.inputs + 3 * t * d),
        )
        matvec(gates, inputs, w + at.w_state, d, 1, 2 * d, d, state, gates + 2 * d)
        if at.gated:
            matvec(gates, gates, w + at.w_fatigue, width, 1, 2 * d, width, q + (lead + t) * width)
        real, reset = h[at.mask + first + t], c + at.spare
        for j in range(d):
            gates[j] = sigmoid(gates[j]) * real
            gates[d + j] = sigmoid(gates[d + j])
            reset[j] = gates[d + j] * state[j]
        matvec(gates + 2 * d, inputs + 2 * d, w + (at.w_state + 2 * d * d), d, 1, d, d, reset, state + d)
        for j in range(d):
            proposal = gates[2 * d + j] = tanh(gates[2 * d + j])
            state[d + j] = state[j] + gates[j] * (proposal - state[j])


@kernel(
    *COMMON_ARGUMENTS,
    *(numba.float32[:, ::1], numba.float32[::1], numba.float32[:, :, ::1], numba.boolean[:, :, ::1]),
    *(numba.boolean, numba.float32[:, :, ::1], numba.float32[:, :, ::1]),
    *(numba.float32[:, :, ::1], numba.float32[:, :, ::1]),
)
def forward(
    layouts: np.ndarray,
    channels: np.ndarray,
    matrices: np.ndarray,
    vectors: np.ndarray,
    members: np.ndarray,
    offsets: np.ndarray,
    memory: np.ndarray,
    tiles: np.ndarray,
    events: np.ndarray,
    clicked: np.ndarray,
    candidates: np.ndarray,
    repeats: np.ndarray,
    keep: bool,
    features: np.ndarray,
    event_fatigue: np.ndarray,
    interests: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Encode the histories of `tiles` into the last four arguments, the fields of a `FrecEncoding`.

    With `keep`, every tile and candidate leaves its intermediate values in `memory` for the backward pass.
    Otherwise they all reuse one part of it.
    """
    at, w, v = layouts[0], floats_of(matrices), vectors_of(vectors)
    d, k, g, count, slots = at.d, at.k, at.g, candidates.shape[1], event_fatigue.shape[2]
    for place in range(len(tiles)):
        tile = tiles[place]
        h = vectors_of(memory) + (tile if keep else tiles[0]) * memory.shape[1]
        length = max(offsets[members[tile, 0] + 1] - offsets[members[tile, 0]], 1)
        n, lanes = min(length, at.window), 0
        clear(h + at.mask, length)
        clear(h + at.clicked, length)
        clear(h + at.x, length * d)
        while lanes < LANES and members[tile, lanes] >= 0:
            start, stop = offsets[members[tile, lanes]], offsets[members[tile, lanes] + 1]
            padding = length - (stop - start)
            to_lane(h + (at.x + padding * d), lanes, floats_of(events) + start * d, (stop - start) * d)
            to_lane(h + (at.clicked + padding), lanes, floats_of(clicked) + start, stop - start)
            for t in range(padding, length):
                floats_of(h + (at.mask + t))[lanes] = 1
            lanes += 1
        _history(at, w, v, h, length, n)
        for lane in range(lanes):
            from_lane(floats_of(interests) + members[tile, lane] * k * d, h + at.interests, lane, k * d)
        for number in range(count):
            c = h + (at.history + keep * number * at.candidate)
            clear(c + at.e, d)
            for lane in range(lanes):
                to_lane(c + at.e, lane, floats_of(candidates) + (members[tile, lane] * count + number) * d, d)
            for t in range(n if g > k else 0):
                exposure = c + (at.activations + (at.span + t) * 2 * g - 2)
                exposure[0], exposure[1] = splat(0), h[at.clicked + length - n + t]
                for lane in range(lanes):
                    floats_of(exposure)[lane] = repeats[members[tile, lane], number, slots - n + t]
            _similarity(at, w, v, h, c, length - n, n)
            _recurrence(at, channels, w, v, h, c, length - n, n)
            for lane in range(lanes):
                pair = members[tile, lane] * count + number
                out = floats_of(features) + 3 * pair * d
                from_lane(out, c + at.states, lane, d)
                from_lane(out + d, c + (at.states + n * d), lane, d)
                from_lane(out + 2 * d, c + at.e, lane, d)
                from_lane(floats_of(event_fatigue) + ((pair + 1) * slots - n), c + at.event_fatigue, lane, n)
                from_lane(floats_of(weights) + pair * k, c + at.weights, lane, k)
