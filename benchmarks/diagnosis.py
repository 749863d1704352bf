"""The time and memory of `diagnose`, beside `fatigue_features` on the same simulated log.

python -m benchmarks.diagnosis [--app] [--rows N]

With --app the log has three surfaces, two more segments and 100,000 items with embeddings. Reading it, which
includes the search for near-duplicates, is timed apart.
"""

import argparse
import logging
import resource
import sys
import tempfile
from pathlib import Path

import wearout
from benchmarks.timing import best_of
from wearout.runtime.progress import timings
from wearout.simulation.files import write_feed
from wearout.simulation.settings import FeedSettings

LARGE_APP = {"scenario": "app", "catalogue": 4000, "new_items_per_day": 3430}


def read(folder, rows, app):
    path = Path(folder) / "feed.parquet"
    write_feed(FeedSettings(rows=rows, seed=12, **(LARGE_APP if app else {})), path)
    options = {"items": path.with_suffix(".items.parquet"), "by": ["country", "kind"]} if app else {}
    seconds, log = best_of(lambda: wearout.read_log(path, **options), runs=1)
    print(f"reading {seconds:.1f} s")
    return log


def main(rows, app):
    small = wearout.simulate(rows=20_000).log
    wearout.diagnose(small), wearout.fatigue_features(small)
    with tempfile.TemporaryDirectory() as folder:
        log = read(folder, rows, app)
    logging.basicConfig(format="  %(message)s")
    timings.setLevel(logging.DEBUG)
    ours, page = best_of(lambda: wearout.diagnose(log).html(), runs=1)
    timings.setLevel(logging.INFO)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    features, _ = best_of(lambda: wearout.fatigue_features(log), runs=2)
    print(f"{len(log):,} rows: diagnose {ours:.1f} s, features {features:.2f} s: {ours / features:.1f}x")
    print(f"peak memory {peak / 1e9:.2f} GB, with reading; the page takes {len(page.encode()) / 1e6:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--app", action="store_true")
    parser.add_argument("--rows", type=int, default=10_000_000)
    main(**vars(parser.parse_args()))
