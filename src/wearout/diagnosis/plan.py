"""The keys, segments and bins that all partitions of a log must agree on."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from wearout.diagnosis.bins import Bins, quantiles
from wearout.diagnosis.click_model.item_periods import ItemPeriods
from wearout.diagnosis.exposure import FatigueKey, keys_in
from wearout.diagnosis.log_counts import LogColumns, LogCounts
from wearout.diagnosis.segments import SegmentColumn, Segments
from wearout.metrics.groups import click_thresholds
from wearout.metrics.intervals import COUNT


@dataclass(frozen=True, eq=False)
class Plan:
    """It is made once from the whole log's counts, and sent to every partition."""

    contents: LogColumns
    """The log's columns, without those that hold no value."""
    retention: int
    clock_tick: int
    """The resolution of a coarse clock in microseconds, or 0."""
    span: tuple[int, int]
    """The log's first and last time, rounded down to a second."""
    keys: tuple[FatigueKey, ...]
    segments: Segments
    click_thresholds: tuple[int, int]
    """The fewest clicks of a medium and of a heavy user."""
    periods: ItemPeriods
    positions: Bins
    coarse_positions: Bins
    slate_sizes: Bins
    base_scores: tuple[Bins, ...]
    """One for each surface, since each may score on a scale of its own."""
    categories: pl.DataFrame
    """The commonest categories and `genders`, which the raw analyses draw a line for."""
    genders: pl.DataFrame

    @classmethod
    def of(cls, counts: LogCounts, periods: ItemPeriods, contents: LogColumns, retention: int) -> "Plan":
        clicks, users = counts.histogram("user_clicks")
        tables = counts.histograms | counts.labels | {"base_score": counts.base_scores}
        empty = {name for name, found in tables.items() if found.table.is_empty()}
        seconds = counts.histogram("end_seconds")[0]
        segments = Segments.of(counts, contents.segments, int(counts.users[COUNT]))
        return cls(
            contents=replace(contents, columns=contents.columns - empty),
            retention=retention,
            clock_tick=counts.clock_tick(),
            span=(int(seconds[0]) * 10**6, int(seconds[-1]) * 10**6) if len(seconds) else (0, 0),
            keys=keys_in(counts, retention),
            segments=segments,
            click_thresholds=click_thresholds(np.bincount(clicks.astype(np.int64), users, 1)),
            periods=periods,
            positions=quantiles(*counts.histogram("position"), 30, first=12),
            coarse_positions=quantiles(*counts.histogram("position"), 5, first=2),
            slate_sizes=quantiles(*counts.histogram("slate_size"), 24, first=4),
            base_scores=_score_bins(counts.base_scores.table, segments.surfaces),
            categories=counts.commonest("category", 6),
            genders=counts.commonest("gender", 4),
        )


def _score_bins(histogram: pl.DataFrame, surfaces: SegmentColumn) -> tuple[Bins, ...]:
    surface = surfaces.index_of(pl.col("surface"))
    histogram = histogram.group_by(surface, "value").agg(pl.sum("rows")).sort("value")
    tables = (histogram.filter(surface=index) for index in range(len(surfaces)))
    return tuple(quantiles(table["value"].to_numpy(), table["rows"].to_numpy(), 48) for table in tables)
