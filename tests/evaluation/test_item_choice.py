import numpy as np
import polars as pl
import pytest

import wearout
from wearout.features import sweep
from wearout.rankers.rules.simple import Ctr


class OwnClickRate(Ctr):
    """Knows nothing but the user's earlier click rate, times `mean`."""

    def score(self, batch):
        views, clicks = sweep.user_exposure(batch)[:, :2].T.astype(float)
        return self.mean * (clicks + 1) / (views + 5)

    def click_probability(self, scores):
        return None


def daily_messages(item_effect):
    """Users who differ widely, and get one of ten messages at random each day."""
    random = np.random.default_rng(0)
    day, user = np.divmod(np.arange(16_000), 400)
    item = random.integers(10, size=len(day))
    chance = random.beta(1, 2, 400)[user] * (1 - item_effect * (item % 2))
    columns = {"user_id": user, "item_id": item, "timestamp": 1_700_000_000 + 86_400 * day + user}
    return pl.DataFrame(columns).with_columns(clicked=random.random(len(day)) < chance)


@pytest.mark.parametrize("sign", [1, -1])
def test_knowing_only_the_user_earns_nothing(sign):
    model = wearout.Model(OwnClickRate(Ctr.settings_type(), sign))
    found = wearout.compare(daily_messages(0), {"user": model}).results
    metrics = found.models["user"].metrics
    assert (found.headline, metrics["item_auc"]) == ("item_auc", 0.5)
    assert abs(metrics["auc"] - 0.5) > 0.2 and abs(metrics["gauc"] - 0.5) > 0.1
    assert not found.beats_baseline and np.isnan(found.expected_change.value)


def test_a_better_choice_of_item_earns_and_whom_to_send_to_is_reported_apart():
    found = wearout.compare(daily_messages(0.7), "far-plus", baseline="popular").results
    whom = found.surfaces["all"].targeting
    assert found.models["far-plus"].intervals["item_auc"][0] > 0.6
    assert whom.auc.low > whom.user_rate_auc.value > 0.65
    assert whom.over_predicted.value == pytest.approx(1, abs=0.1)
    for each in whom.calibration:
        assert each.observed == pytest.approx(each.predicted, abs=0.06)


def test_frecs_table_leads_with_item_auc():
    found = wearout.compare(daily_messages(0.7), "ctr,popular", paper="frec").results
    table = found.tables[0]
    assert table.header == ("Model", "Item AUC", "AUC", "GAUC")
    assert table.rows[0][1].startswith(f"{found.models['ctr'].metrics['item_auc']:.4f}")
