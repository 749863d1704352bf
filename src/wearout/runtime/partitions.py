"""A dataset in numbered partitions, with Spark's operations: `map`, `zip`, `shuffle`, `reduce`, `persist`.

Every job over a whole log is written once against `Partitions`. The in-memory form is here; `execution`
adds the forms on disk and on Spark.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from wearout.runtime.sums import add_up
from wearout.runtime.threads import WORKER, cores, on_worker_thread, until_abandoned

Part = TypeVar("Part", covariant=True)
Other = TypeVar("Other")
Result = TypeVar("Result")

Inbox = Iterator[tuple[int, Any]]
"""What one partition receives in a `shuffle`: (sender, message) pairs, in any order."""

_ADDED_TOGETHER = 4


class Partitions(ABC, Generic[Part]):
    """One value for each partition, of which there is at least one.

    A function that is passed in may run in another process, and more than once, so it must have no side
    effects. Values that are persisted, shuffled or collected must be arrays, tables or scalars, or tuples,
    lists, dicts and dataclasses of them.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Part]:
        """The partitions in order, fetched a few at a time."""

    def map(self, work: Callable[[Part], Result]) -> "Partitions[Result]":
        """Apply `work` to each partition, lazily: it runs again at every use, unless you `persist`."""
        return self.map_with_index(lambda _, part: work(part))

    @abstractmethod
    def map_with_index(self, work: Callable[[int, Part], Result]) -> "Partitions[Result]":
        """As `map`, but `work` also gets the partition's number."""

    @abstractmethod
    def persist(self) -> "Partitions[Part]":
        """The same partitions, computed once and stored for later passes."""

    @abstractmethod
    def zip(self, other: "Partitions[Other]") -> "Partitions[tuple[Part, Other]]":
        """Pair the partitions that have the same number. Both sides must be of one kind and length."""

    @abstractmethod
    def shuffle(
        self, send: Callable[[int, Part], Iterable[tuple[int, Any]]], count: int
    ) -> "Partitions[Inbox]":
        """Redistribute data to `count` new partitions.

        `send` gets a partition's number and value, and yields (receiver, message) pairs, at most one for
        each receiver.
        """

    @abstractmethod
    def reduce(self, work: Callable[[Part], Result]) -> Result:
        """Apply `work` to each partition, and sum the results with `add_up`."""

    @abstractmethod
    def collect(self) -> dict[int, Part]:
        """All partitions by ascending number. They must be small enough to hold at once."""

    @abstractmethod
    def stream(self, consume: Callable[[Iterator[Part]], Result]) -> Result:
        """Run `consume` once over all partitions in order, on a machine that holds them."""

    def sequential(self) -> "Partitions[Part]":
        """Compute local partitions one by one on the calling thread, where Ctrl-C interrupts long work."""
        return self


@dataclass(frozen=True, eq=False)
class LocalPartitions(Partitions[Part]):
    """Partitions that threads of this process compute. Subclasses decide where values are stored."""

    loaders: Sequence[Callable[[], Part]]
    """For each partition, a function that computes or loads it."""
    workers: int
    """How many partitions are computed at once."""

    def __len__(self) -> int:
        return len(self.loaders)

    def __iter__(self) -> Iterator[Part]:
        if len(self) == 1 or self.workers == 1 or on_worker_thread():
            return (load() for load in until_abandoned(self.loaders))
        return until_abandoned(self._in_parallel())

    def map_with_index(self, work: Callable[[int, Part], Result]) -> Partitions[Result]:
        def loader(number: int, load: Callable[[], Part]) -> Callable[[], Result]:
            return lambda: work(number, load())

        return self._with_loaders([loader(number, load) for number, load in enumerate(self.loaders)])

    def zip(self, other: Partitions[Other]) -> Partitions[tuple[Part, Other]]:
        assert isinstance(other, LocalPartitions) and len(other) == len(self)
        loaders = other.loaders
        return self.map_with_index(lambda number, part: (part, loaders[number]()))

    def reduce(self, work: Callable[[Part], Result]) -> Result:
        # Results are added in a fixed order and grouping, so that rounding does not depend on the threads.
        sums: list[Result] = []
        for result in self.map(work):
            sums.append(result)
            if len(sums) > _ADDED_TOGETHER:
                sums = [add_up(sums)]
        return add_up(sums)

    def collect(self) -> dict[int, Part]:
        return dict(enumerate(self))

    def stream(self, consume: Callable[[Iterator[Part]], Result]) -> Result:
        return consume(iter(self))

    def sequential(self) -> Partitions[Part]:
        return replace(self, workers=1)

    def _in_parallel(self) -> Iterator[Part]:
        # If memory allows only a few workers, each may start threads of its own to use the other cores.
        thread_name = WORKER if 2 * self.workers > cores() else "partition"
        pool = ThreadPoolExecutor(self.workers, thread_name)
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

    def _with_loaders(self, loaders: Sequence[Callable[[], Result]]) -> Partitions[Result]:
        return replace(self, loaders=loaders)  # type: ignore[arg-type,return-value]


class MemoryPartitions(LocalPartitions[Part]):
    """Partitions that are held in memory, and computed on all cores."""

    @staticmethod
    def of(values: Iterable[Other]) -> "MemoryPartitions[Other]":
        return MemoryPartitions([_constant(value) for value in values], cores())

    def persist(self) -> Partitions[Part]:
        return self._with_loaders([_constant(part) for part in self])

    def shuffle(
        self, send: Callable[[int, Part], Iterable[tuple[int, Any]]], count: int
    ) -> Partitions[Inbox]:
        inboxes: list[list[tuple[int, Any]]] = [[] for _ in range(count)]
        for sender, messages in enumerate(self.map_with_index(lambda number, part: list(send(number, part)))):
            for receiver, message in messages:
                inboxes[receiver].append((sender, message))
        return self._with_loaders([partial(iter, inbox) for inbox in inboxes])


def _constant(value: Other) -> Callable[[], Other]:
    return lambda: value


def by_sender(inbox: Iterable[tuple[int, Any]]) -> list[Any]:
    """The messages that a partition received in a `shuffle`, in the order of their senders."""
    return [message for _, message in sorted(inbox, key=lambda pair: pair[0])]


def partition_of(keys: np.ndarray, count: int) -> np.ndarray:
    """The partition of each 64-bit key. Partitions are ranges of keys, so they keep a `Log`'s row order."""
    return ((keys >> 32) + 2**31) * count >> 32
