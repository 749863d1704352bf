"""Arithmetic on 16 examples at once, for Numba kernels that must run near the processor's peak.

A *row* holds one float32 for each of 16 examples, its *lanes*, and stays in vector registers. Kernels read
like code for a single example: rows add and multiply like numbers, `rows[i]` loads one and `rows + i` moves a
pointer. Nothing here checks bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

from wearout.runtime.compiled import intrinsic, prefetch

LANES = 16

Vector = Any
VectorPointer = Any
"""A pointer to rows."""
FloatPointer = Any
"""A pointer to float32 values."""

routine: Callable[[Callable[..., Any]], Callable[..., Any]] = register_jitable(
    error_model="numpy", _nrt=False
)
"""Marks a function that kernels call. It is compiled once, however many places call it."""


def empty_vectors(*shape: int) -> np.ndarray:
    """float32 [*shape, LANES], aligned as `vectors_of` needs."""
    size = math.prod(shape) * LANES
    raw = np.empty(size + LANES, np.float32)
    first = -raw.ctypes.data // raw.itemsize % LANES
    return raw[first : first + size].reshape(*shape, LANES)


class _Vector(types.Type):
    def __init__(self, lanes: int):
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector):
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.lanes))


_FULL, _HALF = _Vector(LANES), _Vector(LANES // 2)
_FUSE = ("contract",)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: _Vector = _FULL) -> Any:
    """A vector as it is, or a number in every lane."""
    if isinstance(kind, _Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), None)
    first = builder.insert_element(
        empty, context.cast(builder, value, kind, types.float32), ir.IntType(32)(0)
    )
    return builder.shuffle_vector(
        first, empty, ir.Constant(ir.VectorType(ir.IntType(32), vector.lanes), None)
    )


def _define_operator(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def typer(_: Any) -> Any:
        return lambda a, b: next((kind for kind in (a, b) if isinstance(kind, _Vector)), None)

    @lower_builtin(operation, _Vector, _Vector)
    @lower_builtin(operation, _Vector, types.Number)
    @lower_builtin(operation, types.Number, _Vector)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(values, signature.args, strict=True)
        operands = [_as_vector(context, builder, *operand, signature.return_type) for operand in given]
        return getattr(builder, instruction)(*operands, flags=_FUSE)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


@type_callable(operator.add)
def _type_move(_: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _move(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]], inbounds=True)


def _pointer_to(element: Any) -> Any:
    def typer(_: Any, source: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            is_array = isinstance(source, types.Array)
            address = context.make_array(source)(context, builder, values[0]).data if is_array else values[0]
            return builder.bitcast(address, context.get_value_type(signature.return_type))

        return types.CPointer(element)(source), lower

    return intrinsic(typer)


vectors_of = _pointer_to(_FULL)
"""The rows of an array from `empty_vectors`."""
floats_of = _pointer_to(types.float32)
"""The values of a contiguous float32 array, or those of rows, lane after lane."""
_halves_of = _pointer_to(_HALF)


def _elementwise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """What an intrinsic returns, for a function of rows or numbers that gives a row."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(
            builder, *(_as_vector(context, builder, *given) for given in zip(values, kinds, strict=True))
        )

    return _FULL(*kinds), lower


def _llvm(builder: Any, name: str, value: Any) -> Any:
    kind = ir.FunctionType(value.type, [value.type])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), [value]
    )


def _all(like: Any, number: float) -> Any:
    return ir.Constant(like.type, [number] * LANES)


def _power_of_two(builder: Any, x: Any) -> Any:
    """To a relative 2e-7: a series for the fraction, and the whole part added to the exponent's bits."""
    for comparison, limit in (("<", _all(x, -60.0)), (">", _all(x, 60.0))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    whole = _llvm(builder, "rint", x)
    fraction, value = builder.fsub(x, whole), _all(x, math.log(2) ** 6 / math.factorial(6))
    for power in reversed(range(6)):
        term = _all(x, math.log(2) ** power / math.factorial(power))
        value = builder.fadd(builder.fmul(value, fraction, flags=_FUSE), term, flags=_FUSE)
    bits = ir.VectorType(ir.IntType(32), LANES)
    exponent = builder.shl(builder.fptosi(whole, bits), ir.Constant(bits, [23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, bits), exponent), x.type)


def _logistic(builder: Any, x: Any, height: float) -> Any:
    decay = _power_of_two(builder, builder.fmul(x, _all(x, -height / math.log(2))))
    return builder.fdiv(_all(x, height), builder.fadd(decay, _all(x, 1.0)))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _elementwise(lambda builder, value: value, number)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    return _elementwise(
        lambda builder, x: _power_of_two(builder, builder.fmul(x, _all(x, 1 / math.log(2)))), x
    )


@intrinsic
def sigmoid(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, x: _logistic(builder, x, 1.0), x)


@intrinsic
def tanh(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, x: builder.fsub(_logistic(builder, x, 2.0), _all(x, 1.0)), x)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, x: _llvm(builder, "sqrt", x), x)


@intrinsic
def if_positive(_: Any, x: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where x > 0."""

    def emit(builder: Any, x: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, _all(x, 0.0)), then, otherwise)

    return _elementwise(emit, x, then, otherwise)


@intrinsic
def _zero_half(_: Any) -> Any:
    return _HALF(), lambda context, *_: ir.Constant(context.get_value_type(_HALF), None)


@intrinsic
def _add_totals(_: Any, out: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Add the sums of four half rows to `out[0:4]`."""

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
    cells = floats_of(out) + lane
    for i in range(count):
        cells[i * LANES] = values[i]


@routine
def from_lane(out: FloatPointer, rows: VectorPointer, lane: int, count: int) -> None:
    cells = floats_of(rows) + lane
    for i in range(count):
        out[i] = cells[i * LANES]


@routine
def matvec(
    out: VectorPointer,
    start: VectorPointer,
    matrix: FloatPointer,
    down: int,
    across: int,
    m: int,
    k: int,
    x: VectorPointer,
    ahead: VectorPointer = None,
) -> None:
    """out = start + W x, where W is m by k and W[i, j] is `matrix[i * down + j * across]`.

    Five rows at a time fill ten of AVX2's sixteen registers. Past the end, the last row is simply repeated.
    Meanwhile the m * k / 20 rows at `ahead` are brought into the cache, for later work.
    """
    for i0 in range(0, m, 5):
        i1, i2, i3, i4 = min(i0 + 1, m - 1), min(i0 + 2, m - 1), min(i0 + 3, m - 1), min(i0 + 4, m - 1)
        a0, a1, a2, a3, a4 = start[i0], start[i1], start[i2], start[i3], start[i4]
        for j in range(k):
            value, column = x[j], matrix + j * across
            if ahead is not None:
                prefetch(floats_of(ahead), 4 * (i0 // 5 * k + j))
            a0 += column[i0 * down] * value
            a1 += column[i1 * down] * value
            a2 += column[i2 * down] * value
            a3 += column[i3 * down] * value
            a4 += column[i4 * down] * value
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
    """Add y[i] * x[j], summed over steps and lanes, to `out[i * k + j]`: the gradient of a product's W.

    It works in blocks of 3 by 4. Columns past the end add zero, so `out` needs three spare values after it.
    """
    ys, xs, zero = _halves_of(y), _halves_of(x), _zero_half()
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
