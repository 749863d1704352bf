"""SASRec and GRU4Rec on Amazon Beauty, beside the figures published with S3-Rec (Zhou et al., CIKM 2020).

    python -m benchmarks.baselines_accuracy FOLDER

Each user's last item is ranked against 99 uniform negatives, and then against the whole catalogue.
`networks_accuracy` compares the networks with each other.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch  # noqa: F401  Networks then train in this process, which saves a start-up for each.

from benchmarks.datasets import beauty
from wearout.data.splits import TEST, split_log
from wearout.evaluation.evaluators import evaluator_for
from wearout.evaluation.protocol import Protocol
from wearout.features.batch import LogHistory
from wearout.rankers.registry import ranker_type
from wearout.training.model_selector import training_on_split

SETTINGS = {
    **{"width": 64, "history_length": 50, "sampler": "uniform", "shared_negatives": 512, "id_dropout": 0},
    **{"batch_size": 1024, "dropout": 0.5, "epochs": 15, "patience": 3},
    **{"stop_on": "mrr", "validation_negatives": 99, "validation_examples": 5000},
}
_SAMPLED = Protocol(sampler="unseen-uniform", negatives=99, cutoffs=(10,))
PROTOCOLS = {"99 negatives": _SAMPLED, "catalogue": replace(_SAMPLED, catalogue=True)}
PUBLISHED = {
    "sasrec": {"99 negatives": (0.4696, 0.3156), "catalogue": (0.0605, 0.0318)},
    "gru4rec": {"99 negatives": (0.4106, 0.2584), "catalogue": (0.0283, 0.0137)},
}
"""HR@10 and NDCG@10."""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    log = beauty(parser.parse_args().folder)
    split = split_log(log, "leave-one-out")
    training = training_on_split(log, split, seed=0)
    print(log, "|", np.count_nonzero(split.parts == TEST), "test clicks")
    for name, published in PUBLISHED.items():
        kind = ranker_type(name)
        ranker = kind.fit(training, kind.settings_type(**SETTINGS))
        for label, protocol in PROTOCOLS.items():
            evaluator = evaluator_for(LogHistory(log), split.parts == TEST, protocol, training)
            found = evaluator.evaluate(ranker, evaluator.predict(ranker))
            print(
                f"{name}, {label}: HR@10 {found['hr@10'].value:.4f}, NDCG@10 {found['ndcg@10'].value:.4f};",
                "published: {:.4f}, {:.4f}".format(*published[label]),
                flush=True,
            )


if __name__ == "__main__":
    main()
