"""SIMD vectors for Numba kernels, for arithmetic that Numba's own loop vectoriser leaves slow.

A vector holds one number for each of 16 independent problems, its lanes, and stays in registers. A kernel
reads like the code for one problem: vectors and plain numbers mix in `+ - * /`, `pointer[i]` loads or stores
a vector, and `pointer + i` moves a pointer. Nothing here checks bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from wearout.runtime.compiled import intrinsic

LANES = 16

Vector = Any
VectorPointer = Any
FloatPointer = Any
"""Annotations for kernels: a vector, a pointer to vectors, and a pointer to float32 values."""


def empty_vectors(*shape: int, dtype: type[np.floating] = np.float32) -> np.ndarray:
    """An uninitialised array [*shape, LANES], aligned as `vectors_of` and `doubles_of` require."""
    size = math.prod(shape) * LANES
    raw = np.empty(size + LANES, dtype)
    first = -raw.ctypes.data // raw.itemsize % LANES
    return raw[first : first + size].reshape(*shape, LANES)


class _Vector(types.Type):
    """The Numba type of a vector."""

    def __init__(self, element: types.Float, lanes: int):
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector{lanes}x{element}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector):
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


_FLOATS, _DOUBLES = _Vector(types.float32, LANES), _Vector(types.float64, LANES)
_HALF = _Vector(types.float32, LANES // 2)
_FUSE = ("contract",)
"""The LLVM flag that lets a multiplication and an addition become one instruction."""


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: _Vector = _FLOATS) -> Any:
    """An LLVM value as a vector: a vector stays as it is, and a number is repeated in every lane."""
    if isinstance(kind, _Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), None)
    first = builder.insert_element(
        empty, context.cast(builder, value, kind, vector.element), ir.IntType(32)(0)
    )
    return builder.shuffle_vector(
        first, empty, ir.Constant(ir.VectorType(ir.IntType(32), vector.lanes), None)
    )


def _define_operator(operation: Any, instruction: str) -> None:
    """Teach Numba an arithmetic operator between two vectors, or a vector and a number."""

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
    """Teach Numba `pointer + integer`, together with `_move`."""
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _move(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]], inbounds=True)


def _pointer_to(element: Any) -> Any:
    """An intrinsic that casts an array or a pointer to a pointer to `element`."""

    def typer(_: Any, source: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            is_array = isinstance(source, types.Array)
            address = context.make_array(source)(context, builder, values[0]).data if is_array else values[0]
            return builder.bitcast(address, context.get_value_type(signature.return_type))

        return types.CPointer(element)(source), lower

    return intrinsic(typer)


vectors_of = _pointer_to(_FLOATS)
"""A pointer to the vectors of a float32 array from `empty_vectors`."""
floats_of = _pointer_to(types.float32)
"""A pointer to the values of a contiguous float32 array, or to those of vectors, lane after lane."""
halves_of = _pointer_to(_HALF)
"""A pointer to float32 vectors of 8 lanes, each of which fits one AVX2 register."""
doubles_of = _pointer_to(_DOUBLES)
"""A pointer to the vectors of a float64 array from `empty_vectors`."""


def _elementwise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """The signature and code of an intrinsic that maps float32 vectors or numbers to a vector."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(
            builder, *(_as_vector(context, builder, *given) for given in zip(values, kinds, strict=True))
        )

    return _FLOATS(*kinds), lower


def _llvm(builder: Any, name: str, value: Any) -> Any:
    """Call an LLVM intrinsic that takes one vector and gives one."""
    kind = ir.FunctionType(value.type, [value.type])
    return builder.call(builder.module.declare_intrinsic(f"llvm.{name}.v{LANES}f32", fnty=kind), [value])


def _constant(like: Any, number: float) -> Any:
    return ir.Constant(like.type, [number] * LANES)


def _power_of_two(builder: Any, x: Any) -> Any:
    """2 ** x within a relative error of 2e-7, with x clamped to [-60, 60].

    A Taylor series gives the power of the fraction, and the whole part is added to the result's exponent
    bits.
    """
    for comparison, limit in (("<", _constant(x, -60.0)), (">", _constant(x, 60.0))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    whole = _llvm(builder, "rint", x)
    fraction, value = builder.fsub(x, whole), _constant(x, math.log(2) ** 6 / math.factorial(6))
    for power in reversed(range(6)):
        term = _constant(x, math.log(2) ** power / math.factorial(power))
        value = builder.fadd(builder.fmul(value, fraction, flags=_FUSE), term, flags=_FUSE)
    bits = ir.VectorType(ir.IntType(32), LANES)
    exponent = builder.shl(builder.fptosi(whole, bits), ir.Constant(bits, [23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, bits), exponent), x.type)


def _logistic(builder: Any, x: Any, height: float) -> Any:
    """height / (1 + exp(-height * x)): the sigmoid for a height of 1, and tanh + 1 for a height of 2."""
    decay = _power_of_two(builder, builder.fmul(x, _constant(x, -height / math.log(2))))
    return builder.fdiv(_constant(x, height), builder.fadd(decay, _constant(x, 1.0)))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A float32 vector with `number` in every lane."""
    return _elementwise(lambda builder, value: value, number)


@intrinsic
def splat64(_: Any, number: Any) -> Any:
    """A float64 vector with `number` in every lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vector(context, builder, values[0], number, _DOUBLES)

    return _DOUBLES(number), lower


@intrinsic
def zero_half(_: Any) -> Any:
    """A float32 vector of 8 zeros, to go with `halves_of`."""
    return _HALF(), lambda context, *_: ir.Constant(context.get_value_type(_HALF), None)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    return _elementwise(
        lambda builder, x: _power_of_two(builder, builder.fmul(x, _constant(x, 1 / math.log(2)))), x
    )


@intrinsic
def sigmoid(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, x: _logistic(builder, x, 1.0), x)


@intrinsic
def tanh(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, x: builder.fsub(_logistic(builder, x, 2.0), _constant(x, 1.0)), x)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, x: _llvm(builder, "sqrt", x), x)


@intrinsic
def if_positive(_: Any, x: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where x > 0, and `otherwise` in the rest."""

    def emit(builder: Any, x: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, _constant(x, 0.0)), then, otherwise)

    return _elementwise(emit, x, then, otherwise)
