"""Sending a ranker to Spark's executors."""

import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_ranker, write_ranker

Files = tuple[tuple[str, bytes], ...]


class PortableRanker:
    """A ranker that travels as the files of its saved model, since it may hold a live ONNX session."""

    def __init__(self, ranker: Ranker):
        self.ranker = ranker

    def __reduce__(self) -> tuple[Any, ...]:
        with tempfile.TemporaryDirectory(prefix="wearout-") as name:
            folder = Path(name)
            write_ranker(self.ranker, folder)
            paths = sorted(filter(Path.is_file, folder.rglob("*")))
            files = tuple((path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths)
        return _load, (files,)


@lru_cache(1)
def _load(files: Files) -> PortableRanker:
    """Cached, so that an executor's Python process loads the model once for all its tasks."""
    with tempfile.TemporaryDirectory(prefix="wearout-") as folder:
        for name, content in files:
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return PortableRanker(load_ranker(folder))
