"""`wearout serve` with its rules and arms at their limits and just past them, under caps on memory and time.

    python -m benchmarks.limits_serving

The log is a made-up app. Linux enforces the cap on memory.
"""

import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import msgspec

import wearout
from benchmarks.interfaces import APP_OPTIONS, APP_READING, REQUESTS, requests, write_side_tables
from benchmarks.limits import set_caps
from benchmarks.serving_rig import Server
from benchmarks.serving_traffic import Wire
from benchmarks.shapes import Shape
from wearout.experiments.assignments import MOST_ARMS
from wearout.policies.policy import MAX_RULES

SHAPE = Shape(60_000, rows_a_user=40, rows_an_item=40, app=True)
ARGUMENTS = f"model --history log.parquet {APP_OPTIONS} --policy policy.toml --config serve.toml".split()


def configure(rules, arms):
    """Each rule has a window of its own, and every arm has all of the rules."""
    keys = zip(range(1, rules + 1), itertools.cycle(["item", "author", "tags", "similar"]))
    tables = (f'[[rule]]\nby = "{key}"\nmax = {n}\nper = "{6 * n}h"\n' for n, key in keys)
    Path("policy.toml").write_text("".join(tables))
    Path("serve.toml").write_text("".join(f'[[arm]]\nname = "arm {n}"\n' for n in range(arms)))


def served(frame):
    """The costs of loading the log and ranking for random users. This must be the first child process."""
    _, ranking = requests(SHAPE, frame)["POST /rank"]
    with Server(*ARGUMENTS) as server:
        wire = Wire(server.port)
        seconds = [wire.seconds(b"/rank", msgspec.json.encode(ranking(n))) for n in range(REQUESTS)]
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    costs = f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    return f"{costs}, {1000 * statistics.median(seconds):.1f} ms a rank"


def refused():
    started = time.perf_counter()
    command = [sys.executable, "-m", "wearout", "serve", *ARGUMENTS]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert ended.returncode == 2, ended.stderr
    return f"{time.perf_counter() - started:.1f} s, refused: {ended.stderr.splitlines()[-1]}"


def main():
    frame = SHAPE.frame().drop("arm")
    frame.write_parquet("log.parquet")
    write_side_tables(SHAPE, frame)
    wearout.train(frame, "far-plus", **APP_READING).save("model")
    set_caps()  # The servers inherit them.
    configure(MAX_RULES, MOST_ARMS)
    print("at both limits:", served(frame))
    configure(MAX_RULES + 1, MOST_ARMS)
    print("one more rule:", refused())
    configure(MAX_RULES, MOST_ARMS + 1)
    print("one more arm:", refused())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
