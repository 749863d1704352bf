"""The CPU time and peak memory of `wearout run` on simulated logs of 10 and 100 million rows.

    python -m benchmarks.scale FOLDER [ROWS ...] [--scenario app|feed] [--command run|diagnose] [--memory 6GB]
    python -m benchmarks.scale --measure COMMAND ...

The logs are written to FOLDER unless they are there already. An `app` log is read with its embeddings,
identities, groups, segments and outcomes. 100 million rows need about 35 GB of disk.
"""

import json
import logging
import resource
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path

APP_OPTIONS = (
    "--group=author", "--group=tags", "--by=kind", "--by=country",
    "--outcome=revenue", "--outcome=hide", "--outcome=unsubscribe",
)  # fmt: skip
TIME_BUDGET = "1500"
"""Long enough that a busy machine cuts no fit short, so that both runs do the same work."""


def measured(arguments):
    """Run the command in this process, and print its costs as JSON. Long stages go to standard error."""
    from wearout.cli import main

    def costs():
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return {"cpu": usage.ru_utime + usage.ru_stime, "peak": usage.ru_maxrss * 1024 / 1e9}

    def stage(record):
        if record.seconds > 2 and record.stage.strip() != "buckets":
            print("{cpu:7.0f} CPU s {peak:5.2f} GB  after".format(**costs()), record.stage, file=sys.stderr)

    timings, started = logging.getLogger("wearout.timings"), time.perf_counter()
    timings.setLevel(logging.DEBUG)
    timings.addFilter(stage)
    try:
        main(arguments)
    finally:
        print(json.dumps({"wall": time.perf_counter() - started, **costs()}))


def simulated(folder, rows, scenario):
    """The arguments that name a simulated log, and say how to read it."""
    path = folder / f"{scenario}-{rows}.parquet"
    if not path.exists():
        settings = ["--rows", str(rows), "--seed", "21", "--set", f"scenario={scenario}"]
        subprocess.run([sys.executable, "-m", "wearout", "simulate", *settings, "--out", path], check=True)
    if scenario != "app":
        return [path]
    sides = [f"--{name}={path.with_suffix(f'.{name}.parquet')}" for name in ("items", "identities")]
    return [path, *sides, *APP_OPTIONS]


def main(folder, sizes, scenario, command, memory):
    first = None
    for rows in sizes:
        out = folder / f"{command}-{scenario}-{rows}"
        job = [command, *simulated(folder, rows, scenario), "--out", out, "--memory", memory]
        job += ["--time-budget", TIME_BUDGET] if command == "run" else []
        printed = subprocess.check_output([sys.executable, "-m", "benchmarks.scale", "--measure", *job])
        costs = json.loads(printed.splitlines()[-1])
        first = first or costs
        print(
            f"{rows:,} rows: {costs['cpu']:.0f} CPU s ({costs['cpu'] / first['cpu']:.1f}x), "
            f"{costs['wall']:.0f} s ({costs['wall'] / first['wall']:.1f}x), peak {costs['peak']:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measured(sys.argv[2:])
    else:
        parser = ArgumentParser()
        parser.add_argument("folder", type=Path)
        parser.add_argument("sizes", type=int, nargs="*", default=[10_000_000, 100_000_000], metavar="ROWS")
        parser.add_argument("--scenario", choices=["app", "feed"], default="app")
        parser.add_argument("--command", choices=["run", "diagnose"], default="run")
        parser.add_argument("--memory", default="6GB")
        main(**vars(parser.parse_args()))
