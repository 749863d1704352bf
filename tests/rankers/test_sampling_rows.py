import numpy as np
import polars as pl
import pytest

import wearout
from wearout.rankers.trees.sampling import sample_rows
from wearout.training.model_selector import training_on_all

ROWS = 40_000


def sampled(click_rate, limit, listwise=False):
    """The outcomes of a sample, its rows, and its bias."""
    slate = np.arange(ROWS) // 4
    frame = pl.DataFrame({"user_id": slate % 100, "item_id": np.arange(ROWS) % 50, "timestamp": 1e9 + slate})
    log = wearout.read_log(frame.with_columns(clicked=np.random.default_rng(1).random(ROWS) < click_rate))
    rows, bias = sample_rows(training_on_all(log, 0), log.shown, listwise, limit)
    return log.clicked[rows], rows, bias


@pytest.mark.parametrize(
    ("click_rate", "limit", "clicks", "others"),
    [
        (0.1, ROWS, 4000, 36_000),
        (0.1, 10_000, 4000, 6000),
        (0.3, 10_000, 5000, 5000),
        (0.9, 10_000, 6000, 4000),
    ],
)
def test_the_commoner_outcome_gives_way_and_the_bias_restores_the_click_rate(
    click_rate, limit, clicks, others
):
    clicked, _, bias = sampled(click_rate, limit)
    assert (clicked.sum(), (~clicked).sum()) == pytest.approx((clicks, others), rel=0.05)
    log_odds = np.log(clicked.sum() / (~clicked).sum()) - bias
    assert log_odds == pytest.approx(np.log(click_rate / (1 - click_rate)), abs=0.06)


def test_a_listwise_sample_has_whole_slates_with_both_outcomes():
    clicked, rows, bias = sampled(0.2, 8000, listwise=True)
    assert len(rows) == pytest.approx(8000, rel=0.06) and bias == 0
    assert (np.ptp(rows.reshape(-1, 4) // 4, axis=1) == 0).all()
    assert np.ptp(clicked.reshape(-1, 4).astype(int), axis=1).all()
