"""What each process of a small process group does. The test's process is rank 0; this script is another."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import torch
from torch import distributed

from tests.rankers.neural.logs import SMALL, tastes, training
from tests.rankers.neural.means import RunningMean
from wearout.io.read import read_log
from wearout.rankers.neural.kernels.network import FusedFrec
from wearout.rankers.neural.settings import FrecSettings, SequenceSettings
from wearout.rankers.neural.training import distributed_jobs
from wearout.rankers.neural.training.corpus import Corpus
from wearout.rankers.neural.training.distributed import ProcessGroup
from wearout.rankers.neural.training.trainer import Trainer

CASES = ("clicks", "impressions", "sequences", "one example")


@contextmanager
def joined(folder, rank, size):
    store = distributed.FileStore(f"{folder}/store{size}", size)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(minutes=5)
    )
    try:
        yield ProcessGroup(rank, size)
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def trainer_for(case, group, validation_rows=None):
    frame, kind, settings = tastes(users=12), FusedFrec, FrecSettings(**SMALL)
    if case == "impressions":
        frame = frame.with_columns(pl.col("timestamp") // 1800 * 1800, clicked=pl.col("item_id") < 12)
    if case == "sequences":
        kind, settings = RunningMean, SequenceSettings(history_length=8, batch_size=64, shared_negatives=5)
    corpus = Corpus.of(training(read_log(frame)), settings)
    corpus = replace(corpus, validation=corpus.validation[:validation_rows])
    return Trainer(kind, settings, corpus, 0, torch.device("cpu"), group)


def gradients(case, group):
    """With the loss and the batch norms' statistics."""
    trainer, rng = trainer_for(case, group), np.random.default_rng(0)
    step = trainer.examples.steps(rng)[0][: 1 if case == "one example" else None]
    torch.manual_seed(0)
    loss = trainer.compute_gradients(trainer.examples.sample(step, rng), rng)
    found = {
        name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        for name, p in trainer.network.named_parameters()
    }
    means = {name: kept for name, kept in trainer.network.named_buffers() if "mean" in name}
    return {**found, **means, "loss": torch.tensor(loss)}


def validated(rows, group):
    """The scores of so many validation rows, and how many of those rows each rank's network saw."""
    trainer, seen = trainer_for("clicks", group, rows), torch.zeros(group.size)

    def count(network, given, scores):
        seen[group.rank] += len(scores)

    trainer.network.register_forward_hook(count)
    return trainer.validation_scores(trainer.validation)[0], group.all_reduce(seen).tolist()


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    with joined(folder, rank, 3) as three:
        for rows in (10, 2):
            validated(rows, three)
    if rank < 2:
        with joined(folder, rank, 2) as two:
            for case in CASES:
                gradients(case, two)
            distributed_jobs._is_visible = lambda *_: False  # As on another machine.
            distributed_jobs.run_worker(two)
