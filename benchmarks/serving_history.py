"""How long `wearout serve --history` takes until it answers, and its peak memory, on made-up logs.

    python -m benchmarks.serving_history [--rows N ...] [--memory SIZE]

Peak memory is read from /proc, so it needs Linux.
"""

import argparse
import re
import tempfile
from pathlib import Path
from time import perf_counter

import wearout
from benchmarks.serving_rig import Server
from benchmarks.shapes import Shape


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[300_000, 3_000_000])
    parser.add_argument("--memory")
    given = parser.parse_args()
    limit = ["--memory", given.memory] if given.memory else []
    with tempfile.TemporaryDirectory() as temporary:
        model, log = Path(temporary) / "model", Path(temporary) / "log.parquet"
        wearout.train(Shape(20_000).frame(), "far").save(model)
        Server(model, "--store", ":memory:").start().stop()  # Compiles the kernels.
        for rows in given.rows:
            Shape(rows).frame().write_parquet(log)
            store, started = Path(temporary) / f"{rows}.db", perf_counter()
            with Server(model, "--store", store, "--history", log, *limit) as server:
                seconds, status = perf_counter() - started, Path(f"/proc/{server.process.pid}/status")
                kilobytes = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
            print(f"{rows:,} rows: {seconds:.1f} s, {kilobytes * 1024 / 1e9:.2f} GB at the peak", flush=True)


if __name__ == "__main__":
    main()
