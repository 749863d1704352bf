"""Seeded samples of whole users, for the work that cannot be done a bucket at a time."""

import threading
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import polars as pl

from wearout.data.labels import keys_of
from wearout.data.log import Log
from wearout.data.slices import slices_of
from wearout.diagnosis.click_model.item_periods import PERIOD
from wearout.execution.bucketed_log import BucketedLog, compact, join
from wearout.execution.budget import DIAGNOSING, MB, Budget
from wearout.execution.item_rates import PrecomputedRates, precompute_rates
from wearout.execution.local.partitions import DiskPartitions
from wearout.features.batch import Spilled, UserSample
from wearout.features.far_plus import SPANS
from wearout.features.items import ItemRates
from wearout.runtime.draws import scrambled
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import notes, task
from wearout.runtime.sums import Keyed

_LOT_BITS = 16
_FIRST_STREAM = 1000
"""Clear of the diagnosis's own draws, which sample this sample again."""

_ITEM_BYTES, _CLICKED_ITEM_BYTES, _PERIOD_BYTES = 170, 500, 100
"""What the diagnosis holds for each item, for each clicked one besides, and for each period of a busy one."""
_BUSY_ITEMS = 15_000
"""An item is busy if it has more than one in so many rows."""
_BESIDES_ITEMS, _LEAST_FOR_ITEMS = 400 * MB, 600 * MB
_ONE_ITEM_IN = 64

RowFilter = Callable[[Log], np.ndarray]
"""A mask of a bucket's rows."""


def sample_to_train(
    log: BucketedLog, budget: Budget, seed: int, retention: int, user: str | None = None
) -> Log:
    """The whole log if it fits, or else a `UserSample`, whose item rates are ready for `retention`.

    A `user` who is named joins the sample.
    """
    if log.is_whole:
        return log.outline
    most = budget.sample_rows(log.row_size)
    if log.rows <= most:
        return Log(**_gathered(log, log.buckets))
    chosen = choose_users(log.buckets, most, seed, user)
    everyone = AllUserRates(log.buckets, chosen) if log.outline.has_non_clicks else None
    if everyone is not None:
        everyone.prepare(retention)
    columns = _gathered(log, _only(chosen, log.buckets))
    note = (
        f"The log's {log.rows:,} rows exceed --memory {budget}, so rankers are trained and tested on a "
        f"seeded sample of whole users, with {len(columns['time']):,} rows."
    ) + " Item click rates come from all users." * (everyone is not None)
    spill = (
        log.buckets.spill if isinstance(log.buckets, DiskPartitions) else None
    )  # Spark's rows stay on Spark.
    note += " A network that is saved learns from all rows." * (spill is not None)
    notes.warning("%s", note)  # Python callers see nothing less.
    whole = None if spill is None else Spilled(log.buckets, spill.folder)
    return UserSample(**columns, everyone=everyone, note=note, whole=whole)


def buckets_to_diagnose(log: BucketedLog, budget: Budget) -> tuple[Partitions[Log], str | None]:
    """All users, unless the click model's effects for their items exceed the memory. Then a note says so."""
    room = max(budget.total - _BESIDES_ITEMS, _LEAST_FOR_ITEMS)
    clicked_bytes = _CLICKED_ITEM_BYTES * log.outline.has_non_clicks
    if log.rows * (_ITEM_BYTES + clicked_bytes + _PERIOD_BYTES) <= room:
        return log.slices, None
    some = log.buckets.reduce(_some_periods).table.group_by("key").agg(pl.sum("rows", "clicks"), pl.len())
    items = _ONE_ITEM_IN * (len(some) * _ITEM_BYTES + int((some["clicks"] > 0).sum()) * clicked_bytes)
    periods = _ONE_ITEM_IN * int(some.filter(pl.col("rows") > log.rows / _BUSY_ITEMS)["len"].sum())
    if items + periods * _PERIOD_BYTES <= room:
        return log.slices, None
    # Each row brings at most one new item and one new period, and each click one newly clicked item.
    each = _PERIOD_BYTES + DIAGNOSING + 2 * log.row_size
    new_item = _ITEM_BYTES + clicked_bytes * int(some["clicks"].sum()) / int(some["rows"].sum())
    rows = int(max(room / (new_item + each), (room - items) / each))
    chosen = choose_users(log.buckets, rows, 0)
    note = (
        f"The log has too many items for --memory {budget}, so the diagnosis rests on a sample of whole "
        f"users, with about {rows:,} of the {log.rows:,} rows. Its counts are the sample's."
    )
    notes.warning("%s", note)
    return slices_of(join(list(_only(chosen, log.buckets)))), note


