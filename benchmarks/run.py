"""`wearout run` on a log: its time by stage, and its peak memory.

wearout simulate --out feed.parquet --rows 10000000 --seed 12
python -m benchmarks.run feed.parquet [further options of run]
"""

import logging
import resource
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress

from wearout.cli import main
from wearout.runtime.progress import timings


class Stages(logging.Handler):
    """Keeps each thread's outermost tasks, each with those inside it."""

    def __init__(self):
        super().__init__()
        self.by_thread = defaultdict(list)

    def emit(self, record):
        stages, started, inner = self.by_thread[record.threadName], record.created - record.seconds, []
        while stages and stages[-1][0] >= started - 0.001:
            inner.insert(0, stages.pop())
        stages.append((started, record.stage, record.seconds, inner))


if __name__ == "__main__":
    timings.setLevel(logging.DEBUG)
    timings.propagate = False
    timings.addHandler(stages := Stages())
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, suppress(SystemExit):
        main(["run", *sys.argv[1:], "--out", f"{folder}/out"])
    for thread, own in stages.by_thread.items():
        print(f"\n{thread}")
        for _, stage, seconds, inner in own:
            parts = ", ".join(f"{name.lower()} {spent:.1f}" for _, name, spent, _ in inner if spent >= 0.05)
            print(f"{stage:36} {seconds:6.1f} s  {parts}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{'In all':36} {time.perf_counter() - started:6.1f} s  peak memory {peak:.2f} GB")
