"""Taobao's UserBehavior.csv: no header, and page views are the clicks."""

from pathlib import Path

import numpy as np
import polars as pl

from wearout.io.formats.format import Format, expect
from wearout.io.options import ReadOptions
from wearout.io.sources.delimited import open_headerless
from wearout.io.sources.table import ASIDE, Table
from wearout.io.sources.text import TextFile

_COLUMNS = ("user_id", "item_id", "category", "event", "timestamp")
_DAY = pl.col("timestamp").cast(pl.Int64, strict=False) // 86_400
_MOST_DAYS_OFF = 60
"""The data set spans nine days; a few of its clocks are months or years off."""


def _open(path: Path, options: ReadOptions) -> Table:
    return open_headerless(TextFile.open(path, options.encoding), options.separator or ",", _COLUMNS)


def _reshape(tables: list[Table], options: ReadOptions) -> list[Table]:
    counts = [pl.DataFrame(schema={"timestamp": pl.Int64, "len": pl.UInt32})]
    for table in tables:
        expect(table, _COLUMNS, "taobao")
        counts += [batch.group_by(_DAY).len() for batch in table.batches(["timestamp"])]
    days = pl.concat(counts).drop_nulls()
    if days.is_empty():
        return tables
    middle = int(np.quantile(days["timestamp"], 0.5, weights=days["len"].to_numpy(), method="inverted_cdf"))
    aside = (
        pl.when((_DAY - middle).abs() > _MOST_DAYS_OFF).then(pl.lit("times far from the rest")).alias(ASIDE)
    )
    return [
        table.derived(_COLUMNS, ["timestamp"], lambda batch: batch.with_columns(aside)) for table in tables
    ]


FORMAT = Format(
    logs=("*.csv", "*.csv.gz"), shown_events=(), click_events=("pv",), open=_open, reshape=_reshape
)
