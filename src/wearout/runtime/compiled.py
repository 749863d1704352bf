"""Decorators for Numba kernels, which are compiled on first use, cached on disk, and release the GIL."""

import hashlib
import inspect
import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


def reads(dtype: Any, dimensions: int = 1) -> types.Array:
    """The type of an array that a kernel only reads. It may be strided, broadcast or read-only."""
    return types.Array(numba.from_dtype(dtype), dimensions, "A", readonly=True)


def writes(dtype: Any, dimensions: int = 1) -> types.Array:
    """The type of an array that a kernel fills, in any memory order."""
    return types.Array(numba.from_dtype(dtype), dimensions, "A")


class Kernel:
    """A function compiled for one signature, so that no new kind of array sets off another compilation."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]):
        update_wrapper(self, function)
        self._function, self._arguments, self._options = function, arguments, options
        self._compiled: Callable[..., Any] | None = None
        self._compiling = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self._compile())(*arguments)

    def _compile(self) -> Callable[..., Any]:
        with self._compiling:
            if self._compiled is None:
                # Numba names a function's cache files after its __qualname__.
                self._function.__qualname__ += "_" + _dependency_digest(self._function)
                jit = partial(numba.njit, [self._arguments], nogil=True, error_model="numpy", **self._options)
                try:
                    self._compiled = jit(cache=True)(self._function)
                except RuntimeError:  # No cache folder is writable, so each process compiles for itself.
                    self._compiled = jit(cache=False)(self._function)
            return self._compiled


def _dependency_digest(function: Callable[..., Any]) -> str:
    """A digest of the other source files that a kernel calls into, and of the constants that it reads."""
    package = function.__module__.partition(".")[0]
    functions, constants = [function], []
    for caller in functions:  # The list grows as callees are found.
        for name in caller.__code__.co_names:
            value = caller.__globals__.get(name)
            if isinstance(value, int | float | tuple):
                constants.append(value)
                continue
            callee = inspect.unwrap(value)  # type: ignore[arg-type]
            is_ours = inspect.isfunction(callee) and callee.__module__.partition(".")[0] == package
            if is_ours and callee not in functions:
                functions.append(callee)
    other_files = sorted(set(map(inspect.getfile, functions)) - {inspect.getfile(function)})
    sources = [Path(file).read_bytes() for file in other_files]
    return hashlib.sha256(repr((sources, constants)).encode()).hexdigest()[:12]


def kernel(*arguments: Any, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Compile a function that Python calls. `arguments` are its types, `options` go to `numba.njit`.

    Numba's cache watches only the kernel's own file, so the name under which a kernel is cached also covers
    the functions, numbers and tuples that it takes from others.
    """
    return lambda function: Kernel(function, arguments, options)


def step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a small function that only kernels call. It is inlined into them."""
    return numba.njit(nogil=True, error_model="numpy", inline="always")(function)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `step`, for long or deeply nested functions: LLVM inlines them, which compiles much faster."""
    return extending.register_jitable(error_model="numpy", forceinline=True)(function)


@intrinsic
def prefetch(_: Any, source: Any, index: Any) -> Any:
    """Start loading the cache line at a flat `index` of an array or pointer. It may lie out of bounds."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        is_array = isinstance(source, types.Array)
        start = context.make_array(source)(context, builder, values[0]).data if is_array else values[0]
        address = builder.bitcast(builder.gep(start, [values[1]]), ir.IntType(8).as_pointer())
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        # The constants say: for reading, into every cache level, data rather than instructions.
        builder.call(function, [address, word(0), word(3), word(1)])

    return types.none(source, index), lower


@step
def sort_along(keys: np.ndarray, along: np.ndarray, first: int, stop: int) -> None:
    """Sort `keys[first:stop]` in place, and move the values of `along` with their keys.

    This is a Shell sort, because Numba's own sorts take seconds to compile.
    """
    gap = 1
    while 9 * gap < stop - first:
        gap = 3 * gap + 1
    while gap:
        for start in range(first + gap, stop):
            place, key, other = start, keys[start], along[start]
            while place - gap >= first and keys[place - gap] > key:
                keys[place], along[place] = keys[place - gap], along[place - gap]
                place -= gap
            keys[place], along[place] = key, other
        gap //= 3
