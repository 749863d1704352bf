import math
import os
import subprocess
import sys

import numpy as np
import pytest

from wearout.rankers.trees.boosting import TreeExamples, TreeSettings, train_booster


def examples(seed, signal=1.0, rows=2000):
    """One feature of eight tells the clicks. The others are too nearly constant to split on."""
    random = np.random.default_rng(seed)
    columns = np.zeros((8, rows), np.float32)
    columns[0], columns[1:, :20] = random.normal(size=rows), 1
    clicked = random.random(rows) < 1 / (1 + np.exp(-signal * columns[0]))
    return TreeExamples(columns, np.zeros(rows), clicked, np.arange(rows + 1))


def trained(most_trees, validation, **settings):
    return train_booster(
        examples(0),
        validation,
        settings=TreeSettings(feature_share=0.5, **settings),
        most_trees=most_trees,
        monotone=[False] * 8,
        listwise=False,
        seed=0,
        deadline=math.inf,
    )


def test_a_round_without_a_split_does_not_count_as_a_tree():
    assert len(trained(25, examples(1), patience=0)) == 25


def test_no_tree_is_kept_past_the_check_that_did_best(monkeypatch):
    qualities = iter([0.5, 0.6, 0.7, 0.65, 0.65, 0.65])  # With 0, 5, 10, ... trees.
    monkeypatch.setattr(
        "wearout.rankers.trees.boosting._EarlyStopping._quality", lambda self: next(qualities)
    )
    assert len(trained(400, examples(1), patience=15)) == 10


def test_trees_that_gain_next_to_nothing_are_not_kept(monkeypatch):
    qualities = iter([0, 0.01, 0.01005, 0.0101, 0.01015, 0.5])
    monkeypatch.setattr(
        "wearout.rankers.trees.boosting._EarlyStopping._quality", lambda self: next(qualities)
    )
    assert len(trained(400, examples(1), patience=15)) == 5


@pytest.mark.parametrize("listwise", [False, True])
def test_one_thread_and_many_grow_the_same_trees(monkeypatch, listwise):
    random, rows = np.random.default_rng(0), 6000
    columns = random.normal(size=(12, rows)).astype(np.float32)
    columns[4:] *= random.random((8, rows)) < np.linspace(0.02, 0.5, 8)[:, None]
    clicked = random.random(rows) < 1 / (1 + np.exp(-columns.sum(axis=0)))
    train = TreeExamples(columns, random.normal(size=rows) * 8, clicked, np.arange(0, rows + 1, 6))
    texts = []
    for cores in (1, 2, 4):
        monkeypatch.setattr("wearout.rankers.trees.boosting.cores", lambda cores=cores: cores)
        forest = train_booster(
            train,
            train,
            settings=TreeSettings(patience=0, leaves=8, leaf_rows=20),
            most_trees=4,
            monotone=[True] + [False] * 11,
            listwise=listwise,
            seed=0,
            deadline=math.inf,
        )
        assert len(forest) == 4
        texts.append(forest.text)
    assert texts[0] == texts[1] == texts[2]


def test_trees_that_only_harm_the_validation_rows_are_all_dropped():
    assert len(trained(400, examples(1, signal=-1))) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads what GNU OpenMP prints")
def test_lightgbms_threads_do_not_spin_and_the_environment_is_left_as_it_was():
    script = f"""
import os
from {__name__} import examples, trained
trained(1, examples(1))
assert "OMP_WAIT_POLICY" not in os.environ
"""
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    ended = subprocess.run(
        [sys.executable, "-c", script], env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True
    )
    assert ended.returncode == 0, ended.stderr
    assert b"GOMP_SPINCOUNT = '0'" in ended.stderr
