import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from tests.rankers.neural.logs import SMALL, tastes
from wearout import train
from wearout.errors import InputError
from wearout.rankers.neural import ranker
from wearout.rankers.neural.training import process

SCRIPT = """
import logging, sys
import lightgbm, wearout
print("started")
logging.basicConfig(level=logging.INFO)
wearout.train("log.parquet", "frec", {settings}).save("model")
assert "torch" not in sys.modules
sys.modules["torch"] = sys.modules["onnx"] = None  # As if they were not installed.
wearout.load("model").rank("log.parquet", history="log.parquet").write_parquet("scores.parquet")
"""


def test_a_script_without_a_main_guard_trains_and_scores_and_never_imports_torch(tmp_path, monkeypatch):
    frame = tastes(users=24)
    frame.write_parquet(tmp_path / "log.parquet")
    (tmp_path / "script.py").write_text(SCRIPT.format(settings=SMALL))
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    assert "frec: epoch 2" in done.stderr
    assert not list((tmp_path / "temp").glob("wearout*"))
    here = train(frame, "frec", SMALL).rank(frame, history=frame)["score"]
    np.testing.assert_allclose(pl.read_parquet(tmp_path / "scores.parquet")["score"], here, atol=1e-3)


def test_a_refusal_in_the_child_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(ranker, "run_job", process.run_in_child)
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        train(tastes(users=3), "frec", device="cuda:99")
