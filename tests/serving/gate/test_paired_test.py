"""The paired test, on simulated feeds whose true click probabilities are known."""

import numpy as np
import polars as pl
import pytest

import wearout
from wearout.metrics.intervals import Estimate
from wearout.rankers.base import Ranker, Settings
from wearout.serving.gate.paired_test import PairedTest, paired_test

COLUMNS = ["user_id", "item_id", "timestamp", "impression_id", "position", "clicked"]
SCORES = ["truth", "noisy_truth", "noise", "slot", "user_rate", "memorised"]


class Reads(Ranker):
    """Scores each row by one of its columns."""

    name = "reads"
    fit = save = load = None

    def __init__(self, column, trained_until=0):
        super().__init__(Settings(), frozenset({column}))
        self.column, self.trained_until = column, trained_until

    feature_kinds = property(lambda self: {self.column: "number"})

    def score(self, batch):
        return np.nan_to_num(batch.candidates.features[self.column].astype(np.float64))


def feed(**settings):
    frame = wearout.simulate(rows=20_000, click_rate=0.15, seed=3, **settings).frame
    noise, truth = pl.Series(np.random.default_rng(0).normal(size=len(frame))), pl.col("true_position_free")
    is_old = pl.col("timestamp") <= pl.col("timestamp").median()
    frame = frame.select(
        *COLUMNS,
        truth=truth,
        noisy_truth=truth * (1 + noise / 20),
        noise=noise,
        slot=-pl.col("position"),
        user_rate=truth.mean().over("user_id"),
        memorised=pl.when(is_old).then(truth + pl.col("clicked")).otherwise(truth),
    )
    return wearout.read_log(frame, features=SCORES)


@pytest.fixture(scope="module")
def slates():
    return feed()


@pytest.mark.parametrize("length", [1, 10])
def test_a_random_order_is_clearly_worse_and_a_slightly_noisier_model_is_not(length):
    log = feed(list_length=length)
    assert paired_test(Reads("truth"), Reads("noise"), log).is_clearly_worse
    assert not paired_test(Reads("truth"), Reads("noisy_truth"), log).is_clearly_worse
    assert not paired_test(Reads("noise"), Reads("truth"), log).is_clearly_worse


def test_guessing_the_position_earns_nothing():
    log = feed(ranker="random", position_bias=1)  # Weights are clipped at 20, which this stays under.
    assert not paired_test(Reads("slot"), Reads("noise"), log).is_clearly_worse
    assert paired_test(Reads("truth"), Reads("slot"), log).is_clearly_worse


def test_knowing_only_the_user_does_not_pass_on_slates_of_one():
    assert paired_test(Reads("truth"), Reads("user_rate"), feed(list_length=1)).is_clearly_worse


def test_a_served_model_gets_no_credit_for_events_that_it_memorised(slates):
    middle = int(np.median(slates.time))
    test = paired_test(Reads("memorised", middle), Reads("truth", middle), slates)
    assert test.is_out_of_sample and test.loss.value == 0


@pytest.mark.parametrize(
    ("served", "new", "is_worse"),
    [(0.83, 0.75, True), (0.72, 0.58, True), (0.83, 0.8, False), (0.6, 0.56, False)],
)
def test_on_training_data_only_a_small_loss_is_put_down_to_overfitting(served, new, is_worse):
    loss = Estimate(served - new, served - new - 0.01, served - new + 0.01)
    assert PairedTest(2000, served, loss, is_out_of_sample=False).is_clearly_worse == is_worse


@pytest.mark.parametrize(
    ("clicks", "is_out_of_sample", "is_worse"), [(800, True, True), (800, False, False), (8000, False, True)]
)
def test_a_strong_model_gets_an_allowance_only_where_it_may_overfit(clicks, is_out_of_sample, is_worse):
    test = PairedTest(clicks, 0.8, Estimate(0.035, 0.025, 0.045), is_out_of_sample)
    assert test.is_clearly_worse == is_worse


def test_models_that_do_not_say_how_far_they_were_trained_are_tested_on_all_events(slates):
    test = paired_test(Reads("truth", None), Reads("noise", None), slates)
    assert test.is_clearly_worse and not test.is_out_of_sample


def test_too_few_clicks_or_an_input_that_the_events_lack_give_no_verdict(slates):
    few = slates.take(np.cumsum(slates.clicked) < 30)
    assert paired_test(Reads("truth"), Reads("noise"), few) is None
    assert paired_test(Reads("truth"), Reads("noise"), slates.take(slice(0))) is None
    assert paired_test(Reads("truth"), Reads("unrecorded"), slates) is None
    assert not paired_test(Reads("unrecorded"), Reads("truth"), slates).is_clearly_worse


def test_on_a_log_of_clicks_alone_the_clicks_are_ranked_against_random_items():
    frame = wearout.simulate(rows=20_000, click_rate=0.15).frame
    clicks = wearout.read_log(frame.filter(pl.col("clicked") == 1).select(COLUMNS[:3]))
    popular, arbitrary = wearout.train(clicks, "popular").ranker, wearout.train(clicks, "popular").ranker
    assert not paired_test(popular, arbitrary, clicks).is_clearly_worse
    arbitrary.score = lambda batch: np.random.default_rng(0).random(len(batch))
    assert paired_test(popular, arbitrary, clicks).is_clearly_worse
