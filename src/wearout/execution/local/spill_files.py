"""Temporary files for spilled partitions. They have no name, so not even a kill leaves one behind."""

import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from wearout.errors import InputError
from wearout.execution.codec import Tree, flatten, rebuild

_ALIGNMENT = 64
_WORTH_MAPPING = 1 << 20
_MOST_MAPPED = 128
"""Each mapping holds a file descriptor, of which a process may have as few as 256."""
_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def spill_folder(given: str | Path | None) -> Path:
    """The `given` folder, else TMPDIR, else /var/tmp. /tmp comes last, because it is often held in memory."""
    if given is not None:
        folder = Path(given).expanduser().absolute()
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"--spill-dir {given} is not a writable folder. Name one that exists.")
        return folder
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if on_disk else tempfile.gettempdir())


class SpillFile:
    """An append-only file. Its disk space is freed when the object is garbage-collected."""

    def __init__(self, folder: Path):
        self._folder, self._end, self._seek_lock = folder, 0, threading.Lock()
        self._file = tempfile.TemporaryFile(buffering=0, prefix="wearout-", dir=folder)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def put(self, data: memoryview) -> tuple["SpillFile", int, int]:
        """Append `data`, and return this file, the start and the size."""
        with self._seek_lock:
            start, size = self._end, len(data)
            self._end += size + -size % _ALIGNMENT
            try:
                self._file.seek(start)
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                raise OSError(
                    f"Cannot spill the log to {self._folder}: {error.strerror}. "
                    "Free some space, or name another folder with --spill-dir."
                ) from None
        return self, start, size

    def get(self, start: int, size: int) -> memoryview:
        """Stored bytes. Large ones are memory-mapped, so that a pass reads only the columns that it uses."""
        if size < _WORTH_MAPPING or len(_mapped) >= _MOST_MAPPED:
            return self.read(start, size)
        skip = start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self._file.fileno(), skip + size, access=mmap.ACCESS_COPY, offset=start - skip)
        _mapped.add(mapped)
        return memoryview(mapped)[skip:]

    def read(self, start: int, size: int) -> memoryview:
        data = bytearray(size)
        with self._seek_lock:
            self._file.seek(start)
            self._file.readinto(data)
        return memoryview(data)


class SpillStore:
    """Stores values in spill files. An array that was loaded from one is not written again."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._files: weakref.WeakSet[SpillFile] = weakref.WeakSet()
        self._trees: dict[int, Tree] = {}
        """Where each loaded array is stored, by its `id`, for as long as the array lives."""

    def new_file(self) -> SpillFile:
        self._files.add(file := SpillFile(self.folder))
        return file

    def store(self, value: Any, file: SpillFile) -> Tree:
        return flatten(value, file.put, lambda array: self._trees.get(id(array)))

    def load(self, tree: Tree) -> Any:
        return rebuild(tree, lambda place: place[0].get(*place[1:]), self._remember)

    def close(self) -> None:
        for file in list(self._files):
            file.close()

    def _remember(self, array: np.ndarray, tree: Tree) -> None:
        self._trees[id(array)] = tree
        weakref.finalize(array, self._trees.pop, id(array), None)
