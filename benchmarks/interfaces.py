"""Every command, Python call and endpoint, on logs of each size and shape in `shapes.py`.

    python -m benchmarks.interfaces [--shapes tiny,usual] [--only 'command.*run'] [--cpu]

Prints a Markdown table for each interface. The first row of each is a baseline from the same run. A first
pass over the tiny log, which is not reported, fills Numba's cache and does Python's imports.
"""

import argparse
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

import polars as pl

import wearout
from benchmarks.serving_rig import Server
from benchmarks.shapes import DAYS, SHAPES, START

REQUESTS, CANDIDATES, RECOMMENDED_USERS = 100, 100, 100
LATER = START + DAYS * 86_400

COMMANDS = {
    "`check`": "check {log}",
    "`features`": "features {log} --out features.parquet",
    "`diagnose`": "diagnose {log} --out diagnosis",
    "`abtest`": "abtest {log} --out abtest",
    "`train`": "train {log} --out auto",
    "`compare`": "compare {log} --models ctr,far --out compared",
    "`run`": "run {log} --out run",
    "`tune`": "tune {log} --model far --trials 2 --out tuned",
    "`study`": "study sweep {log} --model far --vary leaves=8,16 --out studied",
    "`rank`": "rank model {asked} --history {log} --out ranked.parquet",
    "`recommend`": "recommend model --history {few} --out best.parquet",
    "`simulate`": "simulate --rows {rows} --out feed.parquet",
}


def calls(log, asked, few, rows):
    read, model = wearout.read_log(log), wearout.load("model")
    return {
        "`read_log`": lambda: wearout.read_log(log),
        "`fatigue_features`": lambda: wearout.fatigue_features(read),
        "`diagnose`": lambda: wearout.diagnose(read).html(),
        "`fatigue_metrics`": lambda: wearout.fatigue_metrics(read),
        "`abtest`": lambda: wearout.abtest(read),
        "`train`": lambda: wearout.train(read),
        "`compare`": lambda: wearout.compare(read, "ctr,far"),
        "`run`": lambda: wearout.run(read),
        "`tune`": lambda: wearout.tune(read, "far", trials=2),
        "`study`": lambda: wearout.study("sweep", read, "far", vary={"leaves": [8, 16]}),
        "`Model.save`, `load`": lambda: (model.save("copy"), wearout.load("copy")),
        "`Model.rank`": lambda: model.rank(asked, history=read),
        "`Model.recommend`": lambda: model.recommend(few),
        "`simulate`": lambda: wearout.simulate(rows=rows),
        "`trial`": lambda: wearout.trial({"oracle": "oracle"}, trial_days=1, rows=rows),
        "`Reranker.record`, the log": lambda: wearout.Reranker("model", store="python.db").record(read),
    }


def requests(frame):
    """For each endpoint: its method, its path, its body for the nth request, and the same in Python."""
    sample = frame.sample(REQUESTS * CANDIDATES, with_replacement=True, seed=1)
    users, items = (sample[name].cast(pl.String).to_list() for name in ("user_id", "item_id"))
    ticks = itertools.count(LATER)

    def some(n, count):
        return list(dict.fromkeys(items[n * CANDIDATES : n * CANDIDATES + count]))

    def ranking(n):
        candidates = [{"item_id": item} for item in some(n, CANDIDATES)]
        return {"user_id": users[n], "candidates": candidates, "timestamp": LATER}

    def showing(n):
        shown = {"user_id": users[n], "timestamp": next(ticks), "clicked": 0, "category": "topic 1"}
        return {"events": [shown | {"item_id": i, "position": p} for p, i in enumerate(some(n, 10), 1)]}

    def describing(n):
        return {"items": [{"item_id": item, "category": "topic 2"} for item in some(n, 10)]}

    return {
        "POST /rank": ("rank", ranking),
        "POST /events": ("record", showing),
        "PUT /items": ("put_items", describing),
        "PUT /users": ("put_users", lambda n: {"users": [{"user_id": users[n], "age": 30}]}),
        "GET /metrics": (None, lambda n: None),
        "DELETE /users/{user_id}": ("delete_user", lambda n: {"user_id": users[n]}),
    }


