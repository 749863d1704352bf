"""Serialising a partition's value without pickle, for spill files and Spark.

A value becomes a tree of JSON values, whose leaves point to raw NumPy arrays and Arrow tables.
"""

import io
import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import polars as pl

Tree = Any
Put = Callable[[memoryview], Any]
"""Stores some bytes, and returns what `Get` needs to find them."""
Get = Callable[[Any], memoryview]
"""Returns stored bytes. They must be writable and aligned, because kernels use them without a copy."""

_ALIGNMENT = 64


def flatten(value: Any, put: Put, known: Callable[[np.ndarray], Tree] = lambda _: None) -> Tree:
    """Store the bytes of `value` with `put`, and return the tree that describes it.

    The value may hold arrays, tables, bytes and scalars, in tuples, lists, dicts and wearout's dataclasses.
    `known` returns the tree of an array that is stored already, so that it is not written twice.
    """
    tree = partial(flatten, put=put, known=known)
    if isinstance(value, np.ndarray | np.generic):
        if isinstance(value, np.ndarray) and (stored := known(value)):
            return stored
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return ["array", put(data), value.dtype.str, value.shape]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", put(memoryview(value))]
    if isinstance(value, pl.Series):
        return ["series", tree(value.to_frame())]
    if isinstance(value, pl.DataFrame):
        buffer = io.BytesIO()
        value.write_ipc(buffer, compression="lz4")
        return ["frame", put(buffer.getbuffer())]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", *map(tree, value)]
    if isinstance(value, Mapping):
        return ["counter" if isinstance(value, Counter) else "dict", *map(tree, value.items())]
    if is_dataclass(value):
        values = {field.name: getattr(value, field.name) for field in fields(value)}
        return ["object", type(value).__module__, type(value).__name__, tree(values)]
    raise TypeError(f"A bucket cannot hold a {type(value).__name__}.")


def rebuild(tree: Tree, get: Get, loaded: Callable[[np.ndarray, Tree], None] = lambda *_: None) -> Any:
    """Undo `flatten`. `loaded` is called with each array and its tree."""
    if not isinstance(tree, list):
        return tree
    kind, *rest = tree
    value = partial(rebuild, get=get, loaded=loaded)
    if kind == "array":
        array = np.frombuffer(get(rest[0]), rest[1]).reshape(rest[2])
        loaded(array, tree)
        return array if array.ndim else array[()]
    if kind == "bytes":
        return get(rest[0])
    if kind == "series":
        return value(rest[0]).to_series()
    if kind == "frame":
        return pl.read_ipc(bytes(get(rest[0])))
    if kind == "counter":
        return Counter(dict(map(value, rest)))
    if kind == "object":
        return _own_dataclass(*rest[:2])(**value(rest[2]))
    return {"tuple": tuple, "list": list, "dict": dict}[kind](map(value, rest))


def _own_dataclass(module: str, name: str) -> Any:
    """Only wearout's own dataclasses are rebuilt, so stored bytes cannot name other code to run."""
    kind = getattr(import_module(module), name) if module.startswith("wearout.") else None
    if not is_dataclass(kind):
        raise TypeError(f"A bucket cannot hold a {module}.{name}.")
    return kind


def to_bytes(value: Any) -> bytes:
    """Serialise a value as its aligned leaves, then its tree as JSON, then the tree's length in 8 bytes."""
    chunks: list[bytes | memoryview] = []
    end = 0

    def put(data: memoryview) -> tuple[int, int]:
        nonlocal end
        start, padding = end, bytes(-len(data) % _ALIGNMENT)
        chunks.extend((data, padding))
        end += len(data) + len(padding)
        return start, start + len(data)

    tree = json.dumps(flatten(value, put)).encode()
    return b"".join((*chunks, tree, len(tree).to_bytes(8)))


def from_bytes(data: bytes | memoryview) -> Any:
    """Undo `to_bytes`. Read-only data is copied once; the arrays are views of it."""
    view = data if isinstance(data, memoryview) and not data.readonly else memoryview(bytearray(data))
    tree_length = int.from_bytes(view[-8:])
    tree = json.loads(bytes(view[-8 - tree_length : -8]))
    return rebuild(tree, lambda span: view[span[0] : span[1]])
