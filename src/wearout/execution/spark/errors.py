"""Carrying an executor's error to the user, past Java's report of it."""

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
    """Keep to the task's one core, and word an `InputError` so that `on_driver` finds it in Java's report.

    It stays readable, since a DataFrame that we return is worked out when no `on_driver` is there.
    """
    threading.current_thread().name = WORKER
    try:
        yield
    except InputError as error:
        raise RuntimeError(_REFUSAL + json.dumps(str(error))) from None


@contextmanager
def on_driver() -> Iterator[None]:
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
        if isinstance(error, Py4JJavaError) and (
            found := re.search("No space left on device|File too large", report)
        ):
            raise OSError(
                f"Spark cannot write its files: {found[0]}. Free some space, or see --spill-dir."
            ) from None
        raise
