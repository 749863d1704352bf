"""Partitions that lie in spill files on this machine, and are loaded a few at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from wearout.execution.codec import from_bytes, to_bytes
from wearout.execution.local.spill_files import SpillStore
from wearout.runtime.partitions import Inbox, LocalPartitions, Other, Part, Partitions
from wearout.runtime.progress import task


@dataclass(frozen=True, eq=False)
class DiskPartitions(LocalPartitions[Part]):
    spill: SpillStore

    @staticmethod
    def write(values: Iterable[Other], spill: SpillStore, workers: int = 1) -> "DiskPartitions[Other]":
        """Write each value to disk as it comes, so that only one is in memory at a time."""
        return DiskPartitions(list(map(_writer(spill), values)), workers, spill)

    def __iter__(self) -> Iterator[Part]:
        with task("  buckets", len(self)) as advance:
            for part in super().__iter__():
                advance(1)
                yield part
                del part  # Frees it before the next one is loaded.

    def persist(self) -> Partitions[Part]:
        return self._with_loaders(list(self.map(_writer(self.spill))))

    def shuffle(
        self, send: Callable[[int, Part], Iterable[tuple[int, Any]]], count: int
    ) -> Partitions[Inbox]:
        file = self.spill.new_file()

        def write_messages(sender: int, part: Any) -> np.ndarray:
            spans = np.zeros((count, 2), np.int64)
            for receiver, message in send(sender, part):
                spans[receiver] = file.put(memoryview(to_bytes(message)))[1:]
            return spans

        # Each message's start and size in the file, by receiver and sender. There may be millions.
        spans = np.stack(list(self.map_with_index(write_messages)), axis=1)

        def inbox(receiver: int) -> Inbox:
            for sender, (start, size) in enumerate(spans[receiver].tolist()):
                if size:
                    yield sender, from_bytes(file.read(start, size))

        return self._with_loaders([partial(inbox, receiver) for receiver in range(count)])


def _writer(spill: SpillStore) -> Callable[[Any], Callable[[], Any]]:
    """A function that writes a value to disk and returns its loader. All its values share one file."""
    file = spill.new_file()
    return lambda value: partial(spill.load, spill.store(value, file))
