"""Every baseline finds a pattern that was planted in a log."""

import numpy as np
import polars as pl
import pytest

import wearout
from tests.rankers.neural.models.random_inputs import BASELINES

SETTINGS = {"width": 16, "history_length": 6, "batch_size": 100, "learning_rate": 0.01, "epochs": 8}
USERS, CLICKS, ITEMS = 150, 14, 40
BLIND_TO_ORDER = ("din", "dfn")


def frame(items, **columns):
    user, turn = np.indices(items.shape).reshape(2, -1)
    table = {"user_id": user, "item_id": items.ravel(), "timestamp": 1_700_000_000 + 60 * turn}
    return pl.DataFrame(table | {name: values.ravel() for name, values in columns.items()})


def metrics(log, name):
    return wearout.compare(log, [name], SETTINGS | {"threads": 1}, split="per-user").models[name].metrics


@pytest.mark.parametrize("name", [name for name in BASELINES if name not in BLIND_TO_ORDER])
def test_it_learns_that_the_last_click_decides_the_next(name):
    """Each item is followed by one of two others. A guess has an MRR of 0.29."""
    rng = np.random.default_rng(0)
    successors = np.column_stack((rng.permutation(ITEMS), rng.permutation(ITEMS)))
    items = rng.integers(ITEMS, size=(USERS, CLICKS))
    for turn in range(1, CLICKS):
        items[:, turn] = successors[items[:, turn - 1], rng.integers(2, size=USERS)]
    assert metrics(frame(items), name)["mrr"] > 0.6


@pytest.mark.parametrize("name", BLIND_TO_ORDER)
def test_it_learns_that_users_keep_to_a_few_items(name):
    rng = np.random.default_rng(0)
    items = 4 * rng.integers(ITEMS // 4, size=(USERS, 1)) + rng.integers(4, size=(USERS, CLICKS))
    assert metrics(frame(items), name)["mrr"] > 0.7


@pytest.mark.parametrize("name", BASELINES)
def test_it_learns_tastes_from_an_impression_log(name):
    """All users are shown the same mix, and half click the even items: only clicks tell them apart."""
    items = np.random.default_rng(0).integers(8, size=(USERS, CLICKS))
    clicked = items % 2 == np.arange(USERS)[:, None] % 2
    assert metrics(frame(items, clicked=clicked.astype(int)), name)["auc"] > 0.85
