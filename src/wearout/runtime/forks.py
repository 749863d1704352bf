"""Refusing table work in a forked process, where Polars would wait for ever on its parent's threads."""

import os
import re
from contextlib import suppress
from pathlib import Path

from wearout.errors import InputError

_threads_at_fork = False
_has_lost_threads = False


def check_not_forked() -> None:
    """Raise `InputError` if this process was forked from one in which Polars had started its threads."""
    if _has_lost_threads:
        raise InputError(
            "This process was forked after Polars had been used, and Polars would hang in it. Start "
            "processes with multiprocessing.get_context('spawn'), or load data and models after the fork "
            "(with gunicorn, leave out --preload)."
        )


def _before_fork() -> None:
    global _threads_at_fork
    # Only Linux lists threads here. Elsewhere Python does not fork by default.
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread has just ended.
            _threads_at_fork |= bool(re.fullmatch(r"polars-\d+\n", name.read_text()))


def _in_child() -> None:
    global _has_lost_threads
    _has_lost_threads = _threads_at_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
