"""The counts of `wearout check`, over all buckets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from wearout.data.log import Log
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.local.reading import split_rows
from wearout.io.summary import Summary, summarise
from wearout.runtime.partitions import by_sender, partition_of


def summarise_buckets(log: BucketedLog) -> Summary:
    """Add up the buckets' counts. Each user is in one bucket, but items must be counted across them."""
    outline = summarise(log.outline)
    if log.is_whole:
        return outline
    parts = log.buckets.map(summarise).collect().values()
    counts: dict[str, Any] = {
        name: sum(getattr(part, name) for part in parts)
        for name in ("rows", "users", "impressions", "clicks")
    }
    return replace(
        outline,
        **counts,
        items=count_items(log),
        # In ISO 8601, a whole second sorts before its fractions.
        start=min((part.start for part in parts if part.start), default=None),
        end=max((part.end for part in parts if part.end), default=None),
    )


def count_items(log: BucketedLog) -> int:
    """How many distinct items were shown."""
    count = len(log.buckets)

    def send(_: int, bucket: Log) -> Iterator[tuple[int, np.ndarray]]:
        keys = bucket.item.vocabulary.keys[np.flatnonzero(np.bincount(bucket.item.codes[bucket.shown]))]
        return ((owner, keys[rows]) for owner, rows in split_rows(partition_of(keys, count)))

    return log.buckets.shuffle(send, count).reduce(
        lambda inbox: len(np.unique(np.concatenate([np.zeros(0, np.int64), *by_sender(inbox)])))
    )
