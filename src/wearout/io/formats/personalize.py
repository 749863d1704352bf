"""Amazon Personalize: a row for each interaction, whose `IMPRESSION` lists the items shown, joined by `|`."""

import polars as pl

from wearout.io.formats.format import Format, expect
from wearout.io.options import ReadOptions
from wearout.io.sources.table import PLACE, Table

_SHOWN = pl.col("IMPRESSION")
_ITEM = pl.col("ITEM_ID").cast(pl.String).str.strip_chars()


def _impressions(table: Table, options: ReadOptions) -> Table:
    """An event for each item shown. Every interaction is a click, unless `--click-event` names some."""
    expect(table, ["USER_ID", "ITEM_ID", "TIMESTAMP"], "personalize")
    selects = bool(options.click_events) and "EVENT_TYPE" in table.columns
    if "IMPRESSION" not in table.columns:
        return table if selects else table.derived(_without(table, "EVENT_TYPE"), [], lambda batch: batch)

    def change(batch: pl.DataFrame) -> pl.DataFrame:
        shown = _SHOWN.cast(pl.String).str.extract_all(r"[^|]+").list.eval(pl.element().str.strip_chars())
        kept = batch.with_columns(shown)
        impressions = kept.explode("IMPRESSION").drop_nulls("IMPRESSION")
        event = pl.col("EVENT_TYPE").cast(pl.String) if selects else pl.lit("click")
        return pl.concat(
            [
                impressions.with_columns(ITEM_ID=_SHOWN, event=pl.lit("impression")).drop("IMPRESSION"),
                kept.with_columns(_ITEM, event=event).drop("IMPRESSION"),
            ]
        ).sort(PLACE, maintain_order=True)

    # EVENT_VALUE describes the interaction, and so is not known when the items are shown.
    columns = [*_without(table, "IMPRESSION", "EVENT_TYPE", "EVENT_VALUE"), "event"]
    return table.derived(columns, ["ITEM_ID", "IMPRESSION", *(["EVENT_TYPE"] if selects else [])], change)


def _without(table: Table, *names: str) -> list[str]:
    return [name for name in table.columns if name not in names]


FORMAT = Format(
    logs=("*interactions*.csv*",),
    items=("items*.csv*",),
    users=("users*.csv*",),
    columns={
        "impression_id": ["RECOMMENDATION_ID"],
        "category": ["CATEGORY_L1", "GENRES"],
        "published": ["CREATION_TIMESTAMP"],
    },
    shown_events=("impression",),
    reshape=lambda tables, options: [_impressions(table, options) for table in tables],
)
