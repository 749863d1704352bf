"""Turning an error on a Spark executor, which arrives inside a Java stack trace, into a clear message."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError

from wearout.errors import InputError
from wearout.runtime.threads import WORKER

_REFUSAL = "wearout refused: "


@contextmanager
def on_executor() -> Iterator[None]:
    """Wrap a task's code: keep it to one thread, and mark an `InputError` so that `on_driver` finds it.

    The marked message stays readable, because a DataFrame that we return is computed later, outside any
    `on_driver` block.
    """
    threading.current_thread().name = WORKER
    try:
        yield
    except InputError as error:
        raise RuntimeError(_REFUSAL + json.dumps(str(error))) from None


@contextmanager
def on_driver() -> Iterator[None]:
    """Wrap a Spark action, and raise the errors that a user can put right as `InputError` or `OSError`."""
    try:
        yield
    except Exception as error:
        report = str(error)
        if found := re.search(_REFUSAL + r'("(?:[^"\\]|\\.)*")', report):
            raise InputError(json.loads(found[1])) from None
        if "No module named 'wearout'" in report:
            raise InputError(
                "Spark's executors cannot import wearout. Install it there, "
                "and set PYSPARK_PYTHON to that Python."
            ) from None
        found = re.search("No space left on device|File too large", report)
        if found and isinstance(error, Py4JJavaError):
            raise OSError(
                f"Spark cannot write its files: {found[0]}. Free some space, or see --spill-dir."
            ) from None
        raise
