import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from tests.rankers.neural.logs import SMALL, START, clicks, fit, fitted_on_tastes, tastes, training
from wearout.errors import InputError
from wearout.io.read import read_log
from wearout.rankers.base import Training
from wearout.rankers.neural.kernels.network import FusedFrec
from wearout.rankers.neural.network import Network, Sizes
from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings
from wearout.rankers.neural.training import optimizer, trainer
from wearout.rankers.neural.training.checkpoint import Checkpoint
from wearout.rankers.neural.training.corpus import Corpus
from wearout.rankers.neural.training.trainer import Trainer, ranking_loss
from wearout.simulation.feed import simulate


@pytest.fixture(scope="module")
def log():
    return read_log(tastes(users=24))


@pytest.fixture(autouse=True)
def no_export(monkeypatch, request):
    """Most of these tests look only at weights, and exporting would take most of their time."""
    if "learns" not in request.node.name:
        monkeypatch.setattr(trainer, "export", lambda network: {})


def same_weights(a, b):
    return all(np.array_equal(a.weights[name], b.weights[name]) for name in a.weights)


def test_it_learns_a_planted_taste():
    _, ranker = fitted_on_tastes()
    assert max(epoch.validation for epoch in ranker.epochs) > 0.87  # A sixth of the negatives are as good.


def test_knowing_the_user_does_not_lower_the_validation_score_where_slates_hold_one_item():
    rng, user = np.random.default_rng(0), np.repeat(np.arange(300), 20)
    columns = {"user_id": user, "item_id": rng.integers(50, size=len(user))}
    columns |= {"timestamp": START + 60 * np.tile(np.arange(20), 300)}
    log = read_log(pl.DataFrame(columns | {"clicked": rng.random(len(user)) < rng.random(300)[user]}))

    class RunningClickRate(Network):
        def forward(self, history, candidates):
            return history.clicked.sum(1, keepdim=True) / history.mask.sum(1, keepdim=True)

    settings = FrecSettings(**SMALL | {"history_length": 20})
    own = Trainer(RunningClickRate, settings, Corpus.of(training(log), settings), 0, torch.device("cpu"))
    assert own.validate() > 0.75


def test_a_seed_repeats_exactly_and_leaves_the_callers_random_state_alone(log):
    before, threads = torch.get_rng_state(), torch.get_num_threads()
    first = fit(log, seed=3)
    assert torch.equal(before, torch.get_rng_state())
    assert torch.get_num_threads() == threads
    assert same_weights(first, fit(log, seed=3))
    assert not same_weights(first, fit(log, seed=4))


