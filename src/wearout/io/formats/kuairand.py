"""KuaiRand (Gao et al., CIKM 2022): a short-video feed, one item a request."""

import polars as pl

from wearout.io.formats.format import Format
from wearout.io.sources.table import Table


def _with_random_surface(table: Table) -> Table:
    """Make the randomly chosen impressions surfaces of their own, since they are clicked far less often."""
    if not {"tab", "is_rand"} <= set(table.columns):
        return table
    tab = pl.col("tab").cast(pl.String)
    surface = pl.when(pl.col("is_rand").cast(pl.String) == "1").then(tab + "-random").otherwise(tab)
    return table.derived(table.columns, ["tab", "is_rand"], lambda batch: batch.with_columns(surface))


FORMAT = Format(
    logs=("log_*.csv*",),
    items=("video_features_basic*.csv*",),
    columns={
        "item_id": ["video_id"],
        "timestamp": ["time_ms"],
        "clicked": ["is_click"],
        "dwell": ["play_time_ms"],
        "category": ["tag"],
        "published": ["upload_dt"],
        "surface": ["tab"],
    },
    reshape=lambda tables, options: [_with_random_surface(table) for table in tables],
    leaking_file="video_features_statistic",
)
