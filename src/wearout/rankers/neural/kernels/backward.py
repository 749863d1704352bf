"""The backward pass of FRec's equations 1 to 9, as a Numba kernel.

Each function reverses the one of the same name in `forward.py`, which explains the names. A leading `d` marks
the gradient of the loss with respect to a value: `dh` is laid out like `h`, and so on.
"""

from typing import Any

import numba
import numpy as np

from wearout.rankers.neural.kernels.layout import COMMON_ARGUMENTS
from wearout.rankers.neural.kernels.linalg import (
    add_outer_products,
    add_scaled,
    clear,
    dot,
    from_lane,
    matvec,
    routine,
    to_lane,
)
from wearout.rankers.neural.models.frec import SLOPE
from wearout.runtime.compiled import kernel
from wearout.runtime.simd import LANES, FloatPointer, VectorPointer, floats_of, if_positive, splat, vectors_of


@routine
def _softmax(x: VectorPointer, dx: VectorPointer, step: int, count: int) -> None:
    """Turn `dx`, the gradient of a softmax's output `x`, into that of its input, in place."""
    mean = splat(0)
    for i in range(count):
        mean += x[i * step] * dx[i * step]
    for i in range(count):
        dx[i * step] = x[i * step] * (dx[i * step] - mean)


@routine
def _history(
    at: Any,
    w: FloatPointer,
    dw: FloatPointer,
    v: VectorPointer,
    dv: VectorPointer,
    h: VectorPointer,
    dh: VectorPointer,
    length: int,
    n: int,
) -> None:
    d, k, m, first = at.d, at.k, at.attention_width, length - n
    marked, dmarked, dattention = h + at.marked, dh + at.marked, dh + at.attention
    add_outer_products(dw + at.w_input, 3 * d, d, dh + at.inputs, 3 * d, marked + first * d, d, n)
    for t in range(n):
        dinputs, devent = dh + (at.inputs + 3 * t * d), dmarked + (first + t) * d
        add_scaled(dv + at.b_input, splat(1), dinputs, 3 * d)
        matvec(devent, devent, w + at.w_input, 1, d, d, 3 * d, dinputs)
    for i in range(k):
        direction, ddirection = h + (at.directions + i * d), dh + (at.directions + i * d)
        dinterest, inverse = dh + (at.interests + i * d), h[at.inverse + i]
        for t in range(n):
            add_scaled(ddirection, dh[at.projected + t * k + i], h + (at.x + (first + t) * d), d)
            add_scaled(dh + (at.x + (first + t) * d), dh[at.projected + t * k + i], direction, d)
        add_scaled(dinterest, inverse, ddirection, d)
        add_scaled(dinterest, 0 - inverse * dot(ddirection, direction, d), direction, d)
        for t in range(length):
            dattention[t * k + i] = dot(dinterest, marked + t * d, d)
            add_scaled(dmarked + t * d, h[at.attention + t * k + i], dinterest, d)
        _softmax(h + (at.attention + i), dattention + i, k, length)
    for t in range(length):
        hidden, dhidden, devent = h + (at.attend + t * m), dh + (at.attend + t * m), dmarked + t * d
        matvec(dhidden, v + at.zero, w + at.w_attend_out, 1, m, m, k, dattention + t * k)
        for j in range(m):
            dhidden[j] *= 1 - hidden[j] * hidden[j]
            dv[at.b_attend + j] += dhidden[j]
        matvec(devent, devent, w + at.w_attend, 1, d, d, m, dhidden)
        if at.marks:
            add_scaled(dv + at.mark, h[at.clicked + t], devent, d)
            add_scaled(dh + (at.x + t * d), splat(1), devent, d)
    add_outer_products(dw + at.w_attend_out, k, m, dattention, k, h + at.attend, m, length)
    add_outer_products(dw + at.w_attend, m, d, dh + at.attend, m, marked, d, length)


