"""The one abstraction that large jobs are written against: numbered parts, in memory, on disk or on Spark."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from wearout.diagnosis.buckets import Buckets

Part = TypeVar("Part")
Other = TypeVar("Other")
Result = TypeVar("Result")


class Partitions(Buckets[Part], ABC):
    """At least one part.

    Work may run in another process, and more than once, so it must not change its part or anything else.
    What is kept, sent or collected must be something that `codec.flatten` takes.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def numbered(self, work: Callable[[int, Part], Result]) -> "Partitions[Result]":
        """`work` on each part and its number, done anew whenever the result is used."""

    @abstractmethod
    def kept(self) -> "Partitions[Part]":
        """The same parts, worked out only once."""

    @abstractmethod
    def beside(self, other: "Partitions[Other]") -> "Partitions[tuple[Part, Other]]":
        """Pairs of the parts with equal numbers."""

    @abstractmethod
    def exchange(
        self, send: Callable[[int, Part], Iterable[tuple[int, Any]]], count: int
    ) -> "Partitions[Iterator[tuple[int, Any]]]":
        """The shuffle. Each part sends (receiver, message) pairs, at most one to each of `count` new parts.

        A new part yields the (sender, message) pairs that it got, in any order.
        """

    @abstractmethod
    def total(self, work: Callable[[Part], Result]) -> Result:
        """`add_up` of the results for all parts."""

    @abstractmethod
    def collect(self) -> dict[int, Part]:
        """All parts, which must be small, by ascending number."""

    @abstractmethod
    def __iter__(self) -> Iterator[Part]:
        """The parts in order, fetched a few at a time."""

    @abstractmethod
    def stream(self, consume: Callable[[Iterator[Part]], Result]) -> Result:
        """Run `consume` once, on all parts in order, wherever they are kept."""

    def view(self, work: Callable[[Part], Result]) -> "Partitions[Result]":
        return self.numbered(lambda _, part: work(part))

    def map(self, work: Callable[[Part], Result]) -> "Partitions[Result]":
        return self.view(work).kept()

    def in_turn(self) -> "Partitions[Part]":
        """For work that takes minutes a part. On this machine it stays on the thread that Ctrl-C reaches."""
        return self


def in_order(inbox: Iterable[tuple[int, Any]]) -> list[Any]:
    """The messages of an `exchange`, by sender."""
    return [message for _, message in sorted(inbox, key=lambda pair: pair[0])]


def part_of(keys: np.ndarray, count: int) -> np.ndarray:
    """The part that each key belongs to. Parts are ranges of keys, so in turn they hold a `Log`'s order."""
    return ((keys >> 32) + 2**31) * count >> 32