def _some_periods(bucket: Log) -> Keyed:
    keys = bucket.item.vocabulary.keys
    log = bucket.take((keys % _ONE_ITEM_IN == 0)[bucket.item.codes])
    rows = pl.DataFrame({"key": log.item.keys(), "period": log.time // PERIOD, "clicks": log.clicked})
    counted = rows.cast(pl.Int64).with_columns(rows=pl.lit(1, pl.Int64))
    return Keyed(counted, ("key", "period"), ("rows", "clicks")).merged()


def choose_users(buckets: Partitions[Log], rows: int, seed: int, user: str | None = None) -> RowFilter:
    """About `rows` rows of whole users. Neither the buckets nor the order of the input change who."""

    def lots(bucket: Log) -> tuple[np.ndarray, np.ndarray]:
        """Each user's lot and rows. One who would take a quarter of the sample comes after all others."""
        keys, sizes = bucket.user[bucket.user_offsets[:-1]].keys(), np.diff(bucket.user_offsets)
        drawn = (scrambled(keys, _FIRST_STREAM + seed) >> np.uint64(64 - _LOT_BITS)).astype(np.int64)
        return drawn + ((sizes > rows // 4) << _LOT_BITS), sizes

    by_lot = buckets.reduce(lambda bucket: np.bincount(*lots(bucket), 2 << _LOT_BITS).astype(np.int64))
    stop = max(np.cumsum(by_lot).searchsorted(rows, "right"), np.flatnonzero(by_lot)[0] + 1)

    def chosen(bucket: Log) -> np.ndarray:
        drawn, sizes = lots(bucket)
        named = bucket.user[bucket.user_offsets[:-1]].keys() == keys_of([user])
        return np.repeat((drawn < stop) | named, sizes)

    return chosen


class AllUserRates:
    """The `Everyone` of a sample. Each new retention takes one pass over the buckets."""

    def __init__(self, buckets: Partitions[Log], chosen: RowFilter, counted: RowFilter | None = None):
        self._buckets, self._chosen, self._counted = buckets, chosen, counted
        self._answers: dict[int, PrecomputedRates] = {}
        """By retention. Only the latest two stay, since a search may try dozens."""
        self._asking = threading.Lock()

    def prepare(self, retention: int) -> PrecomputedRates:
        chosen, counted = self._chosen, self._counted
        with self._asking:
            if retention not in self._answers:
                pairs = self._buckets.map(
                    lambda log: (log if counted is None else log.take(counted(log)), log.take(chosen(log)))
                )
                self._answers = dict(list(self._answers.items())[-1:])
                with task("Counting items"):
                    (self._answers[retention],) = precompute_rates(pairs, retention, SPANS, together=True)
            return self._answers[retention]

    def rates(
        self, item: np.ndarray, time: np.ndarray, retention: int, spans: tuple[int, ...] = ()
    ) -> ItemRates:
        return self.prepare(retention).rates(item, time, retention, spans)

    def among(self, rows: RowFilter) -> "AllUserRates":
        fewer = AllUserRates(self._buckets, self._chosen, rows)
        for retention in self._answers:
            fewer.prepare(retention)
        return fewer


def _only(chosen: RowFilter, buckets: Partitions[Log]) -> Partitions[Log]:
    return buckets.map(lambda bucket: compact(bucket.take(chosen(bucket))))


def _gathered(log: BucketedLog, parts: Partitions[Log]) -> dict[str, Any]:
    """The fields of a `Log` of all `parts`."""
    with task("Gathering rows to train on"):
        joined = join(list(parts))
    described = ("reading", "item_table", "user_table")
    return {f.name: getattr(log.outline if f.name in described else joined, f.name) for f in fields(Log)}
