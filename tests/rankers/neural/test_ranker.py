from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import torch

from tests.rankers.neural.logs import SMALL, START, fit, fitted_on_tastes, tastes, training
from wearout.data.labels import keys_of
from wearout.errors import InputError
from wearout.features.batch import Batch
from wearout.io.read import read_candidates, read_log
from wearout.rankers.bundle import load_ranker, save_ranker
from wearout.rankers.neural.models.frec import FrecNetwork
from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings
from wearout.rankers.neural.training.corpus import ROW, Corpus
from wearout.rankers.neural.training.examples import ClickExamples
from wearout.rankers.neural.training.trainer import Trainer
from wearout.simulation.feed import simulate


@pytest.fixture(scope="module")
def feed():
    simulated = simulate(rows=3000, sessions=3, catalogue=30, list_length=4, click_rate=0.25)
    return simulated.frame, simulated.log, fit(simulated.log, retention_days=3)


def asking(history, user, items, seconds, categories=0):
    frame = pl.DataFrame(
        {"user_id": user, "item_id": items, "timestamp": START + seconds, "category": categories}
    )
    candidates = read_candidates(frame)[0]
    return Batch.between(history, candidates), np.argsort(candidates.source_row)


def scores(ranker, *question):
    batch, order = asking(*question)
    return ranker.score(batch)[order]


def pytorch_scores(ranker, log):
    """Of each training row, by the plain network and the trainer's own inputs."""
    corpus, rng = Corpus.of(training(log), ranker.settings), np.random.default_rng(0)
    trainer = Trainer(FrecNetwork, ranker.settings, corpus, 0, torch.device("cpu"))
    trainer.network.load_state_dict({name: torch.tensor(array) for name, array in ranker.weights.items()})
    sample = ClickExamples(corpus, corpus.train, ranker.settings, False).sample(
        np.arange(len(corpus.train)), rng
    )
    step, network = trainer.tensors(sample, rng, 0), trainer.network.eval()
    with torch.no_grad():
        return corpus.train[:, ROW], (network(step.history, step.candidates)[:, 0] + network.offset).numpy()


@pytest.mark.parametrize("kind", ["clicks", "impressions", "ablations"])
def test_a_saved_network_scores_within_1e_4_of_pytorch(kind, feed, tmp_path):
    log, ranker = fitted_on_tastes() if kind == "clicks" else feed[1:]
    if kind == "ablations":
        ranker = fit(log, fusion=False, fatigue_gates=False, cross=False, alpha=0, history="clicks", epochs=1)
    save_ranker(ranker, tmp_path / "model")
    loaded = load_ranker(tmp_path / "model")
    rows, expected = pytorch_scores(ranker, log)
    assert loaded.uncorrected_score(Batch.of(log, rows)) == pytest.approx(expected, abs=1e-4)
    assert np.array_equal(loaded.score(Batch.of(log)), ranker.score(Batch.of(log)))


def test_a_long_request_scores_like_its_candidates_alone_on_any_thread():
    log, ranker = fitted_on_tastes()
    items = [*range(60), *range(1000, 1540)]
    together = scores(ranker, log, 5, items, 99_999)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda item: scores(ranker, log, 5, [item], 99_999)[0], items[::40]))
    assert alone == pytest.approx(together[::40], abs=1e-5)


def test_unseen_items_fall_back_on_their_category_even_with_no_history():
    log, ranker = fitted_on_tastes()
    for history in (log, log.take(slice(0, 0))):
        a, b, c, d = scores(ranker, history, 999, [1000, 1001, 1002, 1003], 0, [0, 0, 1, 77])
        assert a == b != c
        assert np.isfinite(d)
    assert ranker.score(Batch.of(log.take(slice(0, 0)))).shape == (0,)


def test_a_known_item_without_a_category_keeps_the_one_it_was_trained_with():
    log, ranker = fitted_on_tastes()
    assert scores(ranker, log, 5, [7, 7], 99_999, [1, None]) == pytest.approx(
        [scores(ranker, log, 5, [7], 99_999, 1)[0]] * 2, abs=1e-5
    )


