import numpy as np
import pytest

from wearout.evaluation.selection_metric import SelectionMetric

LISTS = np.array([0, 2, 4, 7, 8])
CLICKS = np.array([0.0, 1, 0, 1, 0, 0, 1, 1])


def selection_metric(*scores):
    return SelectionMetric.of(np.array(scores, float), LISTS, LISTS, CLICKS)


def test_it_ignores_the_scale_and_the_level_of_a_slate_but_not_how_sure_the_ranker_is():
    scores = np.array([1, 6, 3, 4, 2, 2, 2, 9])
    leads = selection_metric(*scores).leads
    np.testing.assert_array_equal(leads, selection_metric(*np.exp(scores)).leads)
    assert leads[1] > leads[3] > 0 and not leads[4:].any()
    assert leads[0] == pytest.approx(-leads[1]) and leads.std() == pytest.approx(1)
    assert selection_metric(*[0.3] * 8).value == 0


def test_only_slates_in_another_order_make_a_difference_and_a_tie_is_another_order():
    sure, unsure = selection_metric(1, 9, 3, 4, 5, 5, 7, 0), selection_metric(1, 2, 4, 3, 5, 5, 5, 9)
    np.testing.assert_array_equal(np.sign((sure - unsure).total), [0, 1, 1, 0])
    np.testing.assert_array_equal((sure - unsure).total, -(unsure - sure).total)
