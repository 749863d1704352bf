"""Models of format version 1 open and score as they did. The files in format_1/ must never be written anew.

They were trained on simulated feeds, all but the network with `--group author --feature device`. log.parquet
holds three simulated users, and scores.parquet what each model gave those rows.
"""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import wearout

FOLDER = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("name", ["far", "far-plus", "cap", "discount", "comirec-sa"])
def test_a_saved_model_gives_its_recorded_scores(name):
    log = FOLDER / "log.parquet"
    scores = wearout.load(FOLDER / name).rank(log, log)["score"]
    np.testing.assert_allclose(scores, pl.read_parquet(FOLDER / "scores.parquet")[name], rtol=1e-5, atol=1e-5)
