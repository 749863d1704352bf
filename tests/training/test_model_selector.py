import logging

import numpy as np
import polars as pl
import pytest

import wearout
from wearout.evaluation.protocol import Protocol
from wearout.rankers.registry import RANKERS
from wearout.rankers.trees.far_plus import FarPlus
from wearout.training.model_selector import Auto, ModelSelector, ModelSpec, recipes, training_on_all


def lists_of_five(clicked, rows=40_000):
    """Five items, always in one order but for one list in five."""
    random, visit = np.random.default_rng(0), np.arange(rows) // 5
    slots = np.tile(np.arange(5), (rows // 5, 1))
    item = np.where(random.random((rows // 5, 1)) < 0.2, random.permuted(slots, axis=1), slots).ravel()
    frame = pl.DataFrame({"user_id": visit // 2, "item_id": item, "timestamp": 1_700_000_000 + 9 * visit})
    return frame.with_columns(
        position=slots.ravel(), clicked=random.random(rows) < clicked(item, slots.ravel())
    )


def test_auto_keeps_ctr_where_nothing_beats_it():
    assert wearout.train(lists_of_five(lambda item, slot: 0.4 / (1 + item))).name == "ctr"


def test_auto_sees_through_position_bias():
    """The top item has the best raw rate and is the worst, so both ranker and judge must debias."""
    log = lists_of_five(lambda item, slot: (0.3 + 0.15 * item) / (1 + slot))
    model = wearout.train(log)
    assert model.name == "far-plus"
    ranked = model.rank(log.tail(5), log).sort("rank")["item_id"].to_list()
    assert ranked[-1] == 0
    results = wearout.compare(log, "ctr,far-plus").models
    assert results["far-plus"].metrics["debiased_rr"] > results["ctr"].metrics["debiased_rr"]


@pytest.mark.parametrize("tried", [False, True])
def test_auto_tries_fusion_only_if_far_plus_leads(tried, monkeypatch):
    log = lists_of_five(lambda item, slot: (0.3 + 0.15 * item) / (1 + slot), 20_000)
    fitter = ModelSelector(training_on_all(wearout.read_log(log), 0), Protocol())
    ctr, far_plus = recipes(["ctr", "far-plus"], fitter.training.log, {"trees": 10}).values()
    fusion = ModelSpec("fusion", far_plus.settings)
    monkeypatch.setitem(RANKERS, "fusion", RANKERS["far-plus"])  # A stand-in that needs no network.
    if not tried:
        monkeypatch.setattr(FarPlus, "score", lambda self, batch: fitter.fit(ctr).ranker.score(batch))
    fitter.choose(Auto((ctr, far_plus, fusion)))
    assert fitter.has_fitted(fusion) == tried


def test_with_no_time_auto_saves_its_first_candidate_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "wearout"):
        model = wearout.train(lists_of_five(lambda item, slot: 0.2, 1000), time_budget=1e-9)
    assert model.name == "ctr"
    assert "No time is left to try far-plus" in caplog.text


def test_a_setting_goes_to_every_model_that_has_it_unless_one_is_named():
    log = wearout.read_log(lists_of_five(lambda item, slot: 0.2, 100))
    found = recipes(["ctr", "far", "far-plus"], log, {"far.trees": "3", "trees": "7", "retention_days": 2})
    assert [found[name].settings.trees for name in ("far", "far-plus")] == [3, 7]
    assert {recipe.settings.retention_days for recipe in found.values()} == {2}
    with pytest.raises(wearout.InputError, match="is for 'frec'"):
        recipes(["far"], log, {"frec.epochs": 1})
