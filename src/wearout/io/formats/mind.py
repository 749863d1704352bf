"""MIND (Wu et al., ACL 2020): behaviors.tsv and news.tsv, with no headers and no quoting."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import polars as pl

from wearout.io.formats.format import Format, expect
from wearout.io.options import ReadOptions
from wearout.io.sources.delimited import open_headerless
from wearout.io.sources.table import FAULT, Table, frame_table
from wearout.io.sources.text import TextFile

_BEHAVIOURS = ("impression_id", "user_id", "time", "history", "impressions")
_NEWS = (
    "item_id",
    "category",
    "subcategory",
    "title",
    "abstract",
    "url",
    "title_entities",
    "abstract_entities",
)
_TIME = pl.col("time").str.to_datetime("%m/%d/%Y %I:%M:%S %p", time_unit="us", strict=False)
_LABEL = r"-([01])$"


def _open(path: Path, options: ReadOptions) -> Table:
    return open_headerless(TextFile.open(path, options.encoding), "\t", _BEHAVIOURS)


def _open_news(path: Path, options: ReadOptions) -> Table:
    return open_headerless(TextFile.open(path, options.encoding), "\t", _NEWS)


def _showings(batch: pl.DataFrame) -> pl.DataFrame:
    shown = pl.col("impressions")
    fault = pl.when(_TIME.is_null()).then(pl.format("'{}' is not a time like 11/12/2019 2:14:46 PM", "time"))
    if FAULT in batch.columns:
        fault = pl.coalesce(FAULT, fault)  # type: ignore[assignment]
    return (
        batch.with_columns(shown.str.extract_all(r"\S+"), fault.alias(FAULT), timestamp=_TIME)
        .explode("impressions")
        .with_columns(item_id=shown.str.replace(_LABEL, ""), clicked=shown.str.extract(_LABEL))
    )


def _reshape(tables: list[Table], options: ReadOptions) -> list[Table]:
    reshaped, histories = [], []
    for table in tables:
        expect(table, _BEHAVIOURS, "mind")
        labelled = listed = False
        for batch in table.batches(_BEHAVIOURS[1:]):
            labelled |= batch["impressions"].str.contains(r"-[01]\b").any()
            listed |= batch["impressions"].count() > 0
            histories.append(batch.group_by("user_id", "history").agg(_TIME.min()))
        columns = ["impression_id", "user_id", "timestamp", "item_id"]
        if labelled or not listed:
            reshaped.append(table.derived([*columns, "clicked"], ["time", "impressions"], _showings))
        else:
            reshaped.append(
                replace(table.derived(columns, ["time", "impressions"], _showings), role="unlabelled")
            )
    if histories:
        history = frame_table(tables[0].name, _dated(pl.concat(histories)))
        reshaped.append(replace(history, role="history", textual=True))
    return reshaped


def _dated(histories: pl.DataFrame) -> pl.DataFrame:
    """History has no times: its clicks go a minute apart, in order, ending over a day before the log."""
    items = pl.col("item_id")
    return (
        histories.with_columns(pl.col("time").min() - timedelta(days=1))
        .drop_nulls()
        .sort(pl.col("history").str.len_bytes(), "history")
        .unique("user_id", keep="last", maintain_order=True)
        .with_columns(item_id=pl.col("history").str.extract_all(r"\S+"))
        .with_columns(back=pl.int_ranges(items.list.len().cast(pl.Int64), 0, -1))
        .explode("item_id", "back")
        .select("user_id", items, timestamp=pl.col("time") - pl.duration(minutes="back"))
    )


FORMAT = Format(
    logs=("behaviors.tsv*",), items=("news.tsv*",), open=_open, open_side=_open_news, reshape=_reshape
)
