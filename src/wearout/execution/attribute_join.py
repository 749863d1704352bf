"""Filling item and user attributes when logs are in buckets.

A user's rows share a bucket, but an item's may lie in any, so item attributes are gathered from all first.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np

from wearout.data.attributes import (
    columns_of,
    has_own_similar,
    lending_rows,
    missing,
    rows_about,
    shared_embeddings,
    with_attributes,
    with_columns,
    with_side_tables,
    with_similar,
)
from wearout.data.log import NEVER, Log, run_offsets
from wearout.data.ordering import sort_order
from wearout.data.schema import ITEM_ATTRIBUTES, SIMILAR
from wearout.execution.bucketed_log import BucketedLog, compact, join
from wearout.execution.local.reading import split_rows
from wearout.runtime.partitions import by_sender, partition_of


def attribute_joiner(log: BucketedLog, source: BucketedLog) -> Callable[[Log, Log], Log]:
    """A function that completes a bucket of `log`, given the same bucket of `source`."""
    if log.is_whole:
        return with_attributes
    outline = source.outline
    available, fills_gaps = _item_columns(outline), outline.layout != "candidates"

    def needs(bucket: Log) -> tuple[list[str], int]:
        own = columns_of(bucket)
        names = [name for name in available if name not in own or (fills_gaps and missing(own[name]).any())]
        return names, int(bucket.time.min(initial=NEVER))

    names, starts = zip(*log.buckets.map(needs).collect().values(), strict=True)
    needed = set().union(*names)
    item_source = item_rows(source, min(starts), needed) if needed else None
    items, users, groups = outline.item_table, outline.user_table, set(outline.groups)
    by, embeddings = set(outline.by), shared_embeddings(log.outline, outline)
    gives_similar = not has_own_similar(log.outline, outline)

    def fill(bucket: Log, source_bucket: Log) -> Log:
        bucket = with_side_tables(
            bucket, rows_about(items, bucket.item), rows_about(users, bucket.user), groups, by
        )
        if embeddings is not None and gives_similar:
            bucket = with_similar(bucket, embeddings.duplicates)
        bucket = with_attributes(
            bucket if item_source is None else with_attributes(bucket, item_source), source_bucket
        )
        return replace(bucket, embeddings=embeddings)

    return fill


def item_rows(source: BucketedLog, since: int, names: Collection[str] | None = None) -> Log:
    """A few rows of every item, which give the same attributes as all would, from the time `since` on.

    They have only the columns `names`, by default all of the items' own, and the item stands in for the user.
    """
    count, names = len(source.buckets), _item_columns(source.outline) if names is None else names

    def narrow(log: Log) -> Log:
        bare = Log(log.layout, log.item, log.item, log.time, log.click_time, log.shown, log.source_row)
        return with_columns(bare, {name: columns_of(log)[name] for name in sorted(names)}, log.groups)

    if source.is_whole:
        return narrow(source.outline)

    def send(_: int, bucket: Log) -> Iterator[tuple[int, Log]]:
        bucket = narrow(bucket)
        # One bucket cannot tell which of its later rows change a value, since others' rows lie between them.
        bucket = bucket.take((bucket.time >= since) | _newest_before(bucket, since))
        for owner, rows in split_rows(partition_of(bucket.item.keys(), count)):
            yield owner, compact(bucket.take(rows))

    empty = compact(narrow(source.outline).take(slice(0)))

    def receive(inbox: Iterator[tuple[int, Log]]) -> Log:
        rows = join([empty, *by_sender(inbox)])
        return compact(rows.take(lending_rows(rows)))

    return join(list(source.buckets.shuffle(send, count).map(receive)))


def _item_columns(log: Log) -> list[str]:
    derived = () if log.embeddings is None or has_own_similar(log) else (SIMILAR,)
    return [name for name in (*ITEM_ATTRIBUTES, *log.groups) if name in log.columns and name not in derived]


def _newest_before(log: Log, time: int) -> np.ndarray:
    """A mask of each item's last row before `time`, and for each column the last that has a value."""
    order, wanted = sort_order(log.item.codes, log.time), np.zeros(len(log), bool)
    order = order[log.time[order] < time]
    for column in (log.item, *columns_of(log).values()):
        rows = order[~missing(column)[order]]
        wanted[rows[run_offsets(log.item.codes[rows])[1:] - 1]] = True
    return wanted
