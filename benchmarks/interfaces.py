"""Every command, Python call and endpoint, on logs of each size and shape in `shapes.py`.

    python -m benchmarks.interfaces [--shapes tiny,usual] [--only 'command.*run'] [--cpu]

Prints a Markdown table for each interface. The first row of each is a baseline from the same run. A first
pass over the tiny log, which is not reported, fills Numba's cache and does Python's imports.
An `app` log is read with all of its columns, ranked under ten rules, and served in two arms.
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
from dataclasses import replace
from pathlib import Path

import polars as pl

import wearout
from benchmarks.rules_speed import TEN_RULES
from benchmarks.serving_rig import Server
from benchmarks.shapes import DAYS, SHAPES, START

REQUESTS, CANDIDATES, RECOMMENDED_USERS = 100, 100, 100
LATER = START + DAYS * 86_400

APP_READING = {
    "items": "items.parquet",
    "users": "users.parquet",
    "groups": ["author", "tags"],
    "by": ["kind", "country"],
    "outcomes": ["revenue", "hide"],
}
APP_OPTIONS = (
    "--items items.parquet --users users.parquet --group author --group tags --by kind --by country "
    "--outcome revenue --outcome hide"
)
TWO_ARMS = "".join(f'[[arm]]\nname = "{name}"\n' for name in ("control", "test"))

COMMANDS = {
    "`check`": "check {log} {reading}",
    "`features`": "features {log} {reading} --out features.parquet",
    "`diagnose`": "diagnose {log} {reading} --out diagnosis",
    "`abtest`": "abtest {log} {reading} --out abtest",
    "`train`": "train {log} {reading} --out auto",
    "`compare`": "compare {log} {reading} --models ctr,far --out compared",
    "`run`": "run {log} {reading} --out run",
    "`tune`": "tune {log} {reading} --model far --trials 2 --out tuned",
    "`study`": "study sweep {log} {reading} --model far --vary leaves=8,16 --out studied",
    "`rank`": "rank model {asked} --history {log} {reading} {policy} --out ranked.parquet",
    "`recommend`": "recommend unscored --history {few} {reading} {policy} {surface} --out best.parquet",
    "`simulate`": "simulate --rows {rows} --out feed.parquet",
}


def options(shape):
    """What an app's log adds to a command line."""
    added = {"reading": APP_OPTIONS, "policy": "--policy policy.toml", "surface": "--surface home"}
    return added if shape.app else dict.fromkeys(added, "")


def keywords(shape):
    """The same in Python."""
    added = (APP_READING, {"policy": "policy.toml"}, {"surface": "home"})
    return added if shape.app else ({}, {}, {})


def calls(shape, log, asked, few):
    (reading, policy, surface), rows = keywords(shape), shape.rows
    read = wearout.read_log(log, **reading)
    model, unscored = wearout.load("model"), wearout.load("unscored")
    return {
        "`read_log`": lambda: wearout.read_log(log, **reading),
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
        "`Model.rank`": lambda: model.rank(asked, history=read, **policy),
        "`Model.recommend`": lambda: unscored.recommend(few, **reading, **policy, **surface),
        "`simulate`": lambda: wearout.simulate(rows=rows),
        "`trial`": lambda: wearout.trial({"oracle": "oracle"}, trial_days=1, rows=rows),
        "`Reranker.record`, the log": lambda: reranker(shape).record(read),
    }


def reranker(shape):
    reading, policy, _ = keywords(shape)
    return wearout.Reranker("model", store="python.db", **reading, **policy)


def requests(shape, frame):
    """For each endpoint: its method, its path, its body for the nth request, and the same in Python."""
    sample = frame.sample(REQUESTS * CANDIDATES, with_replacement=True, seed=1)
    users, items = (sample[name].cast(pl.String).to_list() for name in ("user_id", "item_id"))
    ticks, (*_, surface) = itertools.count(LATER), keywords(shape)
    scored = {"base_score": 0.2} if shape.app else {}

    def some(n, count):
        return list(dict.fromkeys(items[n * CANDIDATES : n * CANDIDATES + count]))

    def ranking(n):
        candidates = [{"item_id": item} | scored for item in some(n, CANDIDATES)]
        return {"user_id": users[n], "candidates": candidates, "timestamp": LATER} | surface

    def showing(n):
        shown = {"user_id": users[n], "timestamp": next(ticks), "clicked": 0, "category": "topic 1"}
        shown |= surface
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


def write_side_tables(shape, frame):
    """The tables of items and users that an app's log is read with."""
    shape.items().write_parquet(APP_READING["items"])
    frame.select("user_id", "country").unique().write_parquet(APP_READING["users"])


def time_files(timings, shape, frame):
    """The commands and calls that take a log. Leaves the log and a `far-plus` model in the folder."""
    few = frame.filter(
        pl.col("user_id").is_in(frame["user_id"].unique().sort()[:RECOMMENDED_USERS].implode())
    )
    tables = {"log": frame, "asked": frame.tail(len(frame) // 10).drop("clicked"), "few": few}
    names = {name: f"{name}.{shape.ending}" for name in tables}
    for name, table in tables.items():
        getattr(table, f"write_{shape.ending}")(names[name])
    if shape.app:
        write_side_tables(shape, frame)
        *_, rules = TEN_RULES.values()
        Path("policy.toml").write_text(wearout.Policy(rules=rules).to_toml())
        Path("serve.toml").write_text(TWO_ARMS)
    model = wearout.train(names["log"], "far-plus", **keywords(shape)[0])
    model.save("model")
    if shape.app:  # `recommend` ranks the whole catalogue, for which there is no `base_score`.
        model = wearout.train(frame.drop("base_score"), "far-plus", **APP_READING)
    model.save("unscored")

    reading = f"import polars; polars.read_{shape.ending}('{names['log']}')"
    timings.once("command, s", "baseline: Polars starts and reads the file", lambda: python("-c", reading))
    for name, line in COMMANDS.items():
        words = line.format(**names, **options(shape), rows=shape.rows)
        timings.once("command, s", name, lambda words=words: command(words))
    timings.once("Python, s", "baseline: Polars sorts the table", lambda: frame.sort("user_id", "timestamp"))
    for name, call in calls(shape, **names).items():
        timings.once("Python, s", name, call)
    return names["log"]


def time_service(timings, shape, frame, log):
    added = f"{APP_OPTIONS} --policy policy.toml --config serve.toml".split() if shape.app else []
    loading, server = Server("model", "--history", log, *added), Server("model", *added)
    timings.once("command, s", "`serve --history`, until it answers", lambda: loading.start().stop())
    if not Path("wearout.db").exists():
        return
    timings.once("command, s", "`serve`, until it answers", lambda: server.start().stop())
    timings.once("command, s", "`export`", lambda: command("export wearout.db --out exported.parquet"))
    endpoints = requests(shape, frame)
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
        live = reranker(shape)
        for method, body in endpoints.values():

            def call(body, method=method):
                named = {name: body.pop(name) for name in ("timestamp", "surface") if name in body}
                getattr(live, method)(*body.values(), **named)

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
        timings.shape, shape = name, SHAPES.get(name) or replace(SHAPES["tiny"], app=SHAPES[shapes[0]].app)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            if name == shapes[0]:
                timings.once("command, s", "`--help`", lambda: command("--help"))
            frame = shape.frame()
            time_service(timings, shape, frame, time_files(timings, shape, frame))
    timings.print(shapes)


if __name__ == "__main__":
    main()
