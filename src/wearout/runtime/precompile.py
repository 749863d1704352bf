"""Compiling kernels into Numba's disk cache from a second process, because one compiles on a single core."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from wearout.runtime.compiled import Kernel
from wearout.runtime.threads import cores


@contextmanager
def precompiling(modules: Sequence[str]) -> Iterator[None]:
    """While the block runs, compile the kernels of some modules, in order.

    Nothing depends on the outcome: a kernel that is not in the cache when it is called is compiled then.
    """
    if cores() < 2:
        yield
        return
    command, quiet = [sys.executable, "-P", "-m", __name__, *modules], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) as process:
        try:
            yield
        finally:
            process.kill()


def kernels_of(module: str) -> list[Kernel]:
    return [value for value in vars(import_module(module)).values() if isinstance(value, Kernel)]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for kernel in kernels_of(name):
            kernel._compile()
