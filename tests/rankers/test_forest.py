import lightgbm
import numpy as np
import pytest

from wearout.rankers.trees.forest import Forest


@pytest.fixture(scope="module")
def booster_and_rows():
    random = np.random.default_rng(0)
    rows = (random.normal(size=(3001, 5)) * [1, 1e-4, 1e6, 1, 1]).astype(np.float32)
    rows[:, 3] = rows[:, 3].round()
    target = np.sin(rows[:, 0]) + 1e4 * rows[:, 1] * rows[:, 3] + rows[:, 2] / 1e6
    settings = {"num_leaves": 70, "min_data_in_leaf": 3, "use_missing": False, "verbosity": -1}
    return lightgbm.train(settings, lightgbm.Dataset(rows, target), 25), rows


def test_scores_equal_lightgbms_own(booster_and_rows):
    booster, rows = booster_and_rows
    forest = Forest(booster.model_to_string(), 5)
    # Rows that sit on a threshold, or next to it, take the same side.
    thresholds = forest._thresholds[abs(forest._thresholds) > 1e-30]  # LightGBM reads anything smaller as 0.
    edges = np.tile(thresholds[:, None], 5)
    rows = np.concatenate([rows, edges, np.nextafter(edges, np.inf)])
    np.testing.assert_allclose(forest.predict(rows.T), booster.predict(rows), rtol=0, atol=1e-12)


def test_no_trees_score_zero():
    assert Forest("", 2).predict(np.ones((2, 3), np.float32)).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("field", "damage"),
    [
        ("split_feature=", "9"),
        ("left_child=", "-9"),
        ("left_child=", "0 "),
        ("num_leaves=", "1"),
        ("leaf_value=", "nan "),
    ],
)
def test_a_tree_that_points_outside_itself_is_refused(booster_and_rows, field, damage):
    with pytest.raises(ValueError):
        Forest(booster_and_rows[0].model_to_string().replace(field, field + damage, 1), 5)
