"""`Partitions` on Spark, which stores and moves them only as the bytes that `codec` makes.

Each RDD record holds a partition's number, a tag, a sender and a value. Every persisted or shuffled dataset
has a tag of its own, so that zipped datasets can share an RDD partition. `map` adds no Spark stage: it only
extends the function that builds a partition's value from its records.
"""

import copyreg
import math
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
from wearout.runtime.partitions import Inbox, Other, Part, Partitions, Result, by_sender
from wearout.runtime.sums import add_up

_ADDED_TOGETHER = 16

# A function that Spark sends to executors may use a kernel. Pickle it by name, so that they import it.
copyreg.pickle(Kernel, lambda kernel: kernel.__qualname__)  # type: ignore[attr-defined]

BuildPart = Callable[[int, Mapping[int, list[tuple[int, Any]]]], Any]
"""Builds a partition's value from its number and, for each tag, the (sender, value) pairs of its records."""


def record(tag: int, number: int, value: Any, sender: int = 0) -> bytes:
    """The RDD record that carries `value` to partition `number` of the dataset `tag`."""
    return to_bytes((number, tag, sender, value))


def build_parts(build: BuildPart, records: Iterable[bytes]) -> Iterator[tuple[int, Any]]:
    """The number and value of each partition that has records among these."""
    for number, own in groupby(map(from_bytes, records), itemgetter(0)):
        by_tag = defaultdict(list)
        for _, tag, sender, value in own:
            by_tag[tag].append((sender, value))
        yield number, build(number, by_tag)


@dataclass(frozen=True, eq=False)
class Cluster:
    """One job's use of a SparkContext: the RDDs that it has persisted, and the tags that it has given out."""

    context: SparkContext
    cached: list[ByteRdd] = field(default_factory=list)
    tags: Iterator[int] = field(default_factory=counting)

    def keep(self, tag: int, records: ByteRdd) -> "SparkPartitions[Any]":
        """Persist the records, each of which is the value of one partition."""
        kept = records.persist()
        self.cached.append(kept)
        return SparkPartitions(self, {tag: kept}, lambda _, by_tag: by_tag[tag][0][1])

    def spread(self, values: Iterable[Any]) -> "SparkPartitions[Any]":
        """Send each of the driver's values to the executors, as one partition."""
        tag = next(self.tags)
        pairs = [(number, record(tag, number, value)) for number, value in enumerate(values)]
        sent = ByteRdd(self.context.parallelize(pairs, len(pairs)))
        return self.keep(tag, sent.shuffle(lambda _, own: own, len(pairs)))

    def release(self) -> None:
        while self.cached:
            self.cached.pop().rdd.unpersist()


@dataclass(frozen=True, eq=False)
class SparkPartitions(Partitions[Part]):
    """Partition `n` lies in RDD partition `n`.

    The chunks of an input are the exception: several may share an RDD partition. They support only `map`,
    `collect` and `shuffle`.
    """

    cluster: Cluster
    sources: Mapping[int, ByteRdd]
    """The records of each dataset that the values are built from, by its tag."""
    build: BuildPart
    may_lack_records: bool = False
    """Whether an RDD partition without records still has a value, as an empty inbox does."""

    @property
    def records(self) -> ByteRdd:
        return reduce(ByteRdd.zip, self.sources.values())

    def __len__(self) -> int:
        return len(next(iter(self.sources.values())))

    def map_with_index(self, work: Callable[[int, Part], Result]) -> "SparkPartitions[Result]":
        build = self.build
        return replace(self, build=lambda number, by_tag: work(number, build(number, by_tag)))  # type: ignore[return-value]

    def persist(self) -> "SparkPartitions[Part]":
        tag = next(self.cluster.tags)
        return self.cluster.keep(tag, self._packed(tag))

    def zip(self, other: Partitions[Other]) -> "SparkPartitions[tuple[Part, Other]]":
        assert isinstance(other, SparkPartitions)
        first, second = self.build, other.build
        return SparkPartitions(
            self.cluster,
            {**self.sources, **other.sources},
            lambda number, by_tag: (first(number, by_tag), second(number, by_tag)),
            self.may_lack_records and other.may_lack_records,
        )

    def shuffle(
        self, send: Callable[[int, Part], Iterable[tuple[int, Any]]], count: int
    ) -> "SparkPartitions[Inbox]":
        tag, parts = next(self.cluster.tags), self._parts()

        def messages(partition: int, records: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
            with on_executor():
                for sender, part in parts(partition, records):
                    for receiver, message in send(sender, part):
                        yield int(receiver), record(tag, int(receiver), message, sender)

        inboxes = {tag: self.records.shuffle(messages, count)}
        return SparkPartitions(
            self.cluster, inboxes, lambda _, by_tag: iter(by_tag.get(tag, ())), may_lack_records=True
        )

    def reduce(self, work: Callable[[Part], Result]) -> Result:
        sums = self.map(work)
        # One bucket's result is small, but a partial sum may hold every item. So once there are partial
        # sums, they are added on the executors until two are left for the driver.
        while len(sums) > (_ADDED_TOGETHER if len(sums) == len(self) else 2):
            groups = math.ceil(len(sums) / _ADDED_TOGETHER)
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
        return partial(_parts_of, self.build, self.may_lack_records)

    def _packed(self, tag: int = 0) -> ByteRdd:
        """One record for each partition, with its computed value."""
        parts = self._parts()

        def pack(partition: int, records: Iterable[bytes]) -> Iterator[bytes]:
            with on_executor():
                for number, part in parts(partition, records):
                    yield record(tag, number, part)

        return self.records.map_partitions(pack)


def _parts_of(
    build: BuildPart, may_lack_records: bool, partition: int, records: Iterable[bytes]
) -> Iterator[tuple[int, Any]]:
    for pair in build_parts(build, records):
        may_lack_records = False
        yield pair
    if may_lack_records:
        yield partition, build(partition, {})


def _unpacked(data: bytes | memoryview) -> tuple[int, Any]:
    number, _, _, value = from_bytes(data)
    return number, value


def _by_number(records: Iterable[bytes]) -> Iterator[Any]:
    """The records' values by ascending partition number.

    Records arrive in that order unless an executor was lost. Those that arrive early wait on disk.
    """
    file, early, due = SpillFile(spill_folder(None)), {}, 0
    for data in records:
        number, value = _unpacked(data)
        if number != due:
            early[number] = file.put(memoryview(data))[1:]
            continue
        yield value
        due += 1
        while due in early:
            yield _unpacked(file.get(*early.pop(due)))[1]
            due += 1
