"""Shortening the command's start-up, with settings that are safe only because the process is ours."""

import atexit
import gc
import sys

from wearout.rankers.registry import plugins

_GROWING_TREES = ("demo", "run", "train", "compare", "tune", "study")


def prepare_process(command: str | None) -> None:
    # Imports make half a million objects and little garbage. Collecting among them takes a tenth of a second.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    # LightGBM imports scikit-learn wherever it is installed, which takes most of a second. Only a plug-in
    # could need it. None in `sys.modules` is Python's way to mark a package as absent.
    if command in _GROWING_TREES and not plugins():
        sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]
