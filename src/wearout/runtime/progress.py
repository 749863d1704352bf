"""Progress bars and notes, both on standard error."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

notes = logging.getLogger("wearout")
"""The logger for messages to the user. The command prints INFO and above; Python shows only warnings."""

timings = logging.getLogger("wearout.timings")
"""One DEBUG record for each finished task, with `stage` and `seconds` attributes."""

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TaskProgressColumn(),
    TimeElapsedColumn(),
    console=console,
    transient=True,
    refresh_per_second=5,
    redirect_stdout=False,
)
_bars_changing = threading.Lock()


@contextmanager
def task(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a bar on a terminal while the block runs. Yields a function that advances it. Tasks may nest."""
    started = time.perf_counter()
    if console.is_terminal:
        with _bar(description, total) as advance:
            yield advance
    else:
        yield lambda amount: None
    seconds = time.perf_counter() - started
    timings.debug("%s: %.1f s", description, seconds, extra={"stage": description, "seconds": seconds})


@contextmanager
def _bar(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    with _bars_changing:
        bar = _bars.add_task(description, total=total)
        _bars.start()
    try:
        yield lambda amount: _bars.advance(bar, amount)
    finally:
        with _bars_changing:
            _bars.remove_task(bar)
            if not _bars.tasks:
                _bars.stop()
