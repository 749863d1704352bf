"""`wearout run` with each input at its limit, and just past it, under a cap on memory and CPU time.

    python -m benchmarks.limits [--rows N] [CASE ...]

The log is one of `benchmarks.shapes`. Linux enforces the cap on memory.
"""

import json
import resource
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.shapes import Shape
from wearout.data.schema import (
    MOST_EMBEDDING_WIDTH,
    MOST_GROUP_COLUMNS,
    MOST_GROUP_VALUES,
    MOST_OUTCOMES,
    MOST_SEGMENT_COLUMNS,
    MOST_SEGMENTS,
)

MEMORY_CAP, CPU_SECONDS_CAP = 4 * 10**9, 300
"""The cap is on `ulimit -d`, which also counts memory that is reserved and never touched."""

draw = np.random.default_rng(0)


def segments(log, items, columns, values):
    """Half of them are the user's and half the item's."""
    names = [f"segment{number}" for number in range(columns)]
    for number, name in enumerate(names):
        owner = pl.col("item_id" if number % 2 else "user_id")
        log = log.with_columns(((owner + number) % values).alias(name))
    return log, items, [f"--by={name}" for name in names]


def groups(log, items, count):
    columns = {f"group{number}": draw.integers(50, size=len(items)) for number in range(count)}
    return log, items.with_columns(**columns), [f"--group={name}" for name in columns]


def tags(log, items, count):
    lists = [[f"tag{tag}" for tag in draw.choice(2000, count, replace=False)] for _ in range(len(items))]
    return log, items.with_columns(tags=pl.Series(lists)), ["--group=tags"]


def embeddings(log, items, width):
    """Items come in pairs of near-duplicates."""
    vectors = draw.normal(size=(len(items), width))[np.arange(len(items)) // 2]
    vectors += 0.1 * draw.normal(size=vectors.shape)
    return log, items.with_columns(embedding=pl.Series(vectors.astype(np.float32))), []


def outcomes(log, items, count):
    columns = {f"outcome{number}": draw.random(len(log)) < 0.02 for number in range(count)}
    return log.with_columns(**columns), items, [f"--outcome={name}" for name in columns]


CASES = {
    "plain": lambda log, items, _: (log, items, []),
    "segment-columns": lambda log, items, past: segments(
        log, items, MOST_SEGMENT_COLUMNS + past, MOST_SEGMENTS
    ),
    "segment-values": lambda log, items, past: segments(log, items, 2, MOST_SEGMENTS + past),
    "group-columns": lambda log, items, past: groups(log, items, MOST_GROUP_COLUMNS + past),
    "tags": lambda log, items, past: tags(log, items, MOST_GROUP_VALUES + past),
    "embeddings": lambda log, items, past: embeddings(log, items, MOST_EMBEDDING_WIDTH + past),
    "outcomes": lambda log, items, past: outcomes(log, items, MOST_OUTCOMES + past),
}


def set_caps():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS_CAP, CPU_SECONDS_CAP))


def attempt(case, rows, past, folder):
    """The outcome of one run, and its costs."""
    log = Shape(rows, rows_a_user=40, rows_an_item=40).frame().drop("arm")
    log, items, options = CASES[case](log, log.select("item_id").unique().sort("item_id"), past)
    log.write_parquet(folder / "log.parquet")
    items.write_parquet(folder / "items.parquet")
    job = [
        "run",
        folder / "log.parquet",
        "--items",
        folder / "items.parquet",
        "--out",
        folder / "out",
        *options,
    ]
    command = [sys.executable, "-m", "benchmarks.scale", "--measure", *job]
    ended = subprocess.run(command, capture_output=True, text=True, preexec_fn=set_caps, check=False)
    if ended.returncode not in (0, 2):
        return f"FAILED with status {ended.returncode}: {ended.stderr[-2000:]}"
    costs = "{cpu:.1f} CPU s, {peak:.2f} GB".format(**json.loads(ended.stdout.splitlines()[-1]))
    return f"{costs}, refused: {ended.stderr.splitlines()[-1]}" if ended.returncode else costs


def main(cases, rows):
    for case in cases:
        for past in (0,) if case == "plain" else (0, 1):
            with tempfile.TemporaryDirectory() as folder:
                place = "past the limit" if past else "at the limit"
                print(f"{case}, {place}: {attempt(case, rows, past, Path(folder))}", flush=True)


if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--rows", type=int, default=60_000)
    main(**vars(parser.parse_args()))
