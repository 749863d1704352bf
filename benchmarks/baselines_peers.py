"""Our SASRec, GRU4Rec and DIN beside RecTools' and RecBole's, on MovieLens-100K.

    python -m benchmarks.baselines_peers FOLDER {sasrec,gru4rec,din} PYTHON [--seconds S]

PYTHON is the interpreter of an environment that has the peer: RecTools for sasrec, RecBole for the others.
"""

import argparse
import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch  # noqa: F401  Networks then train in this process.

from benchmarks.datasets import movielens
from wearout.data.splits import split_log
from wearout.evaluation.evaluators import SampledEvaluator
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.sampled import sampled_items
from wearout.evaluation.validation import ValidationRows
from wearout.training.model_selector import ModelSelector, training_on_split
from wearout.training.specs import model_specs

WIDTH, LEARNING_RATE = 40, 0.003
PEERS = {
    # The peer's script, and our settings. The history is as long as the peer's default.
    "sasrec": ("with_rectools", {"history_length": 100}),
    "gru4rec": ("with_recbole", {"history_length": 50, "units": WIDTH}),
    "din": ("with_recbole", {"history_length": 50}),
}
PROTOCOL = Protocol(sampler="unseen-popularity")


def run_peer(python, model, seconds, training, rows, candidates):
    """The seconds of each epoch, the scores after each, and the positives in one."""
    script, settings = PEERS[model]
    log = training.log
    user, item = log.user.codes, log.item.codes
    before = rows[:, None] + np.arange(-settings["history_length"], 0)
    history = np.where((before >= 0) & (user[before] == user[rows, None]), item[before], -1)
    with TemporaryDirectory() as folder:
        train = {"train_user": user[training.train], "train_item": item[training.train]}
        validation = {"user": user[rows], "history": history, "candidates": candidates}
        np.savez(Path(folder) / "task.npz", width=WIDTH, learning_rate=LEARNING_RATE, **train, **validation)
        command = [python, "-W", "ignore", "-m", f"benchmarks.peers.{script}", folder, model, str(seconds)]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
        with np.load(Path(folder) / "answer.npz") as answer:
            return answer["seconds"], answer["scores"], int(answer["positives"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("model", choices=PEERS)
    parser.add_argument("python")
    parser.add_argument("--seconds", type=float, default=75, help="the peer's training time, in whole epochs")
    arguments = parser.parse_args()
    model, log = arguments.model, replace(movielens(arguments.folder), optional={})
    training = training_on_split(log, split_log(log, "per-user"), seed=0)
    evaluator = SampledEvaluator(training.history, np.flatnonzero(training.validation)[::3], PROTOCOL)
    candidates = sampled_items(training.log, evaluator.rows, PROTOCOL.negatives, PROTOCOL.sampler, seed=0)
    seconds, scores, positives = run_peer(
        arguments.python, model, arguments.seconds, training, evaluator.rows, candidates
    )

    # These negatives punish popularity, which the peers learn. So a peer is also marked without it.
    counts = np.bincount(training.log.item.codes[training.train], minlength=len(log.item.vocabulary))
    popularity = np.log(np.maximum(counts, 0.5))[candidates]
    marks = [
        max(evaluator.evaluate(None, raw - share * popularity)["mrr"].value for share in (0, 1))
        for raw in scores
    ]
    best, peer_rate = int(np.argmax(marks)), positives / np.median(seconds)
    peer_seconds = seconds[: best + 1].sum()
    print(f"peer: {peer_rate:,.0f} positives/s, {positives:,} an epoch, {len(seconds)} epochs")
    print(f"peer: MRR {marks[best]:.4f} after epoch {best + 1}, {peer_seconds:.1f} s", flush=True)

    selector, shared = (
        ModelSelector(training, ValidationRows(training, PROTOCOL)),
        {"width": WIDTH, "learning_rate": LEARNING_RATE},
    )
    selector.fit(
        model_specs([model], log, {"history_length": 1, "epochs": 1})[model]
    )  # Compiles the kernels.
    for epochs in (1, 2, 3, 4, 6, 8, 12, 20):
        settings = PEERS[model][1] | shared | {"epochs": epochs, "patience": epochs}
        fitted = selector.fit(model_specs([model], log, settings)[model])
        mrr = evaluator.evaluate(fitted.ranker, evaluator.predict(fitted.ranker))["mrr"].value
        if mrr >= marks[best]:
            break
    ours, positives = (
        [epoch.seconds for epoch in fitted.ranker.epochs],
        training.train.sum() - log.user.codes.max() - 1,
    )
    rate = positives / np.median(ours)
    print(f"ours: {rate:,.0f} positives/s, {positives:,} an epoch: {rate / peer_rate:.1f}x")
    sooner = f"{peer_seconds / sum(ours):.1f}x sooner" if mrr >= marks[best] else "short of the peer's"
    print(f"ours: MRR {mrr:.4f} after epoch {epochs}, {sum(ours):.1f} s: {sooner}")


if __name__ == "__main__":
    main()
