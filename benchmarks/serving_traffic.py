"""Made-up traffic of a given size, for timing the server. Its clicks are random."""

import re
import socket
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter

import msgspec
import numpy as np
import polars as pl

from benchmarks.serving_rig import LOOPBACK
from wearout.data.log import DAY

NOW = 1_720_000_000_000_000
LIST = 10
_HEAD = re.compile(rb".*?content-length: (\d+).*?\r\n\r\n", re.DOTALL)


@dataclass(frozen=True)
class Feed:
    users: int = 100_000
    items: int = 5_000
    ranked_users: int = 500
    """Each of these has `ranked_events`. The others have one list each."""
    ranked_events: int = 2_000
    prefix: str = ""
    """Of every id."""

    @cached_property
    def _popularity(self):
        weights = 1 / np.arange(20, self.items + 20)
        return (weights / weights.sum()).cumsum()

    def _some_items(self, chance, count):
        return self._popularity[:-1].searchsorted(chance.random(count))

    def lists(self, chance, users, times):
        """A list of events for each user and time, with every attribute on its rows."""
        count = LIST * len(users)
        frame = pl.DataFrame(
            {
                "user": np.repeat(users, LIST),
                "item": self._some_items(chance, count),
                "timestamp": np.repeat(times, LIST),
                "impression_id": np.repeat(chance.integers(10**12, size=len(users)), LIST),
                "position": np.tile(np.arange(1, LIST + 1), len(users)),
                "clicked": (chance.random(count) < 0.06).astype(np.int8),
                "base_score": chance.random(count).round(4),
            }
        )
        return frame.select(
            pl.format(self.prefix + "user-{}", "user").alias("user_id"),
            pl.format(self.prefix + "item-{}", "item").alias("item_id"),
            pl.exclude("user", "item"),
            pl.format("topic-{}", pl.col("item") % 10).alias("category"),
        )

    def history(self, chance):
        ranked = np.arange(self.ranked_users).repeat(self.ranked_events // LIST)
        users = np.append(ranked, np.arange(self.ranked_users, self.users))
        return self.lists(chance, users, NOW - chance.integers(1, 27 * DAY, len(users)))

    def tables(self):
        item, user = pl.int_range(self.items), pl.int_range(self.users)
        items = pl.select(
            item_id=pl.format(self.prefix + "item-{}", item),
            author=pl.format("author-{}", item % 50),
            published=NOW - 28 * DAY - item,
        )
        gender = pl.when(user % 2 == 0).then(pl.lit("female")).otherwise(pl.lit("male"))
        users = pl.select(user_id=pl.format(self.prefix + "user-{}", user), gender=gender, age=18 + user % 60)
        return items, users

    def rank_body(self, chance, time, count=100):
        items = list(dict.fromkeys(self._some_items(chance, 10 * count).tolist()))[:count]
        candidates = [
            {"item_id": f"{self.prefix}item-{item}", "category": f"topic-{item % 10}", "base_score": score}
            for item, score in zip(items, chance.random(count).round(4).tolist(), strict=True)
        ]
        user = f"{self.prefix}user-{chance.integers(self.ranked_users)}"
        return msgspec.json.encode({"user_id": user, "timestamp": int(time), "candidates": candidates})

    def events_body(self, chance, time, count, users=None, each=LIST):
        """`count` events: the first `each` of a list for each of some random users."""
        chosen = chance.integers(users or self.users, size=count // each)
        events = self.lists(chance, chosen, time + np.arange(len(chosen))).filter(pl.col("position") <= each)
        return msgspec.json.encode({"events": events.to_dicts()})


class Wire:
    """A client that costs next to nothing, so that the time is the server's."""

    def __init__(self, port):
        self._socket = socket.create_connection((LOOPBACK, port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def seconds(self, path, body):
        request = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
            path,
            len(body),
            body,
        )
        started = perf_counter()
        self._socket.sendall(request)
        reply, size = b"", None
        while size is None or len(reply) < size:
            part = self._socket.recv(1 << 16)
            assert part, "The server closed the connection."
            reply += part
            if size is None and (head := _HEAD.match(reply)):
                size = head.end() + int(head[1])
        seconds = perf_counter() - started
        is_whole_answer = b'"degraded":true' not in reply and b'"missing":["' not in reply
        assert reply.startswith(b"HTTP/1.1 200") and is_whole_answer, reply[-300:]
        return seconds
