import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.evaluation.logs_and_rankers import TINY, clicks, feed, fits  # noqa: F401
from wearout.api.compare import compare
from wearout.api.tune import tune
from wearout.errors import InputError

# ruff: noqa: F811

pytest.importorskip("optuna")


def trials(*arguments, **options):
    return tune(*arguments, **options).trials().drop("seconds")


def test_flipping_every_test_label_changes_no_trial():
    log = feed().drop("click_time", "dwell")
    tested = pl.col("timestamp") >= compare(log, "ctr").scores()["timestamp"].min()
    flipped = log.with_columns(clicked=pl.when(tested).then(1 - pl.col("clicked")).otherwise("clicked"))
    assert (flipped["clicked"] != log["clicked"]).mean() == pytest.approx(0.2, abs=0.01)
    found = trials(log, "far", {"trees": 5}, trials=13)
    assert found["mrr"].n_unique() > 5
    assert_frame_equal(found, trials(flipped, "far", {"trees": 5}, trials=13))


def test_the_search_finds_a_planted_best_and_starts_from_the_defaults(fits):
    log = feed(rows=40_000)
    tuned = tune(log, "noisy", {"noise": 20}, vary={"noise": "0.001..50"}, trials=14)
    found = tuned.searches["noisy"]
    assert found.trials[0].settings == {"noise": 20} and tuned.settings["noisy.noise"] < 2
    assert found.best.value == max(trial.value for trial in found.trials) > found.trials[0].value


def test_the_seed_decides_the_trials(fits):
    first, second = (trials(feed(), "noisy", trials=3, seed=seed)["noise"] for seed in (0, 1))
    assert (first != second).to_list() == [False, True, True]


def test_each_model_gets_the_same_budget_and_given_settings_are_held():
    tuned = tune(feed(), "ctr,cap,discount,far-plus", {"trees": 3, "leaves": 5}, trials=2)
    assert tuned.trials()["model"].value_counts()["count"].to_list() == [2] * 4
    assert not tuned.trials()["error"].count()
    assert tuned.settings["far-plus.leaves"] == 5 and "leaves" not in tuned.searches["far-plus"].ranges


def test_a_network_is_tuned_and_settings_that_do_not_fit_together_cost_no_trial():
    pytest.importorskip("torch")
    found = trials(clicks(), "frec", TINY, vary={"width": [8, 12], "category_width": [4, 10, 11]}, trials=3)
    assert found["mrr"].count() == 3 and (found["category_width"] < found["width"]).all()


def test_a_failed_trial_is_recorded_and_the_search_goes_on(fits):
    found = trials(feed(), "noisy", vary={"fail_at_seed": [0, 5]}, trials=12)
    failed = found.filter(pl.col("fail_at_seed") == 0)
    assert 0 < len(failed) == found["error"].count() == found["mrr"].null_count()


def test_a_search_whose_first_trials_all_fail_stops(fits):
    with pytest.raises(MemoryError):
        tune(feed(), "noisy", {"fail_at_seed": 0})
    assert len(fits) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trials": 0}, "--trials"),
        ({"fractions": (8, 0, 2)}, "nothing to tune on"),
        ({"vary": {"far.leaves": "2..9"}}, "not a setting of any model"),
        ({"settings": {"noise": 1}}, "is held"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_any_fit(fits, options, words):
    with pytest.raises(InputError, match=words):
        tune(feed(), "noisy", **options)
    assert not fits
