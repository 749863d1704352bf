import numpy as np
import pytest

from tests.rankers.neural.logs import clicks, tastes, training
from wearout.io.read import read_log
from wearout.rankers.base import Training
from wearout.rankers.neural.settings import NetworkSettings, SequenceSettings
from wearout.rankers.neural.training.corpus import ROW, Corpus
from wearout.rankers.neural.training.examples import training_examples, validation_examples
from wearout.simulation.feed import simulate


def epoch(log, settings):
    corpus, rng = Corpus.of(Training(log, log.shown, ~log.shown), settings), np.random.default_rng(0)
    examples = training_examples(corpus, settings, trim=False)
    return [examples.sample(step, rng) for step in examples.steps(rng)]


def test_every_click_after_a_users_first_is_an_example_once():
    log = read_log(tastes(users=7))
    samples = epoch(log, NetworkSettings(batch_size=16))
    rows = np.concatenate([sample.windows.event[:, -1] + 1 for sample in samples])
    assert sorted(rows) == sorted(set(range(len(log))) - set(log.user_offsets))
    assert np.array_equal(np.concatenate([sample.item[:, 0] for sample in samples]), log.item.codes[rows])


@pytest.mark.parametrize(("sampler", "share"), [("popularity", 0.75), ("uniform", 0.5)])
def test_training_negatives_follow_the_sampler(sampler, share):
    log = clicks(*[("u", item, second) for second, item in enumerate("xxaaab" * 200)])
    sample = epoch(log, NetworkSettings(sampler=sampler, negatives=160))[0]
    names = log.item.vocabulary.names.to_numpy()[sample.item]
    negatives = names[:, 1:][(names[:, :1] == "x") & sample.counted[:, 1:]]
    assert "x" not in negatives
    assert np.mean(negatives == "a") == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("stride", [None, 2])
def test_whole_sequences_predict_each_click_from_the_newest_one_strictly_before_it(stride):
    seconds = [0, 1, 2, 2, 2, 3, 4, 5, 6, 6, 7, 8, 9]
    log = clicks(*[(user, f"{user}{place}", second) for user in "uv" for place, second in enumerate(seconds)])
    row_of, found = np.argsort(log.item.codes), []
    for sample in epoch(log, SequenceSettings(history_length=4, stride=stride, batch_size=6)):
        found += zip(row_of[sample.item[:, 0]], sample.windows.event.ravel()[sample.source], strict=True)
    newest_before = [place - 1 for place in map(seconds.index, seconds)]
    assert sorted(found) == [
        (first + row, first + newest_before[row]) for first in (0, 13) for row in range(1, 13)
    ]


def test_a_shared_negative_does_not_count_against_itself():
    sample = epoch(read_log(tastes(users=7)), SequenceSettings(shared_negatives=30))[0]
    assert sample.item.shape[1] == 1
    assert np.array_equal(sample.counted[:, 1:], sample.item != sample.shared)


def test_each_impression_appears_once_among_others_of_its_slate():
    log, found = simulate(rows=2000, list_length=7, click_rate=0.3).log, []
    for sample in epoch(log, NetworkSettings(batch_size=50)):
        assert sample.item.shape[1] == 5
        for line, column in zip(*np.nonzero(sample.counted), strict=True):
            found.append(
                (
                    sample.user[line],
                    sample.windows.event[line, -1],
                    sample.item[line, column],
                    sample.clicked[line, column],
                )
            )
    first = np.repeat(log.slate_offsets()[:-1], 7)
    before = np.where(np.isin(first, log.user_offsets), -1, first - 1)
    assert sorted(found) == sorted(zip(log.user.codes, before, log.item.codes, log.clicked, strict=True))


def test_items_met_only_in_validation_stay_unknown():
    log = clicks(*[("u", item, second) for second, item in enumerate("abababababz")])
    corpus = Corpus.of(training(log), NetworkSettings())
    assert (corpus.item_row[corpus.item] == 0).tolist() == [False] * 10 + [True]


def test_a_large_validation_set_is_cut_down_user_by_user():
    log, settings = read_log(tastes()), NetworkSettings(validation_examples=30)
    targets = validation_examples(Corpus.of(training(log), settings), settings, trim=False).targets
    assert len(targets) == 30
    assert len(set(log.user.codes[targets[:, ROW]])) == 10
