"""Cutting a log that is in memory into partitions of whole users, to work on them in parallel."""

from wearout.data.log import Log
from wearout.runtime.partitions import MemoryPartitions
from wearout.runtime.threads import group_spans


def slices_of(log: Log, rows: int | None = None) -> MemoryPartitions[Log]:
    """A log as partitions of about `rows` rows. They are views, so they take no memory.

    The cuts depend on the log alone, so sums over the partitions are the same on every machine.
    """
    offsets = log.user_offsets
    spans = group_spans(offsets, rows or min(max(len(log) // 4 + 1, 100_000), 650_000))
    return MemoryPartitions.of(log.take(slice(offsets[first], offsets[stop])) for first, stop in spans)
