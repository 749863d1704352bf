"""Progress bars and notes, both on standard error."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

notes = logging.getLogger("wearout")
"""The logger for messages to the user. The command prints INFO and above; Python shows only warnings."""

timings = logging.getLogger("wearout.timings")
"""One DEBUG record for each finished task, with `stage` and `seconds` attributes."""

_bars_changing = threading.Lock()


def print_note(text: str) -> None:
    """Print a line on standard error, above any progress bar."""
    if _on_terminal():
        _bars().console.print(text, soft_wrap=True)
    else:
        print(text, file=sys.stderr, flush=True)


@contextmanager
def task(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a bar on a terminal while the block runs. Yields a function that advances it. Tasks may nest."""
    started = time.perf_counter()
    if _on_terminal():
        with _bar(description, total) as advance:
            yield advance
    else:
        yield lambda amount: None
    seconds = time.perf_counter() - started
    timings.debug("%s: %.1f s", description, seconds, extra={"stage": description, "seconds": seconds})


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@cache
def _bars() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
    )


@contextmanager
def _bar(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    with _bars_changing:
        bars = _bars()
        bar = bars.add_task(description, total=total)
        bars.start()
    try:
        yield lambda amount: bars.advance(bar, amount)
    finally:
        with _bars_changing:
            bars.remove_task(bar)
            if not bars.tasks:
                bars.stop()
