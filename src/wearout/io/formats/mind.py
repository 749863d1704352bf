"""MIND (Wu et al., ACL 2020): behaviors.tsv and news.tsv, with no headers and no quoting."""

from dataclasses import replace
from datetime import timedelta

import polars as pl

from wearout.io.columns import candidates_for
from wearout.io.formats.format import Format, expect
from wearout.io.options import ReadOptions
from wearout.io.sources.delimited import open_delimited, open_headerless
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


def _open(file: TextFile, options: ReadOptions) -> Table:
    return open_headerless(file, "\t", _BEHAVIOURS)


def _open_news(file: TextFile, options: ReadOptions) -> Table:
    """The publisher's file has no header. An ordinary table of items does, and may stand in for it."""
    table = open_delimited(file, options.separator, lambda names: 1)
    has_header = candidates_for("item_id", table.columns, options.columns, {"item_id": ["id"]})
    return table if has_header else open_headerless(file, "\t", _NEWS)


def _impressions(batch: pl.DataFrame) -> pl.DataFrame:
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
    for number, table in enumerate(tables):
        expect(table, _BEHAVIOURS, "mind")
        labelled = listed = False
        for batch in table.batches(_BEHAVIOURS[1:]):
            labelled |= batch["impressions"].str.contains(r"-[01]\b").any()
            listed |= batch["impressions"].count() > 0
            histories.append(batch.group_by("user_id", "history").agg(_TIME.min()).with_columns(file=number))
        columns = ["impression_id", "user_id", "timestamp", "item_id"]
        if labelled or not listed:
            reshaped.append(table.derived([*columns, "clicked"], ["time", "impressions"], _impressions))
        else:
            reshaped.append(
                replace(table.derived(columns, ["time", "impressions"], _impressions), role="unlabelled")
            )
    if histories:
        history = frame_table(tables[0].name, _dated(pl.concat(histories)))
        reshaped.append(replace(history, role="history", textual=True))
    return reshaped


def _dated(histories: pl.DataFrame) -> pl.DataFrame:
    """Each user's earliest history, as clicks in order. They have no times, so times are made up.

    A later file's histories hold the clicks of the earlier files' days, which are those files' labels. So
    only the first file's histories go before the log: a minute apart, ending a day before it. Those of users
    who first appear in a later file go a microsecond apart, just before that file starts.
    """
    items, log_start, file_start = pl.col("item_id"), pl.col("time").min(), pl.col("time").min().over("file")
    is_later = file_start > log_start + timedelta(days=1)
    return (
        histories.drop_nulls(["user_id", "time"])
        .with_columns(
            end=pl.when(is_later).then(file_start).otherwise(log_start - timedelta(days=1)),
            step=pl.when(is_later).then(timedelta(microseconds=1)).otherwise(timedelta(minutes=1)),
        )
        .sort("time", pl.col("history").str.len_bytes(), "history")
        .unique("user_id", keep="first", maintain_order=True)
        .with_columns(item_id=pl.col("history").str.extract_all(r"\S+"))
        .with_columns(back=pl.int_ranges(items.list.len().cast(pl.Int64), 0, -1))
        .explode("item_id", "back")
        .drop_nulls("item_id")
        .select("user_id", items, timestamp=pl.col("end") - pl.col("step") * pl.col("back"))
    )


FORMAT = Format(
    logs=("behaviors.tsv*",), items=("news.tsv*",), open=_open, open_side=_open_news, reshape=_reshape
)
