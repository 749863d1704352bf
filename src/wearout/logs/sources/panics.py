"""Polars panics on some damaged input, and Rust prints the panic before Python can catch it."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import polars as pl

_STDERR = 2
_holding = threading.RLock()


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """Turn a panic into a `PolarsError`, with nothing printed.

    The process's standard error is held back meanwhile, so keep the block to one short call.
    """
    with _holding, ExitStack() as stack:
        held = None
        with suppress(OSError):  # With no temporary folder or no standard error, the panic is just printed.
            held = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            stack.callback(_release, held.fileno(), os.dup(_STDERR))
            os.dup2(held.fileno(), _STDERR)
        try:
            yield
        except pl.exceptions.PanicException as panic:
            if held is not None:
                held.truncate(0)
            raise pl.exceptions.ComputeError(str(panic)) from None


def _release(held: int, stderr: int) -> None:
    os.dup2(stderr, _STDERR)
    os.close(stderr)
    os.lseek(held, 0, os.SEEK_SET)
    with suppress(OSError):
        while text := os.read(held, 1 << 16):
            os.write(_STDERR, text)
