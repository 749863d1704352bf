"""A server's whole life on feeds of unusual shapes: load a history, start again, rank, ingest and export.

python -m benchmarks.serving_shapes MODEL [--shapes "many items" ...] [--stores SQLite Redis]

MODEL is `far` from `benchmarks.serving FOLDER build`. Each history has 500,000 made-up events.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.serving import STORES, post_all, store
from benchmarks.serving_rig import Server
from benchmarks.serving_traffic import NOW, Feed, Wire

SHAPES = {
    "usual": Feed(users=2_500, ranked_users=2_500, ranked_events=200),
    "many users": Feed(users=50_000, ranked_users=50_000, ranked_events=10),
    "many items": Feed(users=2_500, ranked_users=2_500, ranked_events=200, items=500_000),
    "long histories": Feed(users=25, ranked_users=25, ranked_events=20_000),
    "long ids": Feed(users=2_500, ranked_users=2_500, ranked_events=200, prefix="x" * 200),
}
RANKS = {1: 100, 100: 200, 1000: 40}
"""Candidates -> requests. They go to a server that has just started, so its caches fill along the way."""


def measure(feed, model, place, folder):
    chance, files, found = np.random.default_rng(0), [], {}
    for name, table in zip(
        ("history", "items", "users"), (feed.history(chance), *feed.tables()), strict=True
    ):
        table.write_parquet(folder / f"{name}.parquet")
        files += [f"--{name}", folder / f"{name}.parquet"]

    started = perf_counter()
    with Server(model, "--store", place, *files):
        found["load and start"] = f"{perf_counter() - started:.1f} s"
    started = perf_counter()
    with Server(model, "--store", place) as server:
        found["start"] = f"{perf_counter() - started:.1f} s"
        wire = Wire(server.port)
        for count, requests in RANKS.items():
            seconds = [wire.seconds(b"/rank", feed.rank_body(chance, NOW, count)) for _ in range(requests)]
            found[f"rank {count:,}"] = f"{np.median(seconds) * 1000:.2f} ms"
        seconds = post_all(server.port, [feed.events_body(chance, NOW + 1000 * n, 1000) for n in range(20)])
        found["ingest"] = f"{1000 / np.mean(seconds):,.0f} a second"
    started = perf_counter()
    export = ["-m", "wearout", "export", place, "--out", folder / "export.parquet"]
    subprocess.run([sys.executable, *export], check=True, capture_output=True)
    return found | {"export": f"{perf_counter() - started:.1f} s"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--stores", nargs="*", choices=STORES, default=STORES)
    options = parser.parse_args()
    for kind in options.stores:
        for name in options.shapes:
            with tempfile.TemporaryDirectory() as folder, store(Path(folder), kind) as place:
                found = measure(SHAPES[name], options.model, place, Path(folder))
            print(f"{kind}, {name}: " + "; ".join(map(" ".join, found.items())), flush=True)


if __name__ == "__main__":
    main()
