import polars as pl
import pytest

import wearout
from wearout.rankers.base import Settings
from wearout.rankers.rules.simple import Ctr
from wearout.rankers.trees import fusion
from wearout.training.model_selector import training_on_all


@pytest.fixture
def training():
    rows = pl.DataFrame({"timestamp": range(1_700_000_000, 1_700_000_010), "clicked": [0] * 9 + [1]})
    return training_on_all(wearout.read_log(rows.with_columns(user_id=1, item_id=1)), 0)


def test_a_rule_is_refitted_on_the_newest_rows_too(training):
    ranker = Ctr.fit(training, Settings())
    assert (ranker.mean, ranker.refit(training).mean) == (0, 0.1)


def test_fusions_network_is_given_the_deadline(training, monkeypatch):
    def fit_network(network_training, settings):
        raise TimeoutError(network_training.deadline)

    monkeypatch.setattr(fusion.Frec, "fit", fit_network)
    with pytest.raises(TimeoutError, match="123"):
        fusion.FusionRanker.fit(training.sharing(deadline=123), fusion.FusionSettings())
