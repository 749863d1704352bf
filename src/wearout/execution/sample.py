"""Seeded samples of whole users, for the work that cannot be done one bucket at a time."""

import threading
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import polars as pl

from wearout.data.labels import keys_of
from wearout.data.log import SIDE_TABLES, Log
from wearout.data.slices import slices_of
from wearout.diagnosis.click_model.item_periods import PERIOD
from wearout.execution.bucketed_log import BucketedLog, compact, join
from wearout.execution.budget import DIAGNOSING, LOG_ROW_BYTES, MB, Budget
from wearout.execution.item_rates import item_rates
from wearout.execution.local.workspace import Workspace
from wearout.features.batch import Spilled, UserSample
from wearout.features.far_plus import SPANS
from wearout.features.items import ItemRates, ItemRateSource
from wearout.runtime.draws import scrambled
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import notes, task
from wearout.runtime.sums import Keyed

_PRIORITY_BITS = 16
_FIRST_STREAM = 1000
"""Added to the seed, so that these draws are independent of those that the diagnosis makes."""

_ITEM_BYTES, _CLICKED_ITEM_BYTES, _PERIOD_BYTES = 170, 500, 100
"""What the diagnosis holds for each item, extra for each clicked one, and for each period of a busy one."""
_BUSY_ITEMS = 15_000
"""An item is busy if it has more than one row in this many."""
_BYTES_BESIDES_ITEMS, _LEAST_BYTES_FOR_ITEMS = 400 * MB, 600 * MB
_ONE_ITEM_IN = 64
"""The diagnosis's memory is estimated from this fraction of the items."""

RowFilter = Callable[[Log], np.ndarray]
"""Gives a mask of a bucket's rows."""


def sample_to_train(
    space: Workspace, log: BucketedLog, seed: int, retention: int, user: str | None = None
) -> Log:
    """The rows to train on, in memory: the whole log, or a `UserSample` if it exceeds the `sample_rows`.

    A sample's item rates count all users, and are ready for `retention`. A named `user` joins the sample.
    """
    budget = space.budget
    if log.is_whole and log.rows <= budget.sample_rows:
        return log.outline
    # `log.rows` includes duplicates, which must not push a log over the limit.
    rows = log.rows if log.rows <= budget.sample_rows else log.buckets.reduce(len)
    used = min(rows, budget.sample_rows)
    budget.require(budget.training_bytes(used), f"Training on {used:,} rows")
    if used == rows:
        return Log(**_gather(log, log.buckets))

    chosen = choose_users(log.buckets, used, seed, user)
    columns = _gather(log, _filtered(log.buckets, chosen))
    limit = f"the {used:,} that are used without --memory" if budget.is_default else f"--memory {budget}"
    note = (
        f"The log's {rows:,} rows exceed {limit}, so rankers are trained and tested on a "
        f"seeded sample of whole users, with {len(columns['time']):,} rows."
    )
    everyone, whole = None, None
    if log.outline.has_non_clicks:
        everyone = AllUserRates(log.buckets, chosen)
        everyone.prepare(retention)
        note += " Item click rates come from all users."
    if space.local_folder is not None:  # A network cannot stream rows that lie on Spark.
        whole = Spilled(log.slices, space.local_folder)
        note += " A network that is saved learns from all rows."
    notes.warning("%s", note)  # A warning, because Python's default logging hides INFO.
    return UserSample(**columns, everyone=everyone, note=note, whole=whole)


def buckets_to_diagnose(log: BucketedLog, budget: Budget) -> tuple[Partitions[Log], str | None]:
    """The users to diagnose, and a note if they are a sample.

    The click model holds effects for every item at once. If those exceed a `--memory` that the user gave, a
    sample of users is diagnosed. If they exceed the machine's memory, the job is refused.
    """
    room = max(budget.total - _BYTES_BESIDES_ITEMS, _LEAST_BYTES_FOR_ITEMS)
    clicked_item_bytes = _CLICKED_ITEM_BYTES if log.outline.has_non_clicks else 0
    if log.rows * (_ITEM_BYTES + clicked_item_bytes + _PERIOD_BYTES) <= room:
        return log.slices, None  # It would fit even if every row had an item of its own.

    periods = log.buckets.reduce(_count_some_item_periods).table
    items = periods.group_by("key").agg(pl.sum("rows", "clicks"), periods=pl.len())
    clicked_items = int((items["clicks"] > 0).sum())
    busy_periods = int(items.filter(pl.col("rows") > log.rows / _BUSY_ITEMS)["periods"].sum())
    item_bytes = _ONE_ITEM_IN * (len(items) * _ITEM_BYTES + clicked_items * clicked_item_bytes)
    needed = item_bytes + _ONE_ITEM_IN * busy_periods * _PERIOD_BYTES
    budget.require(needed, "Diagnosing a log with this many items")
    if budget.is_default or needed <= room:
        return log.slices, None

    # Each row brings at most one new item and one new period, and each click one newly clicked item.
    row_bytes = _PERIOD_BYTES + DIAGNOSING + LOG_ROW_BYTES
    click_rate = int(items["clicks"].sum()) / int(items["rows"].sum())
    new_item_bytes = _ITEM_BYTES + clicked_item_bytes * click_rate
    rows = int(max(room / (new_item_bytes + row_bytes), (room - item_bytes) / row_bytes))
    note = (
        f"The log has too many items for --memory {budget}, so the diagnosis rests on a sample of whole "
        f"users, with about {rows:,} of the {log.rows:,} rows. Its counts are the sample's."
    )
    notes.warning("%s", note)
    chosen = choose_users(log.buckets, rows, seed=0)
    return slices_of(join(list(_filtered(log.buckets, chosen)))), note


