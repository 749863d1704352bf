"""EB-NeRD (Kruse et al., 2024): behaviors.parquet, history.parquet and articles.parquet."""

from dataclasses import replace

import polars as pl

from wearout.errors import InputError
from wearout.io.formats.format import Format, expect
from wearout.io.options import ReadOptions
from wearout.io.sources.table import PLACE, Table
from wearout.runtime.progress import notes

_SHOWN, _CLICKED = "article_ids_inview", "article_ids_clicked"
_HISTORY = {"article_id_fixed": "item_id", "impression_time_fixed": "timestamp"}


def _exploded(table: Table, batch: pl.DataFrame, lists: list[str]) -> pl.DataFrame:
    try:
        if all(batch[name].dtype == pl.List for name in lists):
            return batch.explode(lists)
    except pl.exceptions.ShapeError:
        pass
    raise InputError(
        f"{table.name}: {' and '.join(lists)} must hold lists that match. Use the publisher's file."
    )


def _impressions(table: Table) -> Table:
    expect(table, ["user_id", "impression_time", _SHOWN], "ebnerd")
    labelled = _CLICKED in table.columns

    def change(batch: pl.DataFrame) -> pl.DataFrame:
        rows = _exploded(table, batch, [_SHOWN]).rename({_SHOWN: "item_id"})
        if not labelled:
            return rows
        clicks = _exploded(table, batch.select(PLACE, _CLICKED), [_CLICKED]).drop_nulls().unique()
        item = pl.col(_CLICKED).cast(rows["item_id"].dtype, strict=False).alias("item_id")
        clicks = clicks.select(PLACE, item, clicked=True)
        rows = rows.drop(_CLICKED).join(clicks, on=[PLACE, "item_id"], how="left", maintain_order="left")
        return rows.with_columns(pl.col("clicked").fill_null(False))

    # `article_id` is the page being read, and `read_time` and `scroll_percentage` describe that page.
    others = (_SHOWN, _CLICKED, "article_id", "read_time", "scroll_percentage")
    columns = [*(name for name in table.columns if name not in others), "item_id"]
    if labelled:
        return table.derived([*columns, "clicked"], [_SHOWN, _CLICKED], change)
    return replace(table.derived(columns, [_SHOWN], change), role="unlabelled")


def _history(table: Table) -> Table:
    expect(table, ["user_id", *_HISTORY], "ebnerd")
    clicks = table.derived(
        ["user_id", *_HISTORY.values()],
        list(_HISTORY),
        lambda batch: _exploded(table, batch.drop_nulls(list(_HISTORY)), list(_HISTORY)).rename(_HISTORY),
    )
    return replace(clicks, role="history")


def _reshape(tables: list[Table], options: ReadOptions) -> list[Table]:
    notes.warning(
        "EB-NeRD holds only the slates that got a click, so impressions are undercounted and click rates are "
        "too high. Fatigue measured on it is biased."
    )
    return [
        _history(table) if "article_id_fixed" in table.columns else _impressions(table) for table in tables
    ]


FORMAT = Format(
    logs=("behaviors.parquet", "history.parquet"),
    items=("articles.parquet",),
    reshape=_reshape,
    leaking_columns="total_|next_",
)
