"""Parts on this machine: in memory, or in spill files and worked through a few at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from wearout.diagnosis.buckets import add_up
from wearout.execution.codec import from_bytes, to_bytes
from wearout.execution.local.spill_files import Shelf
from wearout.execution.partitions import Other, Part, Partitions, Result
from wearout.runtime.progress import task
from wearout.runtime.threads import WORKER, cores

_ADDED_TOGETHER = 4


@dataclass(frozen=True, eq=False)
class LocalPartitions(Partitions[Part]):
    loaders: Sequence[Callable[[], Part]]
    shelf: Shelf | None = None
    """Without one, everything stays in memory, and there is no `exchange`."""
    workers: int = 1

    @classmethod
    def of(
        cls, values: Iterable[Other], shelf: Shelf | None = None, workers: int = 1
    ) -> "LocalPartitions[Other]":
        """Store the values as they come."""
        return LocalPartitions(list(map(_keeper(shelf), values)), shelf, workers)

    def __len__(self) -> int:
        return len(self.loaders)

    def numbered(self, work: Callable[[int, Part], Result]) -> "LocalPartitions[Result]":
        def loader(number: int, load: Callable[[], Part]) -> Callable[[], Result]:
            return lambda: work(number, load())

        return self._with([loader(*pair) for pair in enumerate(self.loaders)])

    def kept(self) -> "LocalPartitions[Part]":
        return self._with(list(self.view(_keeper(self.shelf))))

    def beside(self, other: Partitions[Other]) -> "LocalPartitions[tuple[Part, Other]]":
        assert isinstance(other, LocalPartitions) and len(other) == len(self)
        loaders = other.loaders
        return self.numbered(lambda number, part: (part, loaders[number]()))

    def exchange(
        self, send: Callable[[int, Part], Iterable[tuple[int, Any]]], count: int
    ) -> "LocalPartitions[Iterator[tuple[int, Any]]]":
        assert self.shelf is not None
        file = self.shelf.new_file()

        def post(sender: int, part: Part) -> np.ndarray:
            spans = np.zeros((count, 2), np.int64)
            for receiver, message in send(sender, part):
                spans[receiver] = file.put(memoryview(to_bytes(message)))[1:]
            return spans

        # Two numbers for each message and no object, since there may be millions.
        spans = np.stack(list(self.numbered(post)), axis=1)

        def inbox(receiver: int) -> Iterator[tuple[int, Any]]:
            for sender, (start, size) in enumerate(spans[receiver].tolist()):
                if size:
                    yield sender, from_bytes(file.read(start, size))

        return self._with([partial(inbox, receiver) for receiver in range(count)])

    def total(self, work: Callable[[Part], Result]) -> Result:
        sums: list[Result] = []
        for result in self.view(work):
            sums = [*sums, result] if len(sums) < _ADDED_TOGETHER else [add_up([*sums, result])]
        return add_up(sums)

    def collect(self) -> dict[int, Part]:
        return dict(enumerate(self))

    def __iter__(self) -> Iterator[Part]:
        if len(self) == 1:
            yield self.loaders[0]()
            return
        with task("  buckets", len(self)) as advance:
            for part in self._loaded() if self.workers > 1 else (load() for load in self.loaders):
                advance(1)
                yield part
                del part

    def stream(self, consume: Callable[[Iterator[Part]], Result]) -> Result:
        return consume(iter(self))

    def in_turn(self) -> "LocalPartitions[Part]":
        return replace(self, workers=1)

    def _loaded(self) -> Iterator[Part]:
        # Where the memory allows fewer workers than there are cores, each may use threads of its own.
        pool = ThreadPoolExecutor(self.workers, WORKER if 2 * self.workers > cores() else "bucket")
        running: deque[Future[Part]] = deque()
        try:
            for load in self.loaders:
                running.append(pool.submit(load))
                if len(running) > self.workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _with(self, loaders: Sequence[Callable[[], Result]]) -> "LocalPartitions[Result]":
        return replace(self, loaders=loaders)  # type: ignore[arg-type,return-value]


def _keeper(shelf: Shelf | None) -> Callable[[Any], Callable[[], Any]]:
    """A function that keeps a value, and returns how to get it back. All its values share one file."""
    if shelf is None:
        return lambda value: lambda: value
    file = shelf.new_file()
    return lambda value: partial(shelf.load, shelf.store(value, file))
