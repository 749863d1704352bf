"""Small click logs with a planted pattern, and quick fits on them."""

from functools import cache

import numpy as np
import polars as pl
import torch  # noqa: F401  (networks then train in this process)

from wearout.io.read import read_log
from wearout.rankers.base import Training
from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings

START = 1_700_000_000
SMALL = {
    "width": 16, "category_width": 4, "history_length": 12, "window": 8, "channels": (8, 8), "hidden": (32,),
    "batch_size": 64, "learning_rate": 0.01, "epochs": 2,
}  # fmt: skip


def tastes(users=120, clicks=20, items=60):
    """Each user keeps to one of six circles of items, which cut across categories. Low ids are popular."""
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(users), clicks)
    item = (rng.random(len(user)) ** 1.5 * (items // 6)).astype(int) * 6 + user % 6
    time = START + np.tile(np.arange(clicks), users) * 600 + user
    return pl.DataFrame({"user_id": user, "item_id": item, "timestamp": time, "category": item // 6 % 3})


def clicks(*rows):
    """A log of (user, item, seconds) rows."""
    frame = pl.DataFrame(rows, ["user_id", "item_id", "timestamp"], orient="row")
    return read_log(frame.with_columns(pl.col("timestamp") + START))


def training(log, seed=0, checkpoints=None):
    newest = log.time > np.quantile(log.time, 0.85)
    return Training(log, log.shown & ~newest, log.shown & newest, seed, checkpoints)


def fit(log, seed=0, checkpoints=None, **settings):
    return Frec.fit(training(log, seed, checkpoints), FrecSettings(**SMALL | settings))


@cache
def fitted_on_tastes():
    log = read_log(tastes())
    return log, fit(log, epochs=6, patience=6)
