"""Linear algebra for the kernels, on SIMD vectors whose lanes are 16 different histories.

A "vector of length n" in the mathematical sense is n consecutive SIMD vectors here. Weight matrices are plain
floats, since all lanes share them. Nothing here checks bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from wearout.runtime.compiled import intrinsic, prefetch
from wearout.runtime.simd import (
    LANES,
    FloatPointer,
    Vector,
    VectorPointer,
    floats_of,
    halves_of,
    splat,
    zero_half,
)

routine: Callable[[Callable[..., Any]], Callable[..., Any]] = register_jitable(error_model="numpy")
"""Marks a function that kernels call. Unlike `runtime.compiled.step`, it is compiled once and not inlined."""


@intrinsic
def _add_totals(_: Any, out: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Sum the lanes of each of four half vectors, and add the four sums to `out[0:4]`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def fold(x: Any, y: Any, first: list[int], step: int) -> Any:
            kind = ir.VectorType(ir.IntType(32), len(first))
            picks = (ir.Constant(kind, [place + shift for place in first]) for shift in (0, step))
            return builder.fadd(*(builder.shuffle_vector(x, y, pick) for pick in picks))

        pairs = [0, 2, 8, 10, 4, 6, 12, 14]
        fours = fold(fold(values[1], values[2], pairs, 1), fold(values[3], values[4], pairs, 1), pairs, 1)
        totals = fold(fours, fours, [0, 1, 2, 3], 4)
        target = builder.bitcast(values[0], totals.type.as_pointer())
        builder.store(builder.fadd(builder.load(target, align=4), totals), target, align=4)

    return types.none(out, a, b, c, d), lower


@routine
def clear(out: VectorPointer, count: int) -> None:
    for i in range(count):
        out[i] = splat(0)


@routine
def copy(out: VectorPointer, x: VectorPointer, count: int) -> None:
    for i in range(count):
        out[i] = x[i]


@routine
def add_scaled(out: VectorPointer, scale: Vector, x: VectorPointer, count: int) -> None:
    for i in range(count):
        out[i] += scale * x[i]


@routine
def dot(x: VectorPointer, y: VectorPointer, count: int) -> Vector:
    total = splat(0)
    for i in range(count):
        total += x[i] * y[i]
    return total


@routine
def to_lane(out: VectorPointer, lane: int, values: FloatPointer, count: int) -> None:
    """Copy `count` consecutive values into one lane of as many vectors."""
    lane_values = floats_of(out) + lane
    for i in range(count):
        lane_values[i * LANES] = values[i]


@routine
def from_lane(out: FloatPointer, vectors: VectorPointer, lane: int, count: int) -> None:
    """Copy one lane of `count` vectors to consecutive values."""
    lane_values = floats_of(vectors) + lane
    for i in range(count):
        out[i] = lane_values[i * LANES]


@routine
def matvec(
    out: VectorPointer,
    start: VectorPointer,
    matrix: FloatPointer,
    row_stride: int,
    column_stride: int,
    m: int,
    k: int,
    x: VectorPointer,
    ahead: VectorPointer = None,
) -> None:
    """out = start + W x, where W is m by k and W[i, j] is `matrix[i * row_stride + j * column_stride]`.

    It works on five rows of W at a time, whose sums fill ten of AVX2's sixteen registers. If m is no multiple
    of five, the last row is computed several times. While it works, it prefetches the m * k / 20 vectors at
    `ahead`, which the caller needs next.
    """
    for i0 in range(0, m, 5):
        i1, i2, i3, i4 = min(i0 + 1, m - 1), min(i0 + 2, m - 1), min(i0 + 3, m - 1), min(i0 + 4, m - 1)
        a0, a1, a2, a3, a4 = start[i0], start[i1], start[i2], start[i3], start[i4]
        for j in range(k):
            value, column = x[j], matrix + j * column_stride
            if ahead is not None:
                prefetch(floats_of(ahead), 4 * (i0 // 5 * k + j))
            a0 += column[i0 * row_stride] * value
            a1 += column[i1 * row_stride] * value
            a2 += column[i2 * row_stride] * value
            a3 += column[i3 * row_stride] * value
            a4 += column[i4 * row_stride] * value
        out[i0], out[i1], out[i2], out[i3], out[i4] = a0, a1, a2, a3, a4


@routine
def add_outer_products(
    out: FloatPointer,
    m: int,
    k: int,
    y: VectorPointer,
    y_step: int,
    x: VectorPointer,
    x_step: int,
    steps: int,
) -> None:
    """Add y[i] * x[j], summed over steps and lanes, to `out[i * k + j]`: the gradient of W in `matvec`.

    Consecutive steps lie `y_step` and `x_step` vectors apart. The work goes in blocks of 3 by 4 half vectors,
    which fit in registers. Columns past the end add zero, so `out` needs three spare values at its end.
    """
    ys, xs, zero = halves_of(y), halves_of(x), zero_half()
    for j in range(0, k, 4):
        j1, j2, j3 = 2 * min(1, k - 1 - j), 2 * min(2, k - 1 - j), 2 * min(3, k - 1 - j)
        for i in range(0, m, 3):
            i1, i2 = 2 * min(1, m - 1 - i), 2 * min(2, m - 1 - i)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = zero
            for t in range(2 * steps):
                left, right = (
                    ys + (2 * (i + (t >> 1) * y_step) + (t & 1)),
                    xs + (2 * (j + (t >> 1) * x_step) + (t & 1)),
                )
                a, b, c = left[0], left[i1], left[i2]
                a0, b0, c0 = a0 + a * right[0], b0 + b * right[0], c0 + c * right[0]
                a1, b1, c1 = a1 + a * right[j1], b1 + b * right[j1], c1 + c * right[j1]
                a2, b2, c2 = a2 + a * right[j2], b2 + b * right[j2], c2 + c * right[j2]
                a3, b3, c3 = a3 + a * right[j3], b3 + b * right[j3], c3 + c * right[j3]
            if j + 1 >= k:
                a1 = b1 = c1 = zero
            if j + 2 >= k:
                a2 = b2 = c2 = zero
            if j + 3 >= k:
                a3 = b3 = c3 = zero
            _add_totals(out + (i * k + j), a0, a1, a2, a3)
            if i + 1 < m:
                _add_totals(out + ((i + 1) * k + j), b0, b1, b2, b3)
            if i + 2 < m:
                _add_totals(out + ((i + 2) * k + j), c0, c1, c2, c3)
