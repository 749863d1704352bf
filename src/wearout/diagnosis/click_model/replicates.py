"""Sixteen replicates of a number as one value in a kernel, which stays in the processor's vector registers.

As plain loops the same sums take several times as long, in trips to memory and checks that arrays do not
overlap. Nothing here checks bounds.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types

WIDTH = 16

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


class _Replicates(types.Type):
    pass


_REPLICATES = _Replicates("Replicates")
extending.register_model(_Replicates)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _VECTOR)
)


def aligned_zeros(rows: int, lanes: int) -> np.ndarray:
    """float64 that starts on a cache line, so that no vector straddles two."""
    memory = np.zeros(rows * lanes + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + rows * lanes].reshape(rows, lanes)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), _VECTOR.as_pointer())


def _in_every_lane(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


@_intrinsic
def repeated(typing: Any, number: Any) -> Any:
    return _REPLICATES(types.float64), lambda _, builder, __, values: _in_every_lane(builder, values[0])


@_intrinsic
def load(typing: Any, array: Any, place: Any) -> Any:
    """From a flat place in a contiguous float64 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=8)

    return _REPLICATES(array, types.int64), generate


@_intrinsic
def store(typing: Any, array: Any, place: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=8)

    return types.void(array, types.int64, _REPLICATES), generate


@_intrinsic
def plus(typing: Any, base: Any, scale: Any, term: Any) -> Any:
    """`base + scale * term`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fadd(values[0], builder.fmul(_in_every_lane(builder, values[1]), values[2]))

    return _REPLICATES(_REPLICATES, types.float64, _REPLICATES), generate
