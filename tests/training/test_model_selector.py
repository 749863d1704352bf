import numpy as np
import polars as pl
import pytest

import wearout
from wearout.training.specs import model_specs


def slates_of_five(clicked, rows=40_000):
    """Five items, always in one order but for one slate in five."""
    random, visit = np.random.default_rng(0), np.arange(rows) // 5
    slots = np.tile(np.arange(5), (rows // 5, 1))
    item = np.where(random.random((rows // 5, 1)) < 0.2, random.permuted(slots, axis=1), slots).ravel()
    frame = pl.DataFrame({"user_id": visit // 2, "item_id": item, "timestamp": 1_700_000_000 + 9 * visit})
    return frame.with_columns(
        position=slots.ravel(), clicked=random.random(rows) < clicked(item, slots.ravel())
    )


def test_auto_keeps_ctr_where_nothing_beats_it():
    assert wearout.train(slates_of_five(lambda item, slot: 0.4 / (1 + item))).name == "ctr"


def test_auto_sees_through_position_bias():
    """The top item has the best raw rate and is the worst, so fitting and choosing must both debias."""
    log = slates_of_five(lambda item, slot: (0.3 + 0.15 * item) / (1 + slot))
    model = wearout.train(log)
    assert model.name == "far-plus"
    ranked = model.rank(log.tail(5), log).sort("rank")["item_id"].to_list()
    assert ranked[-1] == 0
    results = wearout.compare(log, "ctr,far-plus").models
    assert results["far-plus"].metrics["debiased_rr"] > results["ctr"].metrics["debiased_rr"]


def test_autos_candidates_do_not_depend_on_the_extras_or_the_logs_size():
    log = wearout.read_log(slates_of_five(lambda item, slot: 0.2, 200_000))
    auto = model_specs(["auto"], log, {})["auto"]
    assert [spec.name for spec in auto.candidates] == ["ctr", "far-plus"]
    assert auto.time_budget is None


def test_auto_also_tries_productions_score_and_any_ranker_that_a_setting_names():
    log = wearout.read_log(slates_of_five(lambda item, slot: 0.2, 100).with_columns(base_score=1.0))
    auto = model_specs(["auto"], log, {"far.trees": 3, "cooldown_minutes": 5})["auto"]
    assert [spec.name for spec in auto.candidates] == ["upstream", "ctr", "cap", "far", "far-plus"]


@pytest.mark.parametrize(("settings", "epochs"), [({}, 3), ({"epochs": 9}, 9), ({"time_budget": 60}, 20)])
def test_autos_network_has_a_budget_of_examples_unless_the_user_sets_a_limit(monkeypatch, settings, epochs):
    pytest.importorskip("torch")
    monkeypatch.setattr("wearout.training.specs.AUTO_EXAMPLES", 250)
    log = wearout.read_log(slates_of_five(lambda item, slot: 0.2, 100).drop("clicked", "position"))
    assert model_specs(["auto"], log, settings)["auto"].candidates[-1].settings.epochs == epochs


def test_a_time_budget_that_cuts_the_choice_short_is_recorded_in_the_model(caplog, tmp_path):
    wearout.train(slates_of_five(lambda item, slot: 0.2, 1000), time_budget=1e-9).save(tmp_path / "model")
    note = "no time to try far-plus"
    assert wearout.load(tmp_path / "model").name == "ctr"
    assert note in caplog.text and note in (tmp_path / "model/manifest.json").read_text()


def test_run_records_a_time_budget_in_every_output_only_if_it_cut_something_short(tmp_path):
    log = slates_of_five(lambda item, slot: 0.2, 1000)
    for seconds, is_cut in ((1e-9, True), (1e6, False)):
        out = tmp_path / str(is_cut)
        wearout.run(log, {"time_budget": seconds, "trees": 2}).save(out)
        for name in ("results.json", "report.html", "model/manifest.json"):
            assert ("The time budget" in (out / name).read_text(encoding="utf-8")) == is_cut


def test_a_model_knows_the_time_of_its_newest_training_event():
    log = wearout.read_log(slates_of_five(lambda item, slot: 0.2, 1000))
    for name in ("ctr", "auto"):
        assert wearout.train(log, name).ranker.trained_until == log.time.max()


def test_a_setting_goes_to_every_model_that_has_it_unless_one_is_named():
    log = wearout.read_log(slates_of_five(lambda item, slot: 0.2, 100))
    found = model_specs(
        ["ctr", "far", "far-plus"], log, {"far.trees": "3", "trees": "7", "retention_days": 2}
    )
    assert [found[name].settings.trees for name in ("far", "far-plus")] == [3, 7]
    assert {spec.settings.retention_days for spec in found.values()} == {2}
    with pytest.raises(wearout.InputError, match="is for 'frec'"):
        model_specs(["far"], log, {"frec.epochs": 1})
