import shlex
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import wearout
from tests.rankers.neural.logs import SMALL, fit, tastes
from tests.rankers.neural.training import ranks
from wearout.errors import InputError
from wearout.evaluation.sampled import sampled_scores
from wearout.rankers.neural.training import checkpoint, torchrun, trainer
from wearout.rankers.neural.training.distributed import SINGLE_PROCESS
from wearout.rankers.neural.training.distributed_jobs import Coordinator
from wearout.training.model_selector import training_on_all

LOOPBACK = socket.if_indextoname(1)

# torchrun's own store would listen on every interface. It takes up one that is open on its port already.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--master-addr", host, "--master-port", str(port), *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    """What a group of three, and then one of two, finds. Processes start slowly, so tests share them."""
    folder, found = tmp_path_factory.mktemp("group"), SimpleNamespace()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setattr(trainer, "export", lambda network: {})
        command = [sys.executable, "-m", ranks.__name__, str(folder)]
        others = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[4]) for rank in "12"]
        try:
            with ranks.joined(folder, 0, 3) as three:
                found.validated = {rows: ranks.validated(rows, three) for rows in (10, 2)}
            with ranks.joined(folder, 0, 2) as two:
                found.gradients = {case: ranks.gradients(case, two) for case in ranks.CASES}
                patch.setattr(torchrun, "coordinator", coordinator := Coordinator(two))
                coordinate(found, folder / "checkpoints", patch)
                coordinator.shut_down()
            assert [other.wait(60) for other in others] == [0, 0]
        finally:
            for other in others:
                other.kill()
                other.wait()
    return found


def coordinate(found, checkpoints, patch):
    log = wearout.read_log(tastes(users=24))
    with pytest.raises(InputError) as found.refusal:
        fit(log, init_scale=1e38)
    found.steps, take_step = [], trainer.Trainer.take_step
    patch.setattr(trainer.Trainer, "take_step", lambda *given: found.steps.append(1) or take_step(*given))
    save, saves = checkpoint.Checkpoint.save, iter(range(3))
    with patch.context() as killed:  # Leaves the third step's checkpoint, as a kill would.
        killed.setattr(checkpoint, "SECONDS", 0)
        killed.setattr(checkpoint.Checkpoint, "remove", lambda _: None)
        killed.setattr(checkpoint.Checkpoint, "save", lambda *given: next(saves, 3) < 3 and save(*given))
        found.unbroken = fit(log, checkpoints=checkpoints, learning_rate=1e-3)
    found.checkpoints = list(checkpoints.iterdir())
    found.unbroken_steps, found.steps = len(found.steps), []
    found.resumed = fit(log, checkpoints=checkpoints, learning_rate=1e-3)


@pytest.mark.parametrize("case", ranks.CASES)
def test_two_ranks_find_the_gradients_of_one_process(group, case):
    expected = ranks.gradients(case, SINGLE_PROCESS)
    assert expected["embeddings.items"].abs().max() > 1e-3
    for name, values in expected.items():
        tolerance = 1e-5 + 1e-4 * values.abs().max().item() if values.numel() else 0
        torch.testing.assert_close(
            group.gradients[case][name], values, atol=tolerance, rtol=0, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize(("rows", "shares"), [(10, [3, 3, 4]), (2, [0, 1, 1])])
def test_three_ranks_evaluate_each_row_once(group, rows, shares):
    scores, seen = group.validated[rows]
    assert seen == shares
    assert scores == pytest.approx(ranks.validated(rows, SINGLE_PROCESS)[0], abs=1e-5)


def test_two_ranks_take_the_path_of_one_process(group, monkeypatch):
    monkeypatch.setattr(trainer, "export", lambda network: {})
    alone = fit(wearout.read_log(tastes(users=24)), learning_rate=1e-3)
    for shared, epoch in zip(group.unbroken.epochs, alone.epochs, strict=True):
        assert shared.loss == pytest.approx(epoch.loss, abs=1e-3)
        assert shared.validation == pytest.approx(epoch.validation, abs=0.01)
    assert group.unbroken.tables.items == pytest.approx(alone.tables.items, abs=1e-3)


def test_a_group_resumes_from_rank_0s_one_checkpoint(group):
    assert len(group.checkpoints) == 1
    assert len(group.steps) == group.unbroken_steps - 3
    assert all(
        np.array_equal(group.resumed.weights[name], kept) for name, kept in group.unbroken.weights.items()
    )


def test_a_group_goes_on_after_a_fit_that_diverged(group):
    assert "diverged" in str(group.refusal.value)
    assert np.isfinite(group.unbroken.epochs[-1].loss)


def test_under_torchrun_one_process_writes_a_model_as_good_as_one_trained_alone(tmp_path, monkeypatch):
    frame, settings = tastes(), SMALL | {"channels": "8,8", "hidden": "32", "epochs": 3}
    frame.write_parquet(tmp_path / "log.parquet")
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temp))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    command = shlex.split("--nproc-per-node 2 -m wearout train log.parquet --model frec --out model")
    command += [f"--set={key}={value}" for key, value in settings.items()]
    done = subprocess.run(
        [sys.executable, "-c", TORCHRUN, *command], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout) == (0, "Saved a frec model in model\n"), done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"log.parquet", "model", "temp"}
    assert not list(temp.glob("wearout*"))
    assert done.stderr.count("frec: epoch 3") == 1
    log = wearout.read_log(frame)
    rows = np.flatnonzero(training_on_all(log, 0).validation)

    def auc(model):
        scores = sampled_scores(model.ranker, log, rows, 50, "popularity", 0)
        return (scores[:, :1] > scores[:, 1:]).mean()

    alone = auc(wearout.train(log, "frec", settings))
    assert alone > 0.9
    assert auc(wearout.load(tmp_path / "model")) == pytest.approx(alone, abs=0.01)
