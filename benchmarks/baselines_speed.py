"""Each network's training speed beside FRec's, on MovieLens-100K.

python -m benchmarks.baselines_speed FOLDER [--models A,B] [--history-length L]
"""

import argparse
import resource
import time
from pkgutil import resolve_name

import numpy as np
import torch

from benchmarks.datasets import movielens
from wearout.data.splits import split_log
from wearout.evaluation.papers.frec_tables import NETWORKS
from wearout.rankers.neural.training.corpus import Corpus
from wearout.rankers.neural.training.trainer import Trainer, torch_threads
from wearout.rankers.registry import ranker_type
from wearout.training.model_selector import training_on_split

SECONDS, FEWEST_STEPS = 1.0, 3


def positives_a_second(name, training, length):
    """Over about a second of steps, after one to warm up."""
    kind, rng = ranker_type(name), np.random.default_rng(0)
    settings = kind.settings_type(history_length=length)
    corpus = Corpus.of(training, settings)
    trainer = Trainer(resolve_name(kind.network), settings, corpus, 0, torch.device("cpu"))
    steps, seconds = trainer.examples.steps(rng), []
    with torch_threads(trainer.threads):
        for step in steps:
            started = time.perf_counter()
            trainer.take_step(step, rng)
            seconds.append(time.perf_counter() - started)
            if len(seconds) > FEWEST_STEPS and sum(seconds[1:]) > SECONDS:
                break
    return len(corpus.train) / len(steps) / np.mean(seconds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--models", type=lambda text: text.split(","), default=NETWORKS)
    parser.add_argument("--history-length", type=int, default=100)
    arguments = parser.parse_args()
    log = movielens(arguments.folder)
    training = training_on_split(log, split_log(log, "per-user"), seed=0)
    rates = {}
    for name in dict.fromkeys(("frec", *arguments.models)):
        rates[name] = positives_a_second(name, training, arguments.history_length)
        print(f"| {name} | {rates[name]:,.0f} | {rates[name] / rates['frec']:.2f} |", flush=True)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB on Linux")


if __name__ == "__main__":
    main()
