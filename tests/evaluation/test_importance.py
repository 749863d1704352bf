import numpy as np
import polars as pl
import pytest

import wearout
from wearout.evaluation.evaluators import evaluator_for
from wearout.evaluation.importance import importance
from wearout.evaluation.protocol import Protocol
from wearout.features.batch import LogHistory
from wearout.training.model_selector import training_on_all


@pytest.mark.parametrize(("list_length", "leading"), [(5, "feature:quality"), (1, "feature:mood")])
def test_a_feature_that_is_level_within_slates_matters_only_where_there_are_none(list_length, leading):
    random, row = np.random.default_rng(0), np.arange(10_000)
    visit = row // list_length
    mood, quality = random.integers(2, size=len(row))[visit], random.integers(2, size=len(row))
    frame = pl.DataFrame({"user_id": visit, "item_id": row % 50, "timestamp": 1_700_000_000 + 9 * visit})
    clicked = random.random(len(row)) < 0.1 * (1 + 3 * mood) * (1 + quality)
    frame = frame.with_columns(mood=mood, quality=quality, clicked=clicked)
    log = wearout.read_log(frame, features=["mood", "quality"])
    ranker = wearout.train(log, "far-plus", trees=20).ranker
    shares = importance(
        ranker, evaluator_for(LogHistory(log), log.shown, Protocol(), training_on_all(log, 0))
    )
    assert next(iter(shares)) == leading
    assert sum(shares.values()) == pytest.approx(1)