def _count_some_item_periods(bucket: Log) -> Keyed:
    """Rows and clicks by item and period, for one item in `_ONE_ITEM_IN`."""
    keys = bucket.item.vocabulary.keys
    log = bucket.take((keys % _ONE_ITEM_IN == 0)[bucket.item.codes])
    rows = pl.DataFrame({"key": log.item.keys(), "period": log.time // PERIOD, "clicks": log.clicked})
    counted = rows.cast(pl.Int64).with_columns(rows=pl.lit(1, pl.Int64))
    return Keyed(counted, ("key", "period"), ("rows", "clicks")).merged()


def choose_users(buckets: Partitions[Log], rows: int, seed: int, user: str | None = None) -> RowFilter:
    """Choose whole users with about `rows` rows in all, whatever the buckets and the order of the input.

    Each user draws a priority from their key and the seed, and users are taken in that order. A user who
    would fill over a quarter of the sample comes after all others.
    """

    def user_keys(bucket: Log) -> np.ndarray:
        return bucket.user[bucket.user_offsets[:-1]].keys()

    def priorities(bucket: Log) -> np.ndarray:
        draws = scrambled(user_keys(bucket), _FIRST_STREAM + seed) >> np.uint64(64 - _PRIORITY_BITS)
        is_huge = np.diff(bucket.user_offsets) > rows // 4
        return draws.astype(np.int64) + (is_huge << _PRIORITY_BITS)

    def rows_by_priority(bucket: Log) -> np.ndarray:
        sizes = np.diff(bucket.user_offsets)
        return np.bincount(priorities(bucket), sizes, minlength=2 << _PRIORITY_BITS).astype(np.int64)

    counts = buckets.reduce(rows_by_priority)
    first_user = np.flatnonzero(counts)[0]  # Taken even if their rows alone exceed the sample.
    cutoff = max(np.cumsum(counts).searchsorted(rows, "right"), first_user + 1)

    def chosen(bucket: Log) -> np.ndarray:
        is_chosen = (priorities(bucket) < cutoff) | (user_keys(bucket) == keys_of([user]))
        return np.repeat(is_chosen, np.diff(bucket.user_offsets))

    return chosen


class AllUserRates:
    """Item rates over all users of a bucketed log, for the rows of the `chosen` sample.

    Only the rows that `counted` masks are counted; by default all. Each new retention takes one pass over
    the buckets.
    """

    def __init__(self, buckets: Partitions[Log], chosen: RowFilter, counted: RowFilter | None = None):
        self._buckets, self._chosen, self._counted = buckets, chosen, counted
        self._by_retention: dict[int, ItemRateSource] = {}
        """Only the latest two are kept, since tuning may try dozens."""
        self._lock = threading.Lock()

    def prepare(self, retention: int) -> ItemRateSource:
        chosen, counted = self._chosen, self._counted  # Spark cannot send `self`, which holds a lock.
        is_whole = len(self._buckets) == 1  # Its rates then serve any query.

        def events_and_queries(bucket: Log) -> tuple[Log, Log]:
            events = bucket if counted is None else bucket.take(counted(bucket))
            return events, events if is_whole else bucket.take(chosen(bucket))

        with self._lock:
            if retention not in self._by_retention:
                self._by_retention = dict(list(self._by_retention.items())[-1:])
                with task("Counting items"):
                    pairs = self._buckets.map(events_and_queries)
                    (self._by_retention[retention],) = item_rates(pairs, retention, SPANS, together=True)
            return self._by_retention[retention]

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        return self.prepare(retention).rates(item, time, retention, spans)

    def among(self, rows: RowFilter) -> "AllUserRates":
        """The rates when only the masked `rows` are counted."""
        fewer = AllUserRates(self._buckets, self._chosen, rows)
        for retention in self._by_retention:
            fewer.prepare(retention)
        return fewer


def _filtered(buckets: Partitions[Log], chosen: RowFilter) -> Partitions[Log]:
    return buckets.map(lambda bucket: compact(bucket.take(chosen(bucket))))


def _gather(log: BucketedLog, parts: Partitions[Log]) -> dict[str, Any]:
    """The fields of one `Log` with the rows of all `parts`, and the side tables and report of `log`."""
    with task("Gathering rows to train on"):
        joined = join(list(parts))
    from_outline = ("reading", *SIDE_TABLES)
    return {f.name: getattr(log.outline if f.name in from_outline else joined, f.name) for f in fields(Log)}
