"""Polars panics on some damaged input, and Rust prints the panic before Python can catch it."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import polars as pl

_STDERR = 2
_holding = threading.RLock()


@contextmanager
def panics_as_errors(*, linger: float = 0) -> Iterator[None]:
    """Turn a panic into a `PolarsError`, with nothing printed.

    The process's standard error is held back meanwhile, so keep the block to one short call. After a failure,
    Polars's other threads get `linger` seconds to meet the same damage.
    """
    with _holding, ExitStack() as stack:
        held = None
        with suppress(OSError):  # With no temporary folder or no standard error, the panic is just printed.
            held = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            stack.callback(_release, held, os.dup(_STDERR))
            os.dup2(held.fileno(), _STDERR)
        try:
            yield
        except (pl.exceptions.PanicException, pl.exceptions.PolarsError, OSError) as error:
            size = -1
            while linger and held is not None and size != (size := held.tell()):
                time.sleep(linger)
            raise pl.exceptions.ComputeError(str(error)) from None


def _release(held: IO[bytes], stderr: int) -> None:
    os.dup2(stderr, _STDERR)
    with suppress(OSError), open(stderr, "wb") as shown:
        held.seek(0)
        if b" panicked at " not in (text := held.read()):
            shown.write(text)
