"""FRec on MovieLens-100K: 10-core, 8:1:1 in each user's time, 9 negatives by popularity.

    python -m benchmarks.frec_accuracy FOLDER [--seeds 3] [--validation] [--set KEY=VALUE ...]

`--validation` metrics the validation rows and leaves the test rows alone: use it to choose settings.
"""

import argparse

import numpy as np

from benchmarks.datasets import movielens
from benchmarks.frec_fatigue import contrast
from wearout.cli.options import pairs
from wearout.data.splits import TEST, VALIDATION, split_log
from wearout.evaluation.evaluators import SampledEvaluator
from wearout.evaluation.protocol import Protocol
from wearout.features.batch import LogHistory
from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings
from wearout.training.model_selector import training_on_split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--set", action="append")
    given = parser.parse_args()
    settings = FrecSettings.model_validate(pairs(given.set, "--set"))
    log = movielens(given.folder)
    split = split_log(log, "per-user")
    evaluator = SampledEvaluator(
        LogHistory(log), np.flatnonzero(split.parts == (VALIDATION if given.validation else TEST)), Protocol()
    )
    found = []
    for seed in range(given.seeds):
        training = training_on_split(log, split, seed)
        ranker = Frec.fit(training, settings)
        metrics = evaluator.evaluate(ranker, evaluator.predict(ranker))
        found.append([metrics["list_auc"].value, metrics["mrr"].value])
        curve = " ".join(f"{epoch.validation:.4f}" for epoch in ranker.epochs)
        print(
            f"seed {seed}: list AUC {found[-1][0]:.4f}, MRR {found[-1][1]:.4f}; validation by epoch: {curve}",
            flush=True,
        )
        print(" ", contrast(ranker, training), flush=True)
    print("mean: list AUC {:.4f}, MRR {:.4f}".format(*np.mean(found, axis=0)))


if __name__ == "__main__":
    main()