@routine
def _cross(
    at: Any,
    matrix: FloatPointer,
    dmatrix: FloatPointer,
    size: int,
    count: int,
    out: VectorPointer,
    dout: VectorPointer,
    saved: VectorPointer,
    dsaved: VectorPointer,
) -> None:
    """Leaves the total gradient of X_0 in the second half of each pair in `dout`."""
    for layer in range(at.layers - 1, -1, -1):
        start = layer * size * size
        for i in range(count):
            first, dx = out + (2 * i + 1) * size, dout + 2 * i * size
            mixed, dmixed = saved + (2 * (layer * count + i) + 1) * size, dsaved + i * size
            for j in range(size):
                if at.crossed:
                    dmixed[j] = dx[j] * first[j]
                    dx[size + j] += dx[j] * mixed[j]
                else:
                    dmixed[j] = dx[j] * if_positive(mixed[j], 1, SLOPE)
                    dx[j] = splat(0)
            matvec(dx, dx, matrix + start, 1, size, size, size, dmixed)
        add_outer_products(
            dmatrix + start, size, size, dsaved, size, saved + 2 * layer * count * size, 2 * size, count
        )
    for i in range(count):
        add_scaled(dout + (2 * i + 1) * size, splat(1), dout + 2 * i * size, size)


@routine
def _scalar_mlp(
    matrix: FloatPointer,
    dmatrix: FloatPointer,
    dbias: VectorPointer,
    last: VectorPointer,
    dlast: VectorPointer,
    size: int,
    count: int,
    x: VectorPointer,
    dx: VectorPointer,
    hidden: VectorPointer,
    dhidden: VectorPointer,
    dout: VectorPointer,
) -> None:
    for i in range(count):
        for j in range(size):
            dlast[j] += dout[i] * hidden[i * size + j]
            dhidden[i * size + j] = dout[i] * last[j] * if_positive(hidden[i * size + j], 1, SLOPE)
            dbias[j] += dhidden[i * size + j]
        matvec(dx + 2 * i * size, dx + 2 * i * size, matrix, 1, 2 * size, 2 * size, size, dhidden + i * size)
    add_outer_products(dmatrix, size, 2 * size, dhidden, size, x, 2 * size, count)


@routine
def _similarity(
    at: Any,
    w: FloatPointer,
    dw: FloatPointer,
    v: VectorPointer,
    dv: VectorPointer,
    h: VectorPointer,
    dh: VectorPointer,
    c: VectorPointer,
    dc: VectorPointer,
    first: int,
    n: int,
) -> None:
    d, k, g, window = at.d, at.k, at.g, at.window
    lead = at.activations + (at.span - 1) * 2 * g
    q, dq, p, dp = c + lead, dc + lead, c + at.p, dc + at.p
    for t in range(n):
        dc[at.event_fatigue + t] *= h[at.mask + first + t]
        dv[at.b_mlp3_out] += dc[at.event_fatigue + t]
    _scalar_mlp(
        w + at.w_mlp3, dw + at.w_mlp3, dv + at.b_mlp3, v + at.w_mlp3_out, dv + at.w_mlp3_out, g, n,
        q, dq, c + at.mlp3_hidden, dc + at.mlp3_hidden, dc + at.event_fatigue,
    )  # fmt: skip
    _cross(at, w + at.w_q, dw + at.w_q, g, n, q, dq, c + at.q_saved, dc + at.q_saved)
    for i in range(k):
        dc[at.weights + i] = dot(dc + at.states, h + (at.interests + i * d), d)
        add_scaled(dh + (at.interests + i * d), c[at.weights + i], dc + at.states, d)
    clear(dp, 2 * k * window)
    if at.fusion:
        _softmax(c + at.weights, dc + at.weights, 1, k)
        _scalar_mlp(
            w + at.w_mlp2, dw + at.w_mlp2, dv + at.b_mlp2, v + at.w_mlp2_out, dv + at.w_mlp2_out, window, k,
            p, dp, c + at.mlp2_hidden, dc + at.mlp2_hidden, dc + at.weights,
        )  # fmt: skip
        _cross(at, w + at.w_p, dw + at.w_p, window, k, p, dp, c + at.p_saved, dc + at.p_saved)
    for i in range(k):
        dtarget = splat(0)
        for t in range(n):
            similar, distance = q[(2 * t + 1) * g + i], c[at.distance + t * k + i]
            dsimilar = dq[(2 * t + 1) * g + i] + dp[(2 * i + 2) * window - n + t]
            ddistance = (
                dsimilar * similar * similar * if_positive(distance, -1, if_positive(0 - distance, 1, 0))
            )
            dtarget += ddistance
            dh[at.projected + t * k + i] -= ddistance
        add_scaled(dc + at.e, dtarget, h + (at.directions + i * d), d)
        add_scaled(dh + (at.directions + i * d), dtarget, c + at.e, d)


