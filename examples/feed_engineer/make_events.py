"""Write events.csv: three weeks of a simulated feed, up to now, as another team's tracker might log it."""

from datetime import UTC, datetime

import polars as pl

import wearout

feed = wearout.simulate(rows=200_000).frame
until_now = datetime.now(UTC) - max(feed["timestamp"].max(), feed["click_time"].max())
names = {"member": "user_id", "story": "item_id", "row": "position", "section": "category"}

seen = feed.select(at=pl.col("timestamp") + until_now, kind=pl.lit("seen"), **names)
taps = feed.select(at=pl.col("click_time") + until_now, kind=pl.lit("tap"), **names).drop_nulls("at")
pl.concat([seen, taps]).sort("at").write_csv("events.csv")
