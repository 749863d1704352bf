"""Ranks over HTTP in two demanding cases, on simulated data.

python -m benchmarks.serving_cases FOLDER busy   # cold caches, for 100 items shown every minute for 28 days
python -m benchmarks.serving_cases FOLDER app    # surfaces, embeddings, ten rules and two arms

The first run builds the models and stores in FOLDER.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

import wearout
from benchmarks.rules_speed import TEN_RULES
from benchmarks.serving_rig import Server
from benchmarks.serving_traffic import NOW, Wire
from wearout.data.log import DAY, HOUR, MINUTE

BUSY_ITEMS = 100
ARMS = """
[[arm]]
name = "control"
model = "app-model"
policy = "policy.toml"

[[arm]]
name = "new"
model = "app-model"
policy = "policy.toml"
"""


def build_busy(folder):
    chance, minutes = np.random.default_rng(0), 28 * DAY // MINUTE
    rows = minutes * BUSY_ITEMS
    log = pl.DataFrame(
        {
            "user_id": chance.integers(0, 20_000, rows // 10).repeat(10),
            "item_id": np.tile(np.arange(BUSY_ITEMS), minutes),
            "timestamp": (NOW - MINUTE * np.arange(1, minutes + 1)).repeat(BUSY_ITEMS),
            "position": np.tile(np.arange(1, 11), rows // 10),
            "clicked": (chance.random(rows) < 0.05).astype(np.int8),
        }
    )
    wearout.train(wearout.simulate(rows=20_000).frame.select(log.columns), "far-plus").save(folder / "busy")
    wearout.Reranker(folder / "busy", folder / "busy.db", history=log).close()


def busy(folder):
    if not (folder / "busy.db").exists():
        build_busy(folder)
    candidates = [{"item_id": item} for item in range(BUSY_ITEMS)]
    with Server(folder / "busy", "--store", folder / "busy.db") as server:
        wire, client = Wire(server.port), server.client()

        def rank(time=NOW):
            body = {"user_id": 1, "timestamp": time, "candidates": candidates}
            return wire.seconds(b"/rank", msgspec.json.encode(body))

        def after_deletion(user):
            client.ok("DELETE", f"/users/{user}")
            return rank()

        found = {"on a fresh server": [rank()], "warm": [rank() for _ in range(300)]}
        users = np.random.default_rng().integers(2, 20_000, 20)
        found["after a deletion"] = list(map(after_deletion, users))
        found["in a new hour"] = [rank(NOW + hours * HOUR) for hours in range(1, 21)]
    for case, seconds in found.items():
        median = np.median(seconds)
        print(f"{case}: {median * 1000:.2f} ms, {median / np.median(found['warm']):.1f}x warm")


def build_app(folder):
    feed = wearout.simulate(scenario="app", rows=150_000)
    wearout.train(feed.log, "far-plus").save(folder / "app-model")
    (folder / "policy.toml").write_text(wearout.Policy(rules=list(TEN_RULES.values())[-1]).to_toml())
    (folder / "arms.toml").write_text(ARMS)
    feed.frame.write_parquet(folder / "app.parquet")
    feed.items.write_parquet(folder / "items.parquet")


def app(folder):
    if not (folder / "items.parquet").exists():
        build_app(folder)
    frame, chance = pl.read_parquet(folder / "app.parquet"), np.random.default_rng(0)
    users = frame.group_by("user_id").len().sort("len", "user_id")["user_id"].tail(50).to_list()
    items, now = frame["item_id"].unique().sort().to_numpy(), frame["timestamp"].dt.epoch("us").max() + 1
    shared = {"timestamp": now, "surface": "home", "country": "DE", "k": 10}
    loading = ["--store", folder / "app.db", "--history", folder / "app.parquet"]
    loading += ["--items", folder / "items.parquet", "--group", "author", "--group", "tags"]
    loading += ["--by", "kind", "--by", "country", "--outcome", "hide"]
    servers = {
        "ten rules, two arms": Server("--config", folder / "arms.toml", *loading),
        "the model alone": Server(folder / "app-model", "--store", folder / "app.db"),
        "parse only": Server(module=["benchmarks.serving_baseline"]),
    }
    with ExitStack() as running:
        wires = [Wire(running.enter_context(server).port) for server in servers.values()]
        for count, requests in ((100, 400), (1000, 60)):
            seconds = []
            for user in chance.choice(users, requests).tolist():
                offers = zip(chance.choice(items, count).tolist(), chance.random(count).tolist(), strict=True)
                candidates = [{"item_id": item, "base_score": score} for item, score in offers]
                body = msgspec.json.encode(shared | {"user_id": user, "candidates": candidates})
                seconds.append([wire.seconds(b"/rank", body) for wire in wires])
            medians = zip(servers, np.median(seconds, axis=0) * 1000, strict=True)
            print(f"{count:,} candidates: " + "; ".join(f"{name} {ms:.2f} ms" for name, ms in medians))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", choices=["busy", "app"])
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    {"busy": busy, "app": app}[given.case](given.folder.resolve())
