"""Parts as the partitions of an RDD. Spark keeps and moves them only as the bytes that `codec` makes."""

import copyreg
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import count as counting
from itertools import groupby
from operator import itemgetter
from typing import Any

from pyspark import SparkContext

from wearout.execution.codec import from_bytes, to_bytes
from wearout.execution.local.spill_files import SpillFile, spill_folder
from wearout.execution.spark.byte_rdd import ByteRdd
from wearout.execution.spark.errors import on_driver, on_executor
from wearout.runtime.compiled import Kernel
from wearout.runtime.partitions import Other, Part, Partitions, Result, by_sender
from wearout.runtime.sums import add_up

_ADDED_TOGETHER = 16

# A function that Spark ships may name a kernel, which the executor then imports.
copyreg.pickle(Kernel, lambda kernel: kernel.__qualname__)  # type: ignore[attr-defined]

Opening = Callable[[int, Mapping[int, list[tuple[int, Any]]]], Any]
"""Makes a part from its number and, for each tag, the (sender, value) pairs of its records."""


def record(tag: int, number: int, value: Any, sender: int = 0) -> bytes:
    """A value for the part `number`. Its `tag` tells it from those of other steps in the same partition."""
    return to_bytes((number, tag, sender, value))


def opened_parts(opened: Opening, records: Iterable[bytes]) -> Iterator[tuple[int, Any]]:
    """The number and the part for all that have records."""
    for number, own in groupby(map(from_bytes, records), itemgetter(0)):
        by_tag = defaultdict(list)
        for _, tag, sender, value in own:
            by_tag[tag].append((sender, value))
        yield number, opened(number, by_tag)


@dataclass(frozen=True, eq=False)
class Cluster:
    context: SparkContext
    cached: list[ByteRdd] = field(default_factory=list)
    tags: Iterator[int] = field(default_factory=counting)

    def keep(self, tag: int, records: ByteRdd) -> "SparkPartitions[Any]":
        """A part for each `record`."""
        self.cached.append(kept := records.persist())
        return SparkPartitions(self, {tag: kept}, lambda _, by_tag: by_tag[tag][0][1])

    def spread(self, values: Iterable[Any]) -> "SparkPartitions[Any]":
        """Parts from the driver's own values."""
        tag = next(self.tags)
        pairs = [(number, record(tag, number, value)) for number, value in enumerate(values)]
        sent = ByteRdd(self.context.parallelize(pairs, len(pairs)))
        return self.keep(tag, sent.shuffle(lambda _, own: own, len(pairs)))

    def release(self) -> None:
        while self.cached:
            self.cached.pop().rdd.unpersist()


@dataclass(frozen=True, eq=False)
class SparkPartitions(Partitions[Part]):
    """Only the runs of the input may share a partition; they are collected and exchanged, and no more."""

    cluster: Cluster
    sources: Mapping[int, ByteRdd]
    """By tag."""
    opened: Opening
    may_lack_records: bool = False
    """Whether a partition without records is a part too: an inbox that got no message."""

    @property
    def records(self) -> ByteRdd:
        return reduce(ByteRdd.zip, self.sources.values())

    def __len__(self) -> int:
        return len(next(iter(self.sources.values())))

    def map_with_index(self, work: Callable[[int, Part], Result]) -> "SparkPartitions[Result]":
        opened = self.opened
        return replace(self, opened=lambda number, by_tag: work(number, opened(number, by_tag)))  # type: ignore[return-value]

    def persist(self) -> "SparkPartitions[Part]":
        tag = next(self.cluster.tags)
        return self.cluster.keep(tag, self._packed(tag))

    def zip(self, other: Partitions[Other]) -> "SparkPartitions[tuple[Part, Other]]":
        assert isinstance(other, SparkPartitions)
        first, second = self.opened, other.opened
        return SparkPartitions(
            self.cluster,
            {**self.sources, **other.sources},
            lambda number, by_tag: (first(number, by_tag), second(number, by_tag)),
            self.may_lack_records and other.may_lack_records,
        )

    def shuffle(
        self, send: Callable[[int, Part], Iterable[tuple[int, Any]]], count: int
    ) -> "SparkPartitions[Iterator[tuple[int, Any]]]":
        tag, parts = next(self.cluster.tags), self._parts()

        def messages(partition: int, records: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
            with on_executor():
                for sender, part in parts(partition, records):
                    for receiver, message in send(sender, part):
                        yield int(receiver), record(tag, int(receiver), message, sender)

        inboxes = {tag: self.records.shuffle(messages, count)}
        return SparkPartitions(self.cluster, inboxes, lambda _, by_tag: iter(by_tag.get(tag, ())), True)

    def reduce(self, work: Callable[[Part], Result]) -> Result:
        sums = self.map(work)
        # A bucket's own result is small, but a sum may hold every item, so few of those go to the driver.
        while len(sums) > (_ADDED_TOGETHER if len(sums) == len(self) else 2):
            groups = -(-len(sums) // _ADDED_TOGETHER)
            inboxes = sums.shuffle(lambda number, part: [(number // _ADDED_TOGETHER, part)], groups)
            sums = inboxes.map(lambda inbox: add_up(by_sender(inbox)))
        return add_up(list(sums.collect().values()))

    def collect(self) -> dict[int, Part]:
        with on_driver():
            return dict(map(_unpacked, self._packed().rdd.collect()))

    def __iter__(self) -> Iterator[Part]:
        context, packed = self.cluster.context, self._packed().rdd
        together = max(context.defaultParallelism, len(self) // _ADDED_TOGETHER)
        for first in range(0, len(self), together):
            with on_driver():
                fetched = context.runJob(packed, iter, range(first, min(first + together, len(self))))
            while fetched:
                yield _unpacked(fetched.pop(0))[1]

    def stream(self, consume: Callable[[Iterator[Part]], Result]) -> Result:
        kept = self.persist().records

        def consume_all(_: int, records: Iterable[bytes]) -> list[bytes]:
            with on_executor():
                return [to_bytes(consume(_by_number(records)))]

        with on_driver():
            kept.rdd.count()  # Computes them in parallel, before the one task that reads them all.
            (result,) = kept.rdd.coalesce(1).mapPartitionsWithIndex(consume_all).collect()
        return from_bytes(result)

    def _parts(self) -> Callable[[int, Iterable[bytes]], Iterator[tuple[int, Part]]]:
        return partial(_parts_of, self.opened, self.may_lack_records)

    def _packed(self, tag: int = 0) -> ByteRdd:
        parts = self._parts()

        def pack(partition: int, records: Iterable[bytes]) -> Iterator[bytes]:
            with on_executor():
                for number, part in parts(partition, records):
                    yield record(tag, number, part)

        return self.records.map_partitions(pack)


def _parts_of(
    opened: Opening, may_lack_records: bool, partition: int, records: Iterable[bytes]
) -> Iterator[tuple[int, Any]]:
    for pair in opened_parts(opened, records):
        may_lack_records = False
        yield pair
    if may_lack_records:
        yield partition, opened(partition, {})


def _unpacked(data: bytes | memoryview) -> tuple[int, Any]:
    number, _, _, value = from_bytes(data)
    return number, value


def _by_number(records: Iterable[bytes]) -> Iterator[Any]:
    """They come in order unless an executor was lost. What comes too soon waits on disk."""
    file, early, due = SpillFile(spill_folder(None)), {}, 0
    for data in records:
        number, value = _unpacked(data)
        if number != due:
            early[number] = file.put(memoryview(data))[1:]
            continue
        yield value
        while (due := due + 1) in early:
            yield _unpacked(file.get(*early.pop(due)))[1]
