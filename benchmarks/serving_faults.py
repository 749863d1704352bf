"""Kill the server, and Redis, under load; then check that each acknowledged event counts exactly once.

python -m benchmarks.serving_faults [--kills 20]
"""

import argparse
import random
import tempfile
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.serving_rig import Redis, Server, wait_until
from wearout.data.labels import keys_of
from wearout.data.log import DAY, MINUTE
from wearout.serving.export import stored_frame
from wearout.serving.state.item_cache import ItemCache
from wearout.serving.state.layout import HEADER, decode_header
from wearout.serving.stores import open_store
from wearout.serving.stores.base import LOG_END

START = 1_700_000_000_000_000
ITEMS = [f"item-{number}" for number in range(30)]
BATCH, MOST_BATCHES = 20, 5_000


class Writers:
    """Threads that post batches for a few shared users. Half of the batches that fail are sent again."""

    def __init__(self, servers, users, threads=3):
        self.acknowledged, self.abandoned, self.failures = [], [], 0
        self._users, self._numbers, self._stopping = users, count(), threading.Event()
        self._threads = [
            threading.Thread(target=self._write, args=[servers[number % len(servers)]])
            for number in range(threads)
        ]

    def batch(self, number):
        return [
            {
                "user_id": f"user-{(number + slot % 2) % self._users}",
                "item_id": ITEMS[(number + slot) % len(ITEMS)],
                "timestamp": START + number * 1_000_000,
                "impression_id": number,
                "position": slot,
                "clicked": slot % 5 == 0,
            }
            for slot in range(BATCH)
        ]

    def _write(self, server):
        client = server.client()
        while not self._stopping.is_set() and (number := next(self._numbers)) < MOST_BATCHES:
            done = self._post(client, number)
            while not done and not self._stopping.wait(0.05):
                if number % 2:
                    wait_until(lambda: self._stopping.is_set() or _is_well(client))
                    break
                done = self._post(client, number)
            (self.acknowledged if done else self.abandoned).append(number)

    def _post(self, client, number):
        try:
            status, _ = client.send("POST", "/events", {"events": self.batch(number)})
        except ConnectionError:
            status = None
        self.failures += status != 200
        return status == 200

    def wait_for(self, batches):
        target = len(self.acknowledged) + batches
        wait_until(lambda: len(self.acknowledged) >= target)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()


def _is_well(client):
    try:
        return client.ok("GET", "/healthz")["status"] == "ok"
    except ConnectionError:
        return False


@dataclass(frozen=True)
class Audit:
    acknowledged: int
    failed_requests: int
    lost: int
    partial_or_repeated_batches: int
    miscounted: int
    """By how much the items' counts of views and clicks differ from the stored events."""

    @property
    def faults(self):
        return self.lost + self.partial_or_repeated_batches + self.miscounted


def audit(place, writers):
    keys = np.sort(keys_of(ITEMS))
    with closing(open_store(place)) as store:
        frame = stored_frame(store)
        cache, (header, log_end) = ItemCache(store), store.read([HEADER, LOG_END], patient=True)
        cache.catch_up(decode_header(header), int(log_end or 0))
        rates = cache.rates(keys, (START + DAY) // MINUTE, 2 * DAY + MINUTE, (), online=True)
    item = keys.searchsorted(keys_of(frame["item_id"]))
    views, clicks = (np.bincount(item, weights, len(keys)) for weights in (None, frame["clicked"].to_numpy()))
    sizes = {int(number): size for number, size in frame["impression_id"].value_counts().iter_rows()}
    return Audit(
        BATCH * len(writers.acknowledged),
        writers.failures,
        sum(max(BATCH - sizes.get(number, 0), 0) for number in writers.acknowledged),
        sum(size != BATCH for size in sizes.values()),
        int(abs(rates.views - views).sum() + abs(rates.clicks - clicks).sum()),
    )


def under_kills(store, kills, victim=None):
    """`kill -9` the `victim`, by default the server, at random moments."""
    chance = random.Random(0)
    with Server("upstream", "--store", store) as server, Writers([server], users=10) as writers:
        for _ in range(kills):
            writers.wait_for(10)
            time.sleep(chance.random() * 0.1)
            (victim or server).kill()
            (victim or server).start()
        writers.wait_for(10)
    return audit(store, writers)


def two_workers_one_user(store, batches):
    with (
        Server("upstream", "--store", store) as one,
        Server("upstream", "--store", store) as other,
        Writers([one, other], users=1, threads=4) as writers,
    ):
        writers.wait_for(batches)
    return audit(store, writers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as scratch, Redis(scratch) as redis:
        folder = Path(scratch)
        print(f"Server killed {kills} times, SQLite:", under_kills(folder / "killed.db", kills), flush=True)
        print(f"Server killed {kills} times, Redis:", under_kills(f"{redis.url}/0", kills), flush=True)
        print(f"Redis killed {kills} times:", under_kills(f"{redis.url}/1", kills, redis), flush=True)
        print("Two workers, one user, SQLite:", two_workers_one_user(folder / "shared.db", 600), flush=True)
        print("Two workers, one user, Redis:", two_workers_one_user(f"{redis.url}/2", 600), flush=True)


if __name__ == "__main__":
    main()
