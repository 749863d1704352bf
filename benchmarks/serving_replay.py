"""Replay logs through HTTP, on both stores, and compare every score and rank with `wearout rank`.

python -m benchmarks.serving_replay [--ranklens FOLDER] [--model far] [--rows 30000]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import wearout
from benchmarks.serving_rig import Redis, Server
from wearout.io.tables import log_frame

ITEM_COLUMNS, USER_COLUMNS = ("category", "author", "published"), ("gender", "age")


def split(frame):
    """A log without attributes, and its tables of items and of users."""
    tables = [
        frame.group_by(key).agg(pl.col(name).first() for name in names if name in frame.columns)
        for key, names in (("item_id", ITEM_COLUMNS), ("user_id", USER_COLUMNS))
    ]
    return frame.drop(*ITEM_COLUMNS, *USER_COLUMNS, strict=False), *tables


def simulated(rows, days):
    """A feed with an upstream score, a group and a further feature."""
    frame = wearout.simulate(rows=rows, seed=3, days=days, ranker="personalised").frame
    frame = frame.with_columns(price=np.random.default_rng(0).random(len(frame)).round(2))
    return wearout.read_log(frame, groups=["author"], features=["price"])


def as_json(frame):
    return frame.with_columns(pl.col(pl.Datetime).dt.epoch("us")).to_dicts()


def replay(send, events, ranked_every=1):
    """Rank each list just before it is shown. Clicks are sent on their own, once they have happened.

    `send(path, body)` gives the reply. Returns each row's score and rank; NaN in lists that were passed over.
    """
    rows = as_json(events.with_row_index("row"))
    lists, due = {}, []
    for row in rows:
        lists.setdefault((row["timestamp"], row["user_id"], row["impression_id"]), []).append(row)
        due.append(row | {"clicked": 0, "click_time": None})
        if row["clicked"]:
            click = {name: row[name] for name in ("user_id", "item_id", "impression_id")}
            due.append(click | {"event": "click", "timestamp": row["click_time"]})
    due.sort(key=lambda event: event["timestamp"])
    times, sent = np.array([event["timestamp"] for event in due]), 0
    results = np.full((len(rows), 2), np.nan)
    for (time, user, _), shown in sorted(lists.items())[::ranked_every]:
        stop = int(times.searchsorted(time))
        if stop > sent:
            send("/events", {"events": due[max(sent - 3, 0) : stop][::-1]})  # Out of order, and a few twice.
            sent = stop
        candidates = [
            {name: row[name] for name in ("item_id", "base_score", "price") if name in row} for row in shown
        ]
        reply = send("/rank", {"user_id": user, "timestamp": time, "candidates": candidates})
        assert not reply["degraded"]
        by_id = {item["item_id"]: (item["score"], item["rank"]) for item in reply["items"]}
        results[[row["row"] for row in shown]] = [by_id[row["item_id"]] for row in shown]
    return results


def compare(name, log, model, folder, stores):
    events, items, users = split(log_frame(log))
    files = {part: folder / f"{name}-{part}.parquet" for part in ("events", "items", "users", "ranked")}
    events.write_parquet(files["events"])
    sides = []
    for side, table in (("items", items), ("users", users)):
        if table.width > 1:
            table.write_parquet(files[side])
            sides += [f"--{side}", files[side]]
    saved = folder / f"{name}-model"
    wearout.train(log, model, {"epochs": 1} if model == "frec" else {}).save(saved)
    command = ["rank", saved, files["events"], "--history", files["events"], "--out", files["ranked"], *sides]
    subprocess.run([sys.executable, "-m", "wearout", *command], check=True, capture_output=True)
    offline = pl.read_parquet(files["ranked"]).select("score", "rank").to_numpy()
    for kind, store in stores.items():
        with Server(saved, "--store", store, *sides) as server:
            client = server.client()
            online = replay(lambda path, body, client=client: client.ok("POST", path, body), events)
        gap = np.abs(online - offline)
        print(
            f"{name}, {model}, {kind}: {len(events):,} rows, "
            f"{len(np.unique(offline[:, 0])):,} distinct scores; "
            f"largest difference {gap[:, 0].max():.2g}; {np.count_nonzero(gap[:, 1]):,} ranks differ",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranklens", help="RankLens in Metarank's format")
    parser.add_argument("--model", default="far")
    parser.add_argument("--rows", type=int, default=30_000, help="of the simulated log, which spans 40 days")
    options = parser.parse_args()
    logs = {"simulated": simulated(options.rows, days=40)}
    if options.ranklens:
        logs["RankLens"] = wearout.read_log(options.ranklens, format="metarank")
    with tempfile.TemporaryDirectory() as scratch, Redis(scratch) as redis:
        for number, (name, log) in enumerate(logs.items()):
            stores = {"SQLite": Path(scratch) / f"{name}.db", "Redis": f"{redis.url}/{number}"}
            compare(name, log, options.model, Path(scratch), stores)


if __name__ == "__main__":
    main()
