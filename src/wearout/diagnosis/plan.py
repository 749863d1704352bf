"""The bins and cells that all buckets must agree on."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from wearout.diagnosis.bins import Bins, quantiles
from wearout.diagnosis.click_model.item_periods import ItemPeriods
from wearout.diagnosis.log_counts import LogColumns, LogCounts
from wearout.metrics.groups import click_thresholds


@dataclass(frozen=True, eq=False)
class Plan:
    contents: LogColumns
    """Less the columns that are empty."""
    retention: int
    click_thresholds: tuple[int, int]
    cells: ItemPeriods
    positions: Bins
    coarse_positions: Bins
    list_sizes: Bins
    base_scores: Bins
    categories: pl.DataFrame
    genders: pl.DataFrame

    @classmethod
    def of(cls, survey: LogCounts, cells: ItemPeriods, contents: LogColumns, retention: int) -> "Plan":
        clicks, users = survey.histogram("user_clicks")
        empty = {
            name for name, found in (survey.histograms | survey.labels).items() if found.table.is_empty()
        }
        return cls(
            contents=replace(contents, columns=contents.columns - empty),
            retention=retention,
            click_thresholds=click_thresholds(np.bincount(clicks.astype(np.int64), users, 1)),
            cells=cells,
            positions=quantiles(*survey.histogram("position"), 30, first=12),
            coarse_positions=quantiles(*survey.histogram("position"), 5, first=2),
            list_sizes=quantiles(*survey.histogram("list_size"), 24, first=4),
            base_scores=quantiles(*survey.histogram("base_score"), 48),
            categories=survey.commonest("category", 6),
            genders=survey.commonest("gender", 4),
        )
