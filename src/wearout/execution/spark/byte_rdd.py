"""An RDD whose records are bytes, with the few operations that `SparkPartitions` is built from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyspark import RDD, StorageLevel
from pyspark.sql import DataFrame, SparkSession


@dataclass(frozen=True, eq=False)
class ByteRdd:
    rdd: RDD

    @classmethod
    def of(cls, table: DataFrame) -> "ByteRdd":
        """The values of a table's one binary column."""
        return cls(table.rdd.map(lambda row: row[0]))

    def table(self, session: SparkSession) -> DataFrame:
        """A table of one binary column, with the same partitions."""
        return session.createDataFrame(self.rdd.map(lambda data: (data,)), "data binary", verifySchema=False)

    def __len__(self) -> int:
        """The number of partitions."""
        return self.rdd.getNumPartitions()

    def map_partitions(self, work: Callable[[int, Iterable[bytes]], Iterable[bytes]]) -> "ByteRdd":
        """Apply `work` to each partition's number and records."""
        return ByteRdd(self.rdd.mapPartitionsWithIndex(work, preservesPartitioning=True))

    def shuffle(
        self, send: Callable[[int, Iterable[Any]], Iterable[tuple[int, bytes]]], count: int
    ) -> "ByteRdd":
        """Each partition sends (receiver, record) pairs to `count` new partitions."""
        # `int` makes the key the partition's number. Spark takes two RDDs to be partitioned alike, as `zip`
        # needs, only if both were given the very same function.
        received = self.rdd.mapPartitionsWithIndex(send).partitionBy(count, int)
        return ByteRdd(received.mapPartitions(_values, preservesPartitioning=True))

    def zip(self, other: "ByteRdd") -> "ByteRdd":
        """Each partition has the records of both sides, which must have been shuffled to the same count."""
        both = ByteRdd(self.rdd.union(other.rdd))
        assert len(both) == len(self)
        return both

    def persist(self) -> "ByteRdd":
        """Store the records on the executors' disks, so that the size of Java's heap does not matter."""
        return ByteRdd(self.rdd.persist(StorageLevel.DISK_ONLY))


def _values(pairs: Iterable[tuple[int, bytes]]) -> Iterator[bytes]:
    return (value for _, value in pairs)
