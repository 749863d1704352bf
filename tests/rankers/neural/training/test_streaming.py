import logging
from dataclasses import fields, replace
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
import torch

import wearout
from tests.rankers.neural.logs import SMALL, tastes
from wearout.data.log import Log
from wearout.execution.bucketed_log import compact
from wearout.execution.budget import Budget
from wearout.features.batch import Spilled, UserSample
from wearout.rankers.neural import ranker
from wearout.rankers.neural.kernels.network import FusedFrec
from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings
from wearout.rankers.neural.training import process, streaming
from wearout.rankers.neural.training.corpus import ROW, Corpus
from wearout.rankers.neural.training.trainer import Trainer
from wearout.training.model_selector import training_on_all

BLOCK = "wearout.rankers.neural.training.corpus.BLOCK"
SETTINGS = FrecSettings(**SMALL | {"epochs": 1})


def spilled(folder, impressions=False):
    """A `Training` on a whole log, and one on a sample. Buckets have their own labels; one is empty."""
    row = pl.int_range(pl.len())
    frame = tastes(users=24).with_columns(
        category=pl.when(row % 7 > 0).then(pl.col("category") + row % 5 // 4)
    )
    log = wearout.read_log(frame.with_columns(clicked=row % 3 == 0) if impressions else frame)
    cuts = log.user_offsets[[0, 5, 5, 6, 17, 24]]
    buckets = [compact(log.take(slice(*span))) for span in pairwise(cuts)]
    columns = {column.name: getattr(buckets[0], column.name) for column in fields(Log)}
    part = training_on_all(UserSample(**columns, everyone=None, note="", whole=Spilled(buckets, folder)), 0)
    newest = log.time >= part.log.time[part.validation].min()
    return replace(part, log=log, train=~newest, validation=newest), part


@pytest.mark.parametrize("impressions", [False, True])
def test_the_corpus_of_a_spilled_log_is_mapped_and_equals_the_one_in_memory(tmp_path, impressions):
    whole, part = spilled(tmp_path, impressions)
    with streaming.corpus_for(part, SETTINGS) as (corpus, names):
        np.testing.assert_equal(vars(corpus) | {"folder": None}, vars(Corpus.of(whole, SETTINGS)))
        assert isinstance(corpus.train.base, np.memmap)
        assert names.item_ids.equals(whole.log.item.vocabulary.values)
    assert not list(tmp_path.iterdir())


def test_a_child_trains_on_a_spilled_log_as_on_the_whole_and_leaves_no_files(tmp_path, monkeypatch):
    whole, part = spilled(tmp_path)
    expected = Frec.fit(whole, SETTINGS)
    monkeypatch.setattr(ranker, "run_job", process.run_in_child)
    found = Frec.fit(part, SETTINGS)
    for name, table in vars(expected.tables).items():
        assert getattr(found.tables, name) == pytest.approx(table, abs=1e-3), name
    assert not list(tmp_path.iterdir())


def test_a_log_of_several_blocks_gives_the_same_network_from_disk_as_from_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(BLOCK, 40)
    monkeypatch.setattr("wearout.rankers.neural.training.trainer.export", lambda network: {})
    in_memory, from_disk = (Frec.fit(training, SETTINGS) for training in spilled(tmp_path))
    np.testing.assert_equal(from_disk.weights, in_memory.weights)
    assert from_disk.epochs[0].validation == in_memory.epochs[0].validation


def test_a_full_disk_names_the_way_out_and_leaves_no_files(tmp_path):
    resource, part = pytest.importorskip("resource"), spilled(tmp_path)[1]
    Corpus.of(part, SETTINGS)  # So that no kernel is cached under the limit.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*--spill-dir"), streaming.corpus_for(part, SETTINGS):
            pass
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_rows_left_out_of_a_sample_are_not_streamed_back_in(tmp_path):
    _, part = spilled(tmp_path)
    older = training_on_all(part.log.take(part.train), 0)
    with streaming.corpus_for(older, SETTINGS) as (corpus, _):
        assert len(corpus.time) == part.train.sum()


def test_an_epoch_in_blocks_meets_every_target_once(tmp_path, monkeypatch):
    monkeypatch.setattr(BLOCK, 100)
    with streaming.corpus_for(spilled(tmp_path)[1], SETTINGS) as (corpus, _):
        trainer = Trainer(FusedFrec, SETTINGS, corpus, 0, torch.device("cpu"))
        rows = []
        for step, _ in trainer.steps(1):
            assert len(trainer.examples.targets) <= 100
            rows += trainer.examples.targets[step, ROW].tolist()
        assert corpus.block_count > 3
        assert sorted(rows) == corpus.train[:, ROW].tolist() != rows


def test_train_streams_every_user_of_a_log_that_exceeds_the_memory(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Budget, "fits", lambda *_: False)
    monkeypatch.setattr(Budget, "sample_rows", 100)
    frame = tastes(users=24).with_columns(item_id=pl.col("user_id") * 100 + pl.col("item_id") % 2)
    with caplog.at_level(logging.INFO, "wearout"):
        model = wearout.train(frame, "frec", SMALL, spill_dir=tmp_path)
    assert "learns from all 480 rows" in caplog.text
    assert set(model.ranker.item_ids) == set(frame["item_id"])
    assert not list(tmp_path.iterdir())