class Timings:
    def __init__(self, only, clock):
        self.only, self.clock, self.shape = only, clock, None
        self.tables = defaultdict(lambda: defaultdict(dict))

    def wants(self, name):
        return re.search(self.only, name)

    def note(self, table, name, value):
        if self.shape:
            self.tables[table][name][self.shape] = value
            print(f"{self.shape}, {table}, {name}: {value:.3g}", file=sys.stderr, flush=True)

    def once(self, table, name, work):
        if self.wants(f"{table}: {name}"):
            started = self.clock()
            work()
            self.note(table, name, self.clock() - started)

    def median(self, table, name, send, bodies):
        def milliseconds(body):
            started = time.perf_counter()
            send(body)
            return 1000 * (time.perf_counter() - started)

        if self.wants(f"{table}: {name}"):
            self.note(table, name, statistics.median(map(milliseconds, bodies)))

    def print(self, shapes):
        for title, rows in self.tables.items():
            print(f"\n| {title} | {' | '.join(shapes)} |\n|{'---|' * (len(shapes) + 1)}")
            for name, values in rows.items():
                cells = (f"{float(f'{values[s]:.2g}'):g}" if s in values else "" for s in shapes)
                print(f"| {name} | {' | '.join(cells)} |")


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def command(line):
    python("-m", "wearout", *line.split())


def time_files(timings, shape, frame):
    """The commands and calls that take a log. Leaves the log and a `far-plus` model in the folder."""
    few = frame.filter(
        pl.col("user_id").is_in(frame["user_id"].unique().sort()[:RECOMMENDED_USERS].implode())
    )
    tables = {"log": frame, "asked": frame.tail(len(frame) // 10).drop("clicked"), "few": few}
    names = {name: f"{name}.{shape.ending}" for name in tables}
    for name, table in tables.items():
        getattr(table, f"write_{shape.ending}")(names[name])
    wearout.train(names["log"], "far-plus").save("model")

    reading = f"import polars; polars.read_{shape.ending}('{names['log']}')"
    timings.once("command, s", "baseline: Polars starts and reads the file", lambda: python("-c", reading))
    for name, line in COMMANDS.items():
        timings.once("command, s", name, lambda line=line: command(line.format(**names, rows=shape.rows)))
    timings.once("Python, s", "baseline: Polars sorts the table", lambda: frame.sort("user_id", "timestamp"))
    for name, call in calls(**names, rows=shape.rows).items():
        timings.once("Python, s", name, call)
    return names["log"]


def time_service(timings, frame, log):
    loading, server = Server("model", "--history", log), Server("model")
    timings.once("command, s", "`serve --history`, until it answers", lambda: loading.start().stop())
    if not Path("wearout.db").exists():
        return
    timings.once("command, s", "`serve`, until it answers", lambda: server.start().stop())
    timings.once("command, s", "`export`", lambda: command("export wearout.db --out exported.parquet"))
    endpoints = requests(frame)
    with server:
        client = server.client()
        timings.median(
            "request, ms", "baseline: `GET /healthz`", lambda _: client.ok("GET", "/healthz"), range(REQUESTS)
        )
        for name, (_, body) in endpoints.items():

            def send(body, name=name):
                method, path = name.format(**body or {}).split()
                client.ok(method, path, None if method == "DELETE" else body)

            timings.median("request, ms", f"`{name}`", send, map(body, range(REQUESTS)))
    if Path("python.db").exists():
        live = wearout.Reranker("model", store="python.db")
        for method, body in endpoints.values():

            def call(body, method=method):
                moment = {"timestamp": body.pop("timestamp")} if "timestamp" in body else {}
                getattr(live, method)(*body.values(), **moment)

            if method:
                timings.median("request, ms", f"`Reranker.{method}`", call, map(body, range(REQUESTS)))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shapes", default=",".join(SHAPES))
    parser.add_argument("--only", default="", help="A pattern for 'table: row'.")
    parser.add_argument("--cpu", action="store_true", help="CPU seconds, for a machine that is not idle.")
    given = parser.parse_args()
    clock = (lambda: sum(os.times()[:4])) if given.cpu else time.perf_counter
    timings, shapes = Timings(given.only, clock), given.shapes.split(",")
    for name in (None, *shapes):
        timings.shape, shape = name, SHAPES[name or "tiny"]
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            if name == shapes[0]:
                timings.once("command, s", "`--help`", lambda: command("--help"))
            frame = shape.frame()
            time_service(timings, frame, time_files(timings, shape, frame))
    timings.print(shapes)


if __name__ == "__main__":
    main()
