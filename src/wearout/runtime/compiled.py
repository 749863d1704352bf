"""Numba kernels: compiled once, on first use, and free of the interpreter lock."""

import hashlib
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import caching, cgutils
from numba.core.runtime import rtsys

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


def reads(dtype: Any, dimensions: int = 1) -> types.Array:
    """The type of an array that a kernel only reads. It may be strided, broadcast or read-only."""
    return types.Array(numba.from_dtype(dtype), dimensions, "A", readonly=True)


def writes(dtype: Any, dimensions: int = 1) -> types.Array:
    """The type of an array that a kernel fills, in any memory order."""
    return types.Array(numba.from_dtype(dtype), dimensions, "A")


class _QuickCache(caching.FunctionCache):
    """Numba's own cache first loads the whole compiler, which would add half a second to every command."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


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
                self._function.__qualname__ += _borrowed(self._function)  # It names the cache's files.
                dispatcher = numba.njit(nogil=True, error_model="numpy", **self._options)(self._function)
                with suppress(RuntimeError):  # Raised where nothing is writable; each process then compiles.
                    dispatcher._cache = _QuickCache(self._function)
                dispatcher.compile(self._arguments)
                dispatcher.disable_compile()
                self._compiled = dispatcher
            return self._compiled


def _borrowed(function: Callable[..., Any]) -> str:
    """A digest of the other files that a kernel calls into, and of the constants that it reads."""
    package, own = function.__module__.partition(".")[0], inspect.getfile(function)
    reached, numbers = [function], []
    for caller in reached:
        for name in caller.__code__.co_names:
            value = caller.__globals__.get(name)
            if isinstance(value, int | float | tuple):
                numbers.append(value)
            elif inspect.isfunction(called := inspect.unwrap(value)) and called not in reached:  # type: ignore[arg-type]
                reached += [called] * (called.__module__.partition(".")[0] == package)
    others = [Path(file).read_bytes() for file in sorted({*map(inspect.getfile, reached)} - {own})]
    return "_" + hashlib.sha256(repr((others, numbers)).encode()).hexdigest()[:12]


def kernel(*arguments: Any, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Compile a function that Python calls. `arguments` are its types, `options` go to `numba.njit`.

    Numba's cache watches only the kernel's own file, so the name under which a kernel is cached also covers
    the functions, numbers and tuples that it takes from others.
    """
    return lambda function: Kernel(function, arguments, options)


def step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a small function that kernels call."""
    return numba.njit(nogil=True, error_model="numpy", inline="always")(function)


@intrinsic
def prefetch(_: Any, source: Any, index: Any) -> Any:
    """Start loading the cache line at a flat `index` of an array or pointer. It may lie out of bounds."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        is_array = isinstance(source, types.Array)
        start = context.make_array(source)(context, builder, values[0]).data if is_array else values[0]
        word, address = ir.IntType(32), builder.bitcast(builder.gep(start, [values[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(call, [address, word(0), word(3), word(1)])

    return types.none(source, index), lower


@step
def sort_along(keys: np.ndarray, along: np.ndarray, first: int, stop: int) -> None:
    """Sort `keys[first:stop]`, and `along` with them. A Shell sort: Numba's own take seconds to compile."""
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