def test_two_unseen_items_of_one_category_keep_separate_fatigue(feed):
    shown = {
        "user_id": "u",
        "item_id": "new",
        "timestamp": START + np.arange(3),
        "clicked": 0,
        "category": "x",
    }
    batch, order = asking(read_log(pl.DataFrame(shown)), "u", ["new", "newer"], 60, "x")
    repeated, fresh = feed[2].explain(batch)["fatigue"][order]
    assert repeated > fresh


def test_an_impression_model_forgets_past_its_retention_and_a_click_model_does_not(feed):
    shown = pl.DataFrame({"user_id": 1, "item_id": [1, 2], "timestamp": START, "clicked": 1, "category": 0})
    for ranker, forgets in ((feed[2], True), (fitted_on_tastes()[1], False)):
        soon, late, stranger = (
            scores(ranker, read_log(shown), user, [1], days * 86_400)[0]
            for user, days in ((1, 2), (1, 99), (2, 2))
        )
        assert soon != stranger
        assert late == (stranger if forgets else soon)
        assert (ranker.memory is None) == ranker.clicks_only != forgets


def test_the_popularity_correction_is_the_log_sampling_rate_unless_switched_off():
    log, ranker = fitted_on_tastes()
    batch = Batch.of(log)
    targets = log.item.codes[Corpus.of(training(log), ranker.settings).train[:, ROW]]
    expected = np.log(np.bincount(targets) / len(targets))[log.item.codes]
    assert ranker.score(batch) - ranker.uncorrected_score(batch) == pytest.approx(expected)
    small = log.take(slice(0, 100))
    plain = fit(small, popularity_correction=False, epochs=1)
    assert np.array_equal(plain.score(Batch.of(small)), plain.uncorrected_score(Batch.of(small)))


def test_explain_gives_fatigue_and_interest_weights_that_sum_to_one(feed):
    explained = feed[2].explain(Batch.of(feed[1]))
    assert list(explained) == ["fatigue", *(f"interest_weight_{k}" for k in (1, 2, 3, 4))]
    assert sum(explained.values()) - explained["fatigue"] == pytest.approx(1, abs=1e-5)


def test_scores_on_an_impression_log_are_log_odds_of_a_click(feed):
    _, log, ranker = feed
    assert ranker.click_probability(ranker.score(Batch.of(log))).mean() == pytest.approx(
        log.clicked.mean(), abs=0.04
    )


def test_a_refit_keeps_what_was_learned_and_adds_the_newest_items():
    _, ranker = fitted_on_tastes()
    newest = pl.DataFrame({"user_id": 0, "item_id": [1000], "timestamp": START + 10**6, "category": 5})
    grown = read_log(pl.concat([tastes(), newest], how="vertical_relaxed"))
    refitted = ranker.refit(training(grown))
    assert keys_of(["1000"])[0] in refitted.tables.item_keys
    assert len(refitted.epochs) == 1
    assert refitted.epochs[0].loss < ranker.epochs[0].loss - 0.5
    assert refitted.settings == ranker.settings


@pytest.mark.parametrize(("users", "epochs", "least"), [(30, 2, 0.75), (8, 3, 0.6)])
def test_a_short_fit_on_a_tiny_log_learns_that_its_users_come_back_to_items(users, epochs, least):
    random, user = np.random.default_rng(0), np.repeat(np.arange(users), 20)
    item = 3 * user + random.integers(3, size=len(user))
    time = START + np.tile(np.arange(20), users) * 600 + user
    log = read_log(pl.DataFrame({"user_id": user, "item_id": item, "timestamp": time}))
    assert Frec.fit(training(log), FrecSettings(epochs=epochs)).epochs[-1].validation > least


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("wearout.errors.find_spec", lambda name: None if name == "torch" else name)
    with pytest.raises(InputError, match="'neural' extra"):
        Frec.fit(training(read_log(tastes(users=2))), FrecSettings(**SMALL))
