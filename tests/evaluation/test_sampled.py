import numpy as np
import polars as pl
import pytest

from tests.rankers.neural.logs import fitted_on_tastes, tastes, training
from tests.rankers.neural.means import fitted_means
from wearout.api.model import Model
from wearout.evaluation.sampled import catalogue_ranks, sampled_items, sampled_scores
from wearout.io.read import read_log
from wearout.rankers.base import Settings
from wearout.rankers.rules.simple import Popular

ROWS = np.array([3, 4, 19, 25, 700, 2399])


def fitted(name):
    if name == "popular":
        log = read_log(tastes())
        return log, Popular.fit(training(log), Settings())
    return fitted_on_tastes() if name == "frec" else fitted_means()


def ranked(ranker, log, codes):
    """What `rank` gives for item codes [ROWS, n], each at its row's time."""
    rows = np.repeat(ROWS, codes.shape[1])
    asked = pl.DataFrame(
        {
            "user_id": log.user[rows].decode(),
            "item_id": log.item.vocabulary.values.gather(codes.ravel()),
            "timestamp": pl.Series(log.time[rows]).cast(pl.Datetime("us")),
        }
    )
    return Model(ranker).rank(asked, history=log)["score"].to_numpy().reshape(codes.shape)


@pytest.mark.parametrize("name", ["popular", "frec"])
def test_sampled_scores_are_those_of_rank_with_the_positive_first(name):
    log, ranker = fitted(name)
    items = sampled_items(log, ROWS, 9, "uniform", 0)
    assert np.array_equal(items[:, 0], log.item.codes[ROWS])
    assert sampled_scores(ranker, log, ROWS, 9, "uniform", 0) == pytest.approx(
        ranked(ranker, log, items), abs=1e-5
    )


@pytest.mark.parametrize("sampler", ["popularity", "unseen-popularity"])
def test_the_popularity_correction_is_left_out_against_popular_negatives(sampler):
    log, ranker = fitted("frec")
    items = sampled_items(log, ROWS, 9, sampler, 0)
    expected = ranked(ranker, log, items) - ranker.tables.log_rate[items + 1]
    assert sampled_scores(ranker, log, ROWS, 9, sampler, 0) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("unseen", [False, True])
@pytest.mark.parametrize("name", ["popular", "frec", "means"])
def test_catalogue_ranks_count_the_other_items_above_and_level(name, unseen):
    log, ranker = fitted(name)
    everything = np.arange(len(log.item.vocabulary))
    expected = []
    for row, scores in zip(ROWS, ranked(ranker, log, np.tile(everything, (len(ROWS), 1))), strict=True):
        earlier = (log.user.codes == log.user.codes[row]) & (log.time < log.time[row]) & unseen
        own, others = (
            scores[log.item.codes[row]],
            np.delete(scores, [log.item.codes[row], *log.item.codes[earlier]]),
        )
        expected.append([np.sum(others > own), np.sum(others == own), len(others)])
    assert np.column_stack(catalogue_ranks(ranker, log, ROWS, unseen=unseen)).tolist() == expected


def test_training_on_whole_sequences_learns_the_planted_taste():
    assert fitted_means()[1].epochs[-1].validation > 0.87
