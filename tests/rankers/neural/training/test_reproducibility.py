"""The same log and seed give the same network on one core as on several."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.rankers.neural.logs import tastes, training
from wearout.io.read import read_log
from wearout.rankers.neural.training import trainer
from wearout.rankers.registry import ranker_type

ON_ONE_CORE = """
import os, sys
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy, torch
from tests.rankers.neural.training.test_reproducibility import trained_weights
assert torch.get_num_threads() == 1
numpy.savez(sys.argv[1], **trained_weights())
"""


def trained_weights():
    """The steps are large enough for PyTorch and FRec's kernels to split them among threads."""
    log, weights = read_log(tastes(users=8, clicks=50)), {}
    with (
        mock.patch.object(trainer, "export", lambda network: {}),
        mock.patch("wearout.rankers.neural.training.examples._MIN_STEPS_PER_EPOCH", 1),
    ):
        for name in ("frec", "frec-plus", "sasrec", "clsr", "mgnm"):
            kind = ranker_type(name)
            settings = kind.settings_type(epochs=1, history_length=24, batch_size=150)
            fitted = kind.fit(training(log), settings)
            weights |= {f"{name}.{key}": array for key, array in fitted.weights.items()}
    return weights


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs two cores, on Linux",
)
def test_one_core_trains_exactly_the_same_weights_as_all_cores(tmp_path):
    command = [sys.executable, "-c", ON_ONE_CORE, tmp_path / "weights.npz"]
    subprocess.run(
        command, cwd=Path(__file__).parents[4], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True
    )
    with np.load(tmp_path / "weights.npz") as on_one_core:
        np.testing.assert_equal(dict(on_one_core), trained_weights())
