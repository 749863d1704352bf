"""What ten rules add to a live rank, and the policy search to a diagnosis, in CPU time, on simulated data.

    python -m benchmarks.rules_speed

A rank has 100 candidates, for a user with about 2,000 events, from a store in memory. All sides get the same
requests, in turn. No HTTP or disk is timed, so the rules' share is larger here than in a server.
"""

import time
from unittest.mock import patch

import msgspec
import numpy as np
import polars as pl

import wearout
from wearout import Policy, Reranker, Rule
from wearout.diagnosis import pipeline

PUSH, STORY = {"surface": ["push"]}, {"kind": ["story"]}
_COMMON = [
    Rule(max=1, per="30m"),
    Rule(max=3, per="1d"),
    Rule(by="category", max=30, per="2h"),
    Rule(by="author", max=5, per="1d"),
    Rule(by="user", max=1, per="1d", where=PUSH, count=PUSH, action="drop"),
    Rule(by="user", max=4, per="7d", where=PUSH, count=PUSH, action="drop"),
]
TEN_RULES = {
    "on single-valued keys": [
        *_COMMON,
        Rule(max=8, per="28d"),
        Rule(max=1, per="7d", where=PUSH),
        Rule(by="author", max=20, per="7d", where={"surface": ["home", "related"]}),
        Rule(of="click", max=1, per="14d", action="drop"),
    ],
    "that also read tags, embeddings, a segment and an outcome": [
        *_COMMON,
        Rule(max=8, per="28d", where=STORY),
        Rule(by="similar", max=2, per="7d", where=STORY | {"surface": ["home", "push"]}),
        Rule(by="tags", max=50, per="1d"),
        Rule(by="author", of="hide", max=1, per="14d", action="drop"),
    ],
}


def ranks(feed, name):
    model, frame = wearout.train(feed.log, name), feed.frame
    sizes = frame.group_by("user_id").len().sort((pl.col("len").cast(pl.Int64) - 2000).abs())
    newest = frame["item_id"].unique().sort().tail(100).to_list()
    candidates = [{"item_id": item, "base_score": 0.02 + place / 1000} for place, item in enumerate(newest)]
    request = {"timestamp": int(feed.log.time.max()) + 1, "surface": "home", "country": "DE", "k": 10}
    reading = {"groups": ["author", "tags"], "by": ["kind", "country"], "outcomes": ["hide"]}
    users = sizes["user_id"][:5].to_list()
    bodies = [msgspec.json.encode(request | {"user_id": user, "candidates": candidates}) for user in users]
    sides = [
        Reranker(model, policy=Policy(rules=rules), history=frame, items=feed.items, **reading)
        for rules in ([], *TEN_RULES.values())
    ]
    seconds = np.zeros((300, len(sides)))
    for turn in range(len(seconds)):
        for side, live in enumerate(sides):
            started = time.thread_time()
            live.answer(bodies[turn % len(bodies)])
            seconds[turn, side] = time.thread_time() - started
    plain, *ruled = np.median(seconds, axis=0)
    print(f"{name}: {plain * 1000:.2f} ms a rank")
    for kind, own in zip(TEN_RULES, ruled, strict=True):
        print(f"  ten rules {kind} add {(own - plain) * 1000:.2f} ms, or {own / plain - 1:.0%}", flush=True)


def search(log):
    add_advice, spent = pipeline.add_advice, []

    def timed(*arguments, **keywords):
        started = time.process_time()
        results = add_advice(*arguments, **keywords)
        spent.append(time.process_time() - started)
        return results

    with patch.object(pipeline, "add_advice", timed):
        started = time.process_time()
        pipeline.examine(log)
        rest = time.process_time() - started - spent[0]
    return spent[0] / rest


if __name__ == "__main__":
    small = wearout.simulate(scenario="app", rows=150_000)
    for name in ("far", "far-plus"):
        ranks(small, name)
    search(small.log)  # Loads the kernels.
    for log in (small.log, wearout.simulate(scenario="app", rows=400_000).log):
        print(f"{len(log):,} viewed rows: the search takes {search(log):.2f} times as long as the rest")
