"""The first pass: what a log holds, from which the bins and cells of every later pass are fixed."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.metrics.fatigue import user_sums
from wearout.metrics.intervals import moments_of
from wearout.runtime.sums import Keyed


@dataclass(frozen=True)
class LogColumns:
    """Which columns a log has."""

    has_non_clicks: bool
    columns: frozenset[str]
    groups: tuple[str, ...]
    simulated: bool = False

    @classmethod
    def of(cls, log: Log) -> "LogColumns":
        return cls(log.has_non_clicks, log.columns, tuple(log.groups), log.reading.simulated)


@dataclass(frozen=True, eq=False)
class LogCounts:
    """Counts of showings that add up across buckets."""

    users: np.ndarray
    """The moments of users' clicks and rows."""
    lists: int
    items: Keyed
    """Each one's `key`, `rows`, `first` time and `category` key. Names would take more room than all that."""
    labels: dict[str, Keyed]
    histograms: dict[str, Keyed]

    @classmethod
    def of(cls, bucket: Log) -> "LogCounts":
        log = impressions_of(bucket)
        activity, sizes = activity_of(log), np.diff(log.list_offsets())
        numbers = {**activity, "list_size": sizes, "position": log.position}
        if log.base_score is not None:  # Without its last bits, a float has few enough values to count.
            bits = np.ascontiguousarray(log.base_score).view(np.int32)
            numbers["base_score"] = (bits & -256).view(np.float32)
        numbers["end_seconds"] = np.array([log.time.min(), log.time.max()] if len(log) else []) // 10**6
        labels = {"category": log.category, "gender": log.gender}
        return cls(
            users=moments_of(activity["user_clicks"], activity["user_rows"]),
            lists=len(sizes),
            items=_items(log),
            labels={name: label_table(column) for name, column in labels.items() if column is not None},
            histograms={name: histogram_of(column) for name, column in numbers.items() if column is not None},
        )

    def histogram(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's histogram, `in_order`. Empty if the log lacks it."""
        return in_order(self.histograms[name]) if name in self.histograms else (np.zeros(0), np.zeros(0))

    def commonest(self, name: str, count: int) -> pl.DataFrame:
        """The `key` and `name` of a column's most shown labels."""
        if name not in self.labels:
            return pl.DataFrame(schema={"key": pl.Int64, "name": pl.String})
        return self.labels[name].table.sort("rows", "key", descending=True).head(count)


def impressions_of(log: Log) -> Log:
    """The log without its clicks that have no showing."""
    return log if log.shown.all() else log.take(log.shown)


def activity_of(log: Log) -> dict[str, np.ndarray]:
    """Each user's showings, and the clicks on them."""
    counted = {"user_rows": log.shown, "user_clicks": log.shown & log.clicked}
    return {name: user_sums(log.user_offsets, rows) for name, rows in counted.items()}


def _items(log: Log) -> Keyed:
    category = np.zeros(len(log), np.int64) if log.category is None else log.category.keys()
    rows = pl.DataFrame({"item": log.item.codes, "first": log.time, "category": category})
    items = rows.group_by("item").agg(pl.min("first", "category"), rows=pl.len().cast(pl.Int64))
    keys = log.item.vocabulary.keys[items["item"].to_numpy()]
    return Keyed(items.drop("item").with_columns(key=pl.Series(keys)), ("key",), ("rows",))


def label_table(labels: Labels) -> Keyed:
    """The `key`, `name` and `rows` of each label that occurs."""
    rows = np.bincount(labels.codes + 1, minlength=len(labels.vocabulary) + 1)[1:]
    table = pl.DataFrame({"key": labels.vocabulary.keys, "name": labels.vocabulary.names, "rows": rows})
    return Keyed(table.filter(pl.col("rows") > 0), ("key",), ("rows",))


def histogram_of(column: np.ndarray) -> Keyed:
    values, rows = np.unique(column[np.isfinite(column)], return_counts=True)
    table = pl.DataFrame({"value": values.astype(np.float64) + 0.0, "rows": rows})  # -0.0 becomes 0.0.
    return Keyed(table, ("value",), ("rows",))


def in_order(histogram: Keyed) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in ascending order, and how often each occurs."""
    table = histogram.table.sort("value")
    return table["value"].to_numpy(), table["rows"].to_numpy()
