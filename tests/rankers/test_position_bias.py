import numpy as np
import pytest

import wearout
from tests.evaluation.production.test_forecast import SLOPES, known_log, noisy
from wearout.data.labels import keys_of
from wearout.rankers.position_bias import PositionBias
from wearout.training.model_selector import training_on_all


def test_each_surface_gets_its_own_slope_though_the_best_items_come_first():
    log = wearout.read_log(known_log(noisy, 20_000))
    bias = PositionBias.fit(training_on_all(log, 0))
    slopes = {key: curve.slope for key, curve in bias.curves.items()}
    assert slopes == pytest.approx(
        dict(zip(keys_of(SLOPES).tolist(), SLOPES.values(), strict=True)), abs=0.06
    )
    assert bias.at(log, np.arange(len(log))).mean() == pytest.approx(1, abs=0.01)
