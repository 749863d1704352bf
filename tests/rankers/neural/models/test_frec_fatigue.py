"""What goes wrong in FRec's published code must go right here, in evaluation mode."""

import numpy as np
import pytest

from benchmarks.frec_fatigue import FEED, contrast, scores_by_repeats
from tests.rankers.neural.logs import fit, fitted_on_tastes, training
from wearout.simulation.feed import simulate

SETTINGS = {"window": 30, "history_length": 30, "epochs": 3, "batch_size": 128, "learning_rate": 0.005}


@pytest.fixture(scope="module")
def fitted():
    logs = {
        flag: simulate(rows=50_000, fatigue=flag, **FEED | {"item_strength": 0.8}).log
        for flag in (True, False)
    }

    return {flag: (fit(log, **SETTINGS), training(log)) for flag, log in logs.items()}


@pytest.mark.parametrize("kind", ["clicks", "impressions"])
def test_augmentation_raises_fatigue_and_the_penalty_still_varies(kind, fitted):
    log, ranker = fitted_on_tastes()
    found = contrast(ranker, training(log)) if kind == "clicks" else contrast(*fitted[True])
    assert found.rising >= 0.95
    assert found.spread > 0.05


def test_the_score_falls_with_each_repeat_and_far_less_where_users_do_not_tire(fitted):
    tiring, tireless = (scores_by_repeats(*fitted[flag], cases=100) for flag in (True, False))
    # The fall flattens out, and by the fifth repeat it is no larger than the noise of a single fit.
    rows = fitted[True][1]
    others = [scores_by_repeats(fit(rows.log, seed, **SETTINGS), rows, cases=100) for seed in (1, 2)]
    assert (np.diff(np.mean([tiring, *others], axis=0)) < 0).all()
    assert tiring[0] - tiring[-1] > max(0.3, 2 * abs(tireless[0] - tireless[-1]))
