"""Taobao's UserBehavior.csv: no header, and page views are the clicks."""

from datetime import date

import numpy as np
import polars as pl

from wearout.io.formats.format import Format, expect
from wearout.io.options import ReadOptions
from wearout.io.sources.delimited import open_headerless
from wearout.io.sources.table import ASIDE, Table
from wearout.io.sources.text import TextFile

_COLUMNS = ("user_id", "item_id", "category", "event", "time")
_DAY = (pl.col("time").cast(pl.Int64, strict=False) + 8 * 3600) // 86_400
"""Days since 1970, by the clock in China."""
_FIRST_DAY, _LAST_DAY = ((day - date(1970, 1, 1)).days for day in (date(2017, 11, 25), date(2017, 12, 3)))
_MOST_DAYS_OFF = 60
"""From the median, for a file in this layout that covers another period than the publisher's."""


def _open(file: TextFile, options: ReadOptions) -> Table:
    return open_headerless(file, options.separator or ",", _COLUMNS)


def _reshape(tables: list[Table], options: ReadOptions) -> list[Table]:
    counts = [pl.DataFrame(schema={"time": pl.Int64, "len": pl.UInt32})]
    for table in tables:
        expect(table, _COLUMNS, "taobao")
        counts += [batch.group_by(_DAY).len() for batch in table.batches(["time"])]
    days = pl.concat(counts).drop_nulls()
    if days.is_empty():
        return tables
    middle = int(np.quantile(days["time"], 0.5, weights=days["len"].to_numpy(), method="inverted_cdf"))
    if _FIRST_DAY <= middle <= _LAST_DAY:
        is_stray = ~_DAY.is_between(_FIRST_DAY, _LAST_DAY)
    else:
        is_stray = (_DAY - middle).abs() > _MOST_DAYS_OFF
    aside = pl.when(is_stray).then(pl.lit("times far from the rest")).alias(ASIDE)
    return [table.derived(_COLUMNS, ["time"], lambda batch: batch.with_columns(aside)) for table in tables]


FORMAT = Format(logs=("*.csv*",), shown_events=(), click_events=("pv",), open=_open, reshape=_reshape)
