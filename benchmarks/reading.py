"""Time and memory of `read_log` on a synthetic log, beside a plain Polars load and sort that checks nothing.

python -m benchmarks.reading FOLDER [--rows N] [--only NAME ...]

The files are written to FOLDER once. Each reading runs in a process of its own.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl

from wearout.data.log import NEVER
from wearout.data.merge import Events, merge_events
from wearout.io.read import read_log

FILES = ("rows.parquet", "rows.csv", "text-ids.csv", "events.parquet")


def write(path: Path, rows: int) -> None:
    """Lists of ten in time order, a hundred rows a user, 5% clicked."""
    random = np.random.default_rng(0)
    lists = np.arange(rows) // 10
    item = random.integers(0, 100_000, rows)
    frame = pl.DataFrame(
        {
            "user_id": random.integers(0, rows // 100 + 1, lists[-1] + 1)[lists],
            "item_id": item,
            "timestamp": 1_700_000_000_000 + lists * 2_000,
            "impression_id": lists,
            "position": np.arange(rows) % 10 + 1,
            "category": item % 30,
            "clicked": (random.random(rows) < 0.05).astype(np.int8),
        }
    )
    if path.stem == "text-ids":
        frame = frame.with_columns(
            *(pl.format(f"{name}-{{}}", name).alias(name) for name in ("user_id", "item_id", "category")),
            pl.from_epoch("timestamp", "ms"),
        )
    if path.stem == "events":
        clicks = frame.filter(clicked=1).with_columns(pl.col("timestamp") + 5_000, event=pl.lit("click"))
        frame = pl.concat([frame.with_columns(event=pl.lit("view")), clicks]).drop("clicked")
    frame.write_parquet(path) if path.suffix == ".parquet" else frame.write_csv(path)


def load(path: Path) -> pl.DataFrame:
    return pl.read_parquet(path) if path.suffix == ".parquet" else pl.read_csv(path, try_parse_dates=True)


def load_and_sort(path: Path) -> None:
    load(path).sort("user_id", "timestamp", "impression_id", "position", "item_id")


def measure(read, path: Path) -> tuple[float, float]:
    """Seconds, and the process's peak in GB (as Linux counts it)."""
    started = time.perf_counter()
    read(path)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def apart(work, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def merge_one_user(count: int = 2_000) -> float:
    """Microseconds to merge one user's events as a store holds them: hashed keys, clicks apart."""
    random = np.random.default_rng(0)
    keys = random.integers(-(2**63), 2**63 - 1, count)
    shown = np.arange(count) % 20 != 19
    rows = np.arange(count) - ~shown
    moment = rows // 10 * 10**9 + ~shown
    events = Events(
        moment, keys[rows % 500], np.where(shown, NEVER, moment), shown, keys[rows // 10], rows % 10.0
    )
    started = time.perf_counter()
    for _ in range(200):
        merge_events(events)
    return (time.perf_counter() - started) / 200 * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--only", nargs="+", choices=FILES, default=FILES)
    arguments = parser.parse_args()
    for name in arguments.only:
        path = arguments.folder / str(arguments.rows) / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            apart(write, path, arguments.rows)
        (seconds, peak), (plain, plain_peak), (loading, _) = (
            apart(measure, read, path) for read in (read_log, load_and_sort, load)
        )
        print(
            f"{name:<15} {seconds:5.2f} s {peak:4.2f} GB   Polars {plain:5.2f} s {plain_peak:4.2f} GB   "
            f"time ratio {seconds / plain:4.2f}   Polars's load alone {loading:5.2f} s"
        )
    print(f"merging one user's 2,000 events: {merge_one_user():.0f} microseconds")


if __name__ == "__main__":
    main()