@routine
def _recurrence(
    at: Any,
    channels: np.ndarray,
    w: FloatPointer,
    dw: FloatPointer,
    v: VectorPointer,
    dh: VectorPointer,
    c: VectorPointer,
    dc: VectorPointer,
    n: int,
) -> None:
    """The first of `dc`'s states holds the last state's gradient on entry, and the first state's on exit."""
    d, lead, dstate = at.d, at.span - 1, dc + at.states
    q, filters, width = at.activations, at.matrices, channels[at.convolutions]
    for layer in range(at.convolutions):
        clear(dc + q, (lead + n) * channels[layer])
        q += (lead + at.window) * channels[layer]
    for t in range(n - 1, -1, -1):
        state, gates, dgates = (
            c + (at.states + t * d),
            c + (at.gates + 3 * t * d),
            dc + (at.gates + 3 * t * d),
        )
        dinputs, dreset = dh + (at.inputs + 3 * t * d), dc + at.spare
        for j in range(d):
            z, proposal = gates[j], gates[2 * d + j]
            passed = dstate[j] * z
            dgates[j] = passed * (1 - z) * (proposal - state[j])
            dgates[2 * d + j] = passed * (1 - proposal * proposal)
            dstate[j] -= passed
        matvec(dreset, v + at.zero, w + (at.w_state + 2 * d * d), 1, d, d, d, dgates + 2 * d, state + -2 * d)
        for j in range(d):
            r = gates[d + j]
            # r * s is a forward value. Computing it again here is cheaper than storing it.
            reset = dc[at.reset + t * d + j] = r * state[j]
            dgates[d + j] = dreset[j] * reset * (1 - r)
            dstate[j] += dreset[j] * r
        add_scaled(dinputs, splat(1), dgates, 3 * d)
        matvec(dstate, dstate, w + at.w_state, 1, d, d, 2 * d, dgates, gates + -4 * d)
        if at.gated:
            dq, ahead = dc + (q + (lead + t) * width), c + (q + t * width)
            matvec(dq, v + at.zero, w + at.w_fatigue, 1, width, width, 2 * d, dgates, ahead)
    add_outer_products(dw + at.w_state, 2 * d, d, dc + at.gates, 3 * d, c + at.states, d, n)
    add_outer_products(
        dw + (at.w_state + 2 * d * d), d, d, dc + (at.gates + 2 * d), 3 * d, dc + at.reset, d, n
    )
    if not at.gated:
        return
    add_outer_products(
        dw + at.w_fatigue, 2 * d, width, dc + at.gates, 3 * d, c + (q + lead * width), width, n
    )
    for layer in range(at.convolutions - 1, -1, -1):
        out, dout, after, width = c + (q + lead * width), dc + (q + lead * width), width, channels[layer]
        q, reach = q - (lead + at.window) * width, at.span * width
        filters -= after * reach
        for t in range(n):
            for j in range(t * after, (t + 1) * after):
                dout[j] *= if_positive(out[j], 1, SLOPE)
            skip = max(lead - t, 0) * width
            dspan = dc + (q + t * width + skip)
            ahead = c + (q + t * width if layer else t * at.states // n)
            matvec(dspan, dspan, w + (filters + skip), 1, reach, reach - skip, after, dout + t * after, ahead)
        add_outer_products(dw + filters, after, reach, dout, after, c + q, width, n)


@kernel(
    *COMMON_ARGUMENTS,
    *(numba.float32[:, :, ::1], numba.float32[:, :, ::1], numba.float32[:, ::1]),
    *(numba.float32[::1], numba.float32[:, ::1], numba.float32[:, ::1], numba.float32[:, :, ::1]),
)
def backward(
    layouts: np.ndarray,
    channels: np.ndarray,
    matrices: np.ndarray,
    vectors: np.ndarray,
    members: np.ndarray,
    offsets: np.ndarray,
    memory: np.ndarray,
    tiles: np.ndarray,
    dfeatures: np.ndarray,
    devent_fatigue: np.ndarray,
    scratch: np.ndarray,
    dmatrices: np.ndarray,
    dvectors: np.ndarray,
    devents: np.ndarray,
    dcandidates: np.ndarray,
) -> None:
    """Add the weights' gradients to `dmatrices` and `dvectors`, and fill `devents` and `dcandidates`.

    Each shard has its own `scratch`, `dmatrices` and `dvectors`. The last two arrays are shared, and each
    shard writes only its own histories' rows.
    """
    at, w, dw, v, dv = (
        layouts[0],
        floats_of(matrices),
        floats_of(dmatrices),
        vectors_of(vectors),
        vectors_of(dvectors),
    )
    d, count, slots = at.d, dcandidates.shape[1], devent_fatigue.shape[2]
    dh, dc = vectors_of(scratch), vectors_of(scratch) + at.history
    for place in range(len(tiles)):
        tile = tiles[place]
        h = vectors_of(memory) + tile * memory.shape[1]
        length = max(offsets[members[tile, 0] + 1] - offsets[members[tile, 0]], 1)
        n, lanes = min(length, at.window), 0
        while lanes < LANES and members[tile, lanes] >= 0:
            lanes += 1
        clear(dh + at.x, length * d)
        clear(dh + at.marked, length * d)
        clear(dh + at.interests, at.inputs - at.interests + 3 * n * d)
        for number in range(count):
            c, dlong = h + (at.history + number * at.candidate), dc + (at.states + d)
            clear(dc + at.states, 2 * d)
            clear(dc + at.e, d)
            clear(dc + at.event_fatigue, n)
            for lane in range(lanes):
                pair = members[tile, lane] * count + number
                given = floats_of(dfeatures) + 3 * pair * d
                to_lane(dlong, lane, given, d)
                to_lane(dc + at.states, lane, given + d, d)
                to_lane(dc + at.e, lane, given + 2 * d, d)
                to_lane(dc + at.event_fatigue, lane, floats_of(devent_fatigue) + ((pair + 1) * slots - n), n)
            _recurrence(at, channels, w, dw, v, dh, c, dc, n)
            add_scaled(dc + at.states, splat(1), dlong, d)
            _similarity(at, w, dw, v, dv, h, dh, c, dc, length - n, n)
            for lane in range(lanes):
                from_lane(
                    floats_of(dcandidates) + (members[tile, lane] * count + number) * d, dc + at.e, lane, d
                )
        _history(at, w, dw, v, dv, h, dh, length, n)
        for lane in range(lanes):
            start, stop = offsets[members[tile, lane]], offsets[members[tile, lane] + 1]
            own = dh + (at.x + (length - (stop - start)) * d)
            from_lane(floats_of(devents) + start * d, own, lane, (stop - start) * d)
