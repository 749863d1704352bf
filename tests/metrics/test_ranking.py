from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from wearout.metrics.ranking import auc, log_losses, rank_metrics, reciprocal_ranks, slate_metrics


def measured(scores, clicked, cutoffs=(1, 3)):
    found = slate_metrics(
        np.array(scores, float), np.array(clicked, bool), np.array([0, len(scores)]), cutoffs
    )
    return {name: values[0] for name, values in found.items()}


FEW_VALUES = st.integers(-2, 2)


def lists(most, scores=FEW_VALUES, **options):
    rows = st.lists(st.tuples(scores, st.booleans()), min_size=2, max_size=most, **options)
    mixed = rows.filter(lambda rows: len({clicked for _, clicked in rows}) == 2)
    return mixed.map(lambda rows: tuple(map(np.array, zip(*rows, strict=True))))


@given(lists(60))
def test_auc_and_ndcg_equal_scikit_learns_with_ties(one):
    scores, clicked = one
    found = measured(scores, clicked)
    assert found["list_auc"] == pytest.approx(sklearn.roc_auc_score(clicked, scores))
    assert auc(scores, clicked) == pytest.approx(found["list_auc"])
    assert found["ndcg@3"] == pytest.approx(sklearn.ndcg_score([clicked], [scores], k=3))


@given(lists(60, st.floats(0.001, 0.999), unique_by=lambda row: row[0]))
def test_map_and_log_loss_equal_scikit_learns(one):
    scores, clicked = one
    assert measured(scores, clicked)["map"] == pytest.approx(sklearn.average_precision_score(clicked, scores))
    assert log_losses(scores, clicked).mean() == pytest.approx(sklearn.log_loss(clicked, scores))


@settings(max_examples=60)
@given(lists(6))
def test_ties_give_the_mean_over_their_orders(one):
    scores, clicked = one
    orders = [list(o) for o in permutations(range(len(scores))) if (np.diff(scores[list(o)]) <= 0).all()]
    ranks = [np.flatnonzero(clicked[order]) + 1 for order in orders]
    found = measured(scores, clicked)
    assert found["mrr"] == pytest.approx(np.mean([1 / r[0] for r in ranks]))
    assert found["hr@3"] == pytest.approx(np.mean([r[0] <= 3 for r in ranks]))
    assert found["map"] == pytest.approx(np.mean([np.mean((np.arange(len(r)) + 1) / r) for r in ranks]))
    each = reciprocal_ranks(scores, np.ones(len(scores), bool), np.array([0, len(scores)]))
    assert each == pytest.approx(np.mean([1 / (np.argsort(order) + 1) for order in orders], axis=0))


@pytest.mark.parametrize("clicked", [(1, 0, 0), (0, 0, 1)])
def test_equal_scores_do_not_favour_the_first_row(clicked):
    found = measured([7, 7, 7], clicked)
    assert [found[name] for name in ("list_auc", "mrr", "ndcg@3", "hr@1")] == pytest.approx(
        [0.5, 0.611, 0.710, 0.333], abs=5e-4
    )


def test_list_auc_skips_slates_with_one_outcome():
    found = slate_metrics(np.array([2.0, 1] * 3), np.array([0, 0, 1, 1, 1, 0], bool), np.array([0, 2, 4, 6]))
    np.testing.assert_array_equal(found["list_auc"], [np.nan, np.nan, 1])
    np.testing.assert_array_equal(found["mrr"], [np.nan, 1, 1])


def test_mrr_counts_the_first_click_alone():
    assert measured([3, 2, 1], [1, 1, 0])["mrr"] == 1


def test_metrics_from_counts_equal_those_of_the_whole_slate():
    found = rank_metrics(np.array([1]), np.array([2]), np.array([5]), (1, 3))
    expected = measured([5, 3, 3, 3, 1, 0], [0, 0, 1, 0, 0, 0])
    assert {name: values[0] for name, values in found.items()} == pytest.approx(expected)


def test_many_slates_on_several_threads_are_each_measured_once():
    random = np.random.default_rng(0)
    offsets = np.append(0, np.cumsum(random.integers(1, 30, 12_000)))
    scores, clicked = random.integers(9, size=offsets[-1]), random.random(offsets[-1]) < 0.2
    found = slate_metrics(scores, clicked, offsets, (1, 3))
    for i in range(0, 12_000, 97):
        one = measured(scores[offsets[i] : offsets[i + 1]], clicked[offsets[i] : offsets[i + 1]])
        assert {name: values[i] for name, values in found.items()} == pytest.approx(one, nan_ok=True)
