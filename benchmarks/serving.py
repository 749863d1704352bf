"""The server's speed, size and memory, against an endpoint that only parses and replies.

python -m benchmarks.serving FOLDER build      # models, and a store of each kind with 100,000 users
python -m benchmarks.serving FOLDER rank
python -m benchmarks.serving FOLDER ingest
python -m benchmarks.serving FOLDER memory     # ten minutes
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import redis

import wearout
from benchmarks.serving_rig import Redis, Server
from benchmarks.serving_traffic import Feed, Wire
from wearout.data.log import MINUTE

MODELS = {"far": {"preset": "paper"}, "far-plus": {}, "frec": {"epochs": 1}}
STORES = ("SQLite", "Redis")
FEED = Feed()


@contextmanager
def store(folder, kind):
    if kind == "SQLite":
        yield str(folder / "state.db")
    else:
        with Redis(folder, "--auto-aof-rewrite-percentage", 0) as server:
            yield server.url


def present(place):
    """A time after every stored event, so that runs can follow one another."""
    with wearout.Reranker("upstream", place) as live:
        return int(live.recent_log().time.max()) + 61 * MINUTE


def build(folder, options):
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        feed = wearout.simulate(rows=20_000 if name == "frec" else 300_000, ranker="personalised")
        wearout.train(feed.log, name, MODELS[name]).save(folder / name)
    items, users = FEED.tables()
    log = wearout.read_log(
        FEED.history(np.random.default_rng(0)), items=items, users=users, groups=["author"]
    )
    for kind in options.stores:
        with store(folder, kind) as place:
            started = time.process_time()
            with wearout.Reranker("upstream", place, groups=["author"]) as live:
                live.record(log)
            seconds = time.process_time() - started
            if kind == "SQLite":
                size = Path(place).stat().st_size
            else:
                client = redis.Redis.from_url(place)
                size = client.info("memory")["used_memory"]
                client.bgrewriteaof()
                while client.info("persistence")["aof_rewrite_in_progress"]:
                    time.sleep(0.2)
        print(f"{kind}: {len(log):,} events, {seconds:.0f} s of CPU; {size / len(log):.0f} bytes an event")


def summary(seconds, busy=None):
    p50, p99 = np.percentile(seconds, [50, 99]) * 1000
    rate = f", {len(seconds) / busy:,.0f} a second a core" if busy else ""
    return f"p50 {p50:.2f} ms, p99 {p99:.2f} ms{rate}"


def timed_ranks(server, bodies, baseline):
    """In turns with the baseline, so that both meet the same machine."""
    wires, process = (Wire(server.port), Wire(baseline.port)), psutil.Process(server.process.pid)
    for body in bodies[:500]:
        for wire in wires:
            wire.seconds(b"/rank", body)
    times, before = ([], []), sum(process.cpu_times()[:2])
    for start in range(500, len(bodies), 100):
        for wire, seconds in zip(wires, times, strict=True):
            seconds += [wire.seconds(b"/rank", body) for body in bodies[start : start + 100]]
    return *times, sum(process.cpu_times()[:2]) - before


def bare_onnx_seconds(model, place, body):
    with wearout.Reranker(model, place) as live:
        graph = live.ranker.scorer.graphs["scores"]
        with patch.object(graph, "run", wraps=graph.run) as run:
            live.answer(body)
    inputs = {name: np.ascontiguousarray(run.call_args.args[0][name]) for name in graph.inputs}
    seconds = []
    for _ in range(300):
        started = time.perf_counter()
        graph.session.run(graph.outputs, inputs)
        seconds.append(time.perf_counter() - started)
    return np.median(seconds)


def rank(folder, options):
    with Server(module=["benchmarks.serving_baseline"]) as baseline:
        for kind in options.stores:
            with store(folder, kind) as place:
                for name in options.models:
                    print(f"{name}, {kind}", flush=True)
                    rank_one(folder / name, place, baseline)


def rank_one(model, place, baseline):
    chance, now = np.random.default_rng(1), present(place)
    bodies = [FEED.rank_body(chance, now) for _ in range(1500)]
    with Server(model, "--store", place) as server:
        ours, bare, busy = timed_ranks(server, bodies, baseline)
        wire, written = Wire(server.port), []
        for number, body in enumerate(bodies[:200]):
            wire.seconds(b"/events", FEED.events_body(chance, now + number, 10))
            written.append(wire.seconds(b"/rank", body))
        new_minute, cold = (
            [wire.seconds(b"/rank", FEED.rank_body(chance, now + n * step)) for n in range(1, 41)]
            for step in (MINUTE, 100 * MINUTE)
        )
    onnx = bare_onnx_seconds(model, place, bodies[0]) if model.name == "frec" else 0
    print(f"  rank: {summary(ours, busy)}; {np.median(ours) / (np.median(bare) + onnx):.2f}x the yardstick")
    print(f"  parse only: {summary(bare)}" + (f"; bare ONNX call: {onnx * 1000:.2f} ms" if onnx else ""))
    print(f"  each after a write: {summary(written)}")
    print(f"  each in a new minute: {summary(new_minute)}")
    print(f"  each in a new hour: {summary(cold)}", flush=True)


def ingest(folder, options):
    chance = np.random.default_rng()
    cases = {  # Events a request, users to choose from, events a user, requests, connections.
        "5,000 a request, in lists of 10": (5000, FEED.users, 10, 24, 1),
        "1,000 a request, in lists of 10": (1000, FEED.users, 10, 80, 1),
        "the same, for users with 2,000 events": (1000, FEED.ranked_users, 10, 60, 1),
        "1,000 a request, each for another user": (1000, FEED.users, 1, 150, 1),
        "the same, on 4 connections": (1000, FEED.users, 1, 60, 4),
        "one list a request": (10, FEED.users, 10, 1000, 1),
        "the same, on 16 connections": (10, FEED.users, 10, 6400, 16),
    }
    for kind in options.stores:
        with store(folder, kind) as place, Server(folder / "far", "--store", place) as server:
            now = present(place)
            for name, (count, users, each, requests, connections) in cases.items():
                bodies = [
                    FEED.events_body(chance, now + 10_000 * n, count, users, each) for n in range(requests)
                ]
                now += 10_000 * requests
                shares = [bodies[first::connections] for first in range(connections)]
                with ThreadPoolExecutor(connections) as threads:
                    started = time.perf_counter()
                    seconds = np.concatenate(list(threads.map(partial(post_all, server.port), shares)))
                    rate = count * requests / (time.perf_counter() - started)
                print(f"{kind}, {name}: {rate:,.0f} events a second; {summary(seconds)}", flush=True)


def post_all(port, bodies):
    wire = Wire(port)
    return [wire.seconds(b"/events", body) for body in bodies]


def memory(folder, options):
    """Twenty ranks and 200 events a second, with event time running sixty times as fast."""
    chance = np.random.default_rng()
    with store(folder, options.stores[0]) as place, Server(folder / "far", "--store", place) as server:
        process, now = psutil.Process(server.process.pid), present(place)
        for second in range(options.minutes * 60):
            started, moment, wire = time.monotonic(), now + second * MINUTE, Wire(server.port)
            wire.seconds(b"/events", FEED.events_body(chance, moment, 200, 10 * FEED.users))
            for _ in range(20):
                wire.seconds(b"/rank", FEED.rank_body(chance, moment))
            if second % 60 == 59:
                print(f"minute {second // 60 + 1}: {process.memory_info().rss / 2**20:.1f} MiB", flush=True)
            time.sleep(max(0, 1 - (time.monotonic() - started)))


def main():
    steps = {step.__name__: step for step in (build, rank, ingest, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("step", choices=steps)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stores", nargs="*", choices=STORES, default=STORES)
    parser.add_argument("--minutes", type=int, default=10)
    options = parser.parse_args()
    steps[options.step](options.folder.resolve(), options)


if __name__ == "__main__":
    main()
