"""Records of bytes, which Java keeps, pairs and shuffles without a look inside.

PySpark's own `zip`, `partitionBy`, `DataFrame.rdd` and `createDataFrame` each pass every record through one
more Python process and pickle it. This module alone reaches below them, to the Java objects that they wrap.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyspark import RDD, SparkContext, StorageLevel
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame, SparkSession


@dataclass(frozen=True, eq=False)
class ByteRdd:
    rdd: RDD

    @classmethod
    def of(cls, table: DataFrame) -> "ByteRdd":
        """The values of a table's one binary column."""
        context = table.sparkSession.sparkContext
        return _wrapped(getattr(table._jdf, "as")(_binary(context)).toJavaRDD(), context)

    def table(self, session: SparkSession) -> DataFrame:
        """One binary column, with the same partitions."""
        rows = session._jsparkSession.createDataset(self._java().rdd(), _binary(self.rdd.context))
        return DataFrame(rows.toDF(), session)

    def mapped(self, work: Callable[[int, Iterable[bytes]], Iterable[bytes]]) -> "ByteRdd":
        """`work` on each partition's number and records."""
        return ByteRdd(self.rdd.mapPartitionsWithIndex(work, preservesPartitioning=True))

    def routed(
        self, send: Callable[[int, Iterable[Any]], Iterable[tuple[int, bytes]]], count: int
    ) -> "ByteRdd":
        """Each partition sends (receiver, record) pairs to `count` new ones."""

        def keyed(partition: int, records: Iterable[Any]) -> Iterator[bytes]:
            for receiver, record in send(partition, records):
                yield from (int(receiver).to_bytes(8), record)

        # It must not claim to preserve the partitioning, or Spark would skip the shuffle.
        sent = ByteRdd(self.rdd.mapPartitionsWithIndex(keyed))._java()
        java: Any = self.rdd.context._jvm
        pairs = java.PairwiseRDD(sent.rdd()).asJavaPairRDD().partitionBy(java.PythonPartitioner(count, 0))
        return _wrapped(java.PythonRDD.valueOfPair(pairs), self.rdd.context)

    def zip(self, other: "ByteRdd") -> "ByteRdd":
        """Each partition has the records of both, which must have been `routed` to equally many."""
        both = _wrapped(self._java().union(other._java()), self.rdd.context)
        assert len(both) == len(self)
        return both

    def persist(self) -> "ByteRdd":
        """On disk, so that the size of Java's heap does not matter."""
        return ByteRdd(_wrapped(self._java(), self.rdd.context).rdd.persist(StorageLevel.DISK_ONLY))

    def work_out(self) -> None:
        """Fill what is persisted now."""
        self._java().count()

    def in_one(self) -> "ByteRdd":
        return ByteRdd(self.rdd.coalesce(1))

    def __len__(self) -> int:
        """The number of partitions."""
        return self.rdd.getNumPartitions()

    def _java(self) -> Any:
        return self.rdd._reserialize(NoOpSerializer())._jrdd


def _wrapped(records: Any, context: SparkContext) -> ByteRdd:
    return ByteRdd(RDD(records, context, NoOpSerializer()))


def _binary(context: SparkContext) -> Any:
    java: Any = context._jvm
    return java.org.apache.spark.sql.Encoders.BINARY()
