"""`fatigue_features` on Spark beside the same features as Spark SQL windows, in one session.

Both read the same simulated Parquet file. Each first writes the features of 400,000 rows, which warms Java up
and shows that they agree. The timed run goes to SINK: `noop`, which works out every column and drops it, or
`parquet`.

    python -m benchmarks.scale_spark FOLDER [ROWS] [SINK] [MASTER]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import wearout
from benchmarks.timing import best_of
from benchmarks.window_sql import window_sql
from wearout.execution.spark.session import new_session


def main(folder, rows, sink, master):
    feed = wearout.simulate(rows=rows, seed=11).frame.sort("timestamp")
    feed = feed.select("user_id", "item_id", "category", "timestamp", "position", "clicked")
    feed.write_parquet(folder / "log.parquet", row_group_size=100_000)
    feed.head(400_000).write_parquet(folder / "few.parquet", row_group_size=50_000)
    users = feed["user_id"].unique().sort().gather_every(5).implode()
    rows, feed = len(feed), None

    with new_session(master, folder, {"spark.sql.files.openCostInBytes": "1024"}) as spark:

        def ours(log):
            return wearout.fatigue_features(log)

        def windows(log):
            log.selectExpr("*", "unix_micros(timestamp) AS t").drop("timestamp").createOrReplaceTempView(
                "log"
            )
            return spark.sql(window_sql())

        def timed(job, name, sink, out):
            log = spark.read.parquet(str(folder / name))
            return best_of(lambda: job(log).write.format(sink).mode("overwrite").save(str(folder / out)), 1)[
                0
            ]

        seconds = {}
        for job in (ours, windows):
            warming = timed(job, "few.parquet", "parquet", job.__name__)
            seconds[job] = timed(job, "log.parquet", sink, "timed")
            print(f"{job.__name__}: {seconds[job]:.1f} s, after {warming:.1f} s of warming up", flush=True)
        version = spark.version

    found, expected = (
        pl.scan_parquet(folder / name / "*.parquet").filter(pl.col("user_id").is_in(users)).collect()
        for name in ("ours", "windows")
    )
    found, expected = found.sort("user_id", "timestamp", "item_id"), expected.sort("user_id", "t", "item_id")
    for name in expected.columns[3:]:
        np.testing.assert_allclose(
            found[name].cast(float), expected[name].cast(float), rtol=1e-6, err_msg=name
        )
    print(f"{rows:,} rows, {expected.width - 3} features, equal on {len(found):,} checked rows")
    print(f"Spark {version} on {master}, to {sink}: {seconds[windows] / seconds[ours]:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        size, sink, master = [*sys.argv[2:], *("3000000", "noop", "local[2]")[len(sys.argv) - 2 :]]
        main(Path(scratch).absolute(), int(size), sink, master)