@pytest.mark.parametrize(
    ("status", "peak"),
    [("VmHWM:\t  2048 kB\n", 2**21), ("Name:\tpython\nVmRSS:\t9 kB\n", None), (None, None)],
)
def test_a_fit_survives_a_system_that_does_not_report_peak_memory(status, peak, log, tmp_path, monkeypatch):
    if status:
        (tmp_path / "status").write_text(status)
    monkeypatch.setattr(trainer, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(trainer, "_PROCESS_STATUS", tmp_path / "status")
    assert trainer._peak_memory() == peak
    assert len(fit(log, epochs=1).epochs) == 1


def test_fused_and_plain_training_take_the_same_path(log):
    fused, plain = (fit(log, fused=flag, learning_rate=1e-3).epochs for flag in (True, False))
    assert [epoch.loss for epoch in fused] == pytest.approx([epoch.loss for epoch in plain], abs=1e-3)


def test_it_stops_after_two_epochs_without_gain_and_keeps_the_best(log, monkeypatch):
    def fit_with(scores, **settings):
        monkeypatch.setattr(Trainer, "validate", lambda _, scores=iter(scores): next(scores))  # noqa: B008
        return fit(log, **settings)

    stopped = fit_with([0.6, 0.7, 0.65, 0.7, 0.9], epochs=9)
    assert len(stopped.epochs) == 4
    assert same_weights(stopped, fit_with([0.6, 0.7], epochs=2))


def test_no_further_epoch_starts_once_the_time_budget_is_spent(log, caplog):
    with caplog.at_level(logging.INFO, "wearout"):
        hurried = Frec.fit(training(log).sharing(deadline=0), FrecSettings(**SMALL | {"epochs": 5}))
    assert "no time is left for epoch 2" in caplog.text
    assert same_weights(hurried, fit(log, epochs=1))


def test_a_checkpoint_that_is_slow_to_save_is_saved_less_often(tmp_path, monkeypatch):
    times = iter([0, 60, 90, 689, 690])
    monkeypatch.setattr(
        "wearout.rankers.neural.training.checkpoint.time", SimpleNamespace(monotonic=times.__next__)
    )
    checkpoint = Checkpoint(tmp_path, "x")
    checkpoint.save({"a": torch.ones(2)}, {})
    assert [checkpoint.is_due, checkpoint.is_due] == [False, True]


def killed(log, folder, monkeypatch, after, **settings):
    steps, take_step = iter(range(after)), Trainer.take_step
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr("wearout.rankers.neural.training.checkpoint.SECONDS", 0)
        patch.setattr(Trainer, "take_step", lambda *given: (next(steps), take_step(*given))[1])
        fit(log, checkpoints=folder, **settings)


@pytest.mark.parametrize("after", [3, 6, 8])
def test_a_resumed_fit_equals_an_unbroken_one(log, tmp_path, monkeypatch, caplog, after):
    killed(log, tmp_path, monkeypatch, after)
    with caplog.at_level(logging.INFO, "wearout"):
        resumed = fit(log, checkpoints=tmp_path)
    assert "resuming" in caplog.text
    assert same_weights(resumed, fit(log))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("change", ["data", "settings", "seed", "damage"])
def test_a_checkpoint_of_something_else_is_not_taken_up(log, tmp_path, monkeypatch, change):
    killed(log, tmp_path, monkeypatch, 3)
    given = {"settings": {"l2": 0.01}, "seed": {"seed": 1}}.get(change, {})
    if change == "data":
        log = replace(log, item=log.item[np.roll(np.arange(len(log)), 1)])
    if change == "damage":
        (path,) = tmp_path.iterdir()
        path.write_bytes(path.read_bytes()[:-100])
    assert same_weights(fit(log, checkpoints=tmp_path, **given), fit(log, **given))


def test_a_checkpoint_with_other_shapes_changes_nothing(tmp_path):
    checkpoint, tensors = Checkpoint(tmp_path, "x"), {"a": torch.zeros(2), "b": torch.zeros(3)}
    checkpoint.save({"a": torch.ones(2), "b": torch.ones(4)}, {})
    assert checkpoint.restore(tensors) is None
    assert not tensors["a"].any()


def test_33_lists_of_one_train_in_batches_of_32():
    rows = np.arange(33)
    frame = pl.DataFrame(
        {
            "user_id": rows % 2,
            "item_id": rows % 5,
            "timestamp": 1_700_000_000 + rows,
            "clicked": rows % 3 == 0,
        }
    )
    log, settings = read_log(frame), FrecSettings(**SMALL | {"batch_size": 32})
    corpus = Corpus.of(Training(log, log.shown, ~log.shown), settings)
    epochs = Trainer(FusedFrec, settings, corpus, 0, torch.device("cpu")).run(lambda *_: None)
    assert [(np.isfinite(epoch.loss), epoch.validation) for epoch in epochs] == [(True, None)] * 2


def test_a_log_of_one_item_trains_without_hanging():
    assert np.isfinite(fit(clicks(*[("u", "a", second) for second in range(20)])).epochs[-1].loss)


def test_logs_with_nothing_to_learn_are_refused():
    with pytest.raises(InputError, match="no training click has an earlier one"):
        fit(clicks(("u", "a", 0), ("u", "b", 0), ("v", "a", 5)))
    with pytest.raises(InputError, match="both clicked and ignored"):
        fit(read_log(tastes(users=3).with_columns(clicked=0)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_device_is_named(log):
    with pytest.raises(InputError, match="no device 'cuda'"):
        fit(log, device="cuda")


def test_a_diverging_fit_is_refused_rather_than_saved(log):
    with pytest.raises(InputError, match="diverged"):
        fit(log, init_scale=1e38)


def test_the_unknown_vector_is_trained_only_through_dropped_ids(log):
    def moved(id_dropout):
        rows = [
            fit(log, id_dropout=id_dropout, epochs=1, learning_rate=rate).weights["embeddings.items"][0]
            for rate in (0.01, 0.02)
        ]
        return not np.array_equal(*rows)

    assert moved(0.2)
    assert not moved(0)


def test_a_dropped_item_is_unknown_in_history_and_candidates_alike():
    log, settings = simulate(rows=2000, catalogue=20).log, FrecSettings(**SMALL)
    fitting = Trainer(FusedFrec, settings, Corpus.of(training(log), settings), 0, torch.device("cpu"))
    rng = np.random.default_rng(0)
    step = fitting.tensors(fitting.examples.sample(fitting.examples.steps(rng)[0], rng), rng, 0.5)
    keys = torch.cat((step.history.key[step.history.mask], step.candidates.key.flatten()))
    vectors = torch.cat((step.history.packed, step.candidates.vectors.flatten(0, 1)))[:, :12]
    unknown = (vectors == fitting.network.embeddings.items[0]).all(1)
    dropped, kept = set(keys[unknown].tolist()), set(keys[~unknown].tolist())
    assert dropped and kept and not dropped & kept


def test_the_ranking_loss_sets_each_click_against_the_counted_non_clicks():
    scores = torch.tensor([[1.0, 2.0, 0.5, 9.0], [3.0, 1.0, 0.0, 0.0]])
    clicked, counted = (
        torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]]).bool(),
        torch.tensor([[1, 1, 1, 0]] * 2).bool(),
    )
    expected = -(scores[0, [0, 2]].log_softmax(0)[0] + scores[0, [1, 2]].log_softmax(0)[0]) / 2
    assert ranking_loss(scores, clicked, counted).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("compiled", [True, False], ids=["kernel", "any device"])
def test_adam_equals_pytorchs_on_touched_rows_and_leaves_the_others(compiled, monkeypatch):
    if not compiled:
        kind = optimizer.NetworkOptimizer
        monkeypatch.setattr(kind, "_update_table_on_cpu", kind._update_table)
    torch.manual_seed(0)
    network = FusedFrec(FrecSettings(**SMALL, l2=0.1), Sizes(6))
    ours, items = optimizer.NetworkOptimizer(network), network.embeddings.items
    untouched, copies = (
        items[3:].clone(),
        [p.detach().clone().requires_grad_() for p in (items[:3], network.offset)],
    )
    theirs, rows = torch.optim.Adam(copies, 0.01, weight_decay=0.1), torch.tensor([2, 0, 1, 2, 2])
    for _ in range(4):
        target = torch.randn(5, 16)
        (network.embeddings(rows, rows) + network.offset - target).square().mean().backward()
        (copies[0][rows] + copies[1] - target).square().mean().backward()
        ours.step()
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close([items[:3], network.offset], copies, atol=2e-5, rtol=0)
    assert torch.equal(items[3:], untouched)
