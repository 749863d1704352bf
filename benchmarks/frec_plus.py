"""`frec-plus` against its ablations and its rivals, with paired differences from the first model named.

    python -m benchmarks.frec_plus movielens --folder FOLDER --work DIR frec-plus "frec-plus time=false"
    python -m benchmarks.frec_plus app --work DIR --test frec-plus frec far-plus

A model is its name, followed by any settings. The validation rows are scored, unless `--test` is given.
Fitted models are kept in DIR under those words, so clear it after changing the code or a default.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import torch  # noqa: F401  Networks then train in this process, which saves a start-up for each.

from benchmarks import datasets
from wearout.cli.options import pairs
from wearout.data.log import run_offsets
from wearout.data.splits import TEST, VALIDATION, split_log
from wearout.evaluation.evaluators import SampledEvaluator
from wearout.evaluation.protocol import Protocol
from wearout.features.batch import LogHistory
from wearout.metrics.users import UserSums
from wearout.rankers.base import score_in_parts
from wearout.rankers.bundle import load_ranker, save_ranker
from wearout.rankers.registry import ranker_type
from wearout.simulation.feed import simulate
from wearout.training.model_selector import training_on_split

APP_ROWS = 150_000


class ClickStudy:
    """A log of clicks alone, split 8:1:1 in each user's time. A click is ranked against 9 other items."""

    def __init__(self, log, part, samplers):
        self.log, self.split = log, split_log(log, "per-user")
        self.evaluators = {
            f"MRR ({sampler})": SampledEvaluator(
                LogHistory(log), np.flatnonzero(self.split.parts == part), Protocol(sampler=sampler)
            )
            for sampler in samplers
        }

    def metrics(self, ranker):
        return {name: evaluator.headline_metric(ranker) for name, evaluator in self.evaluators.items()}


class AppStudy:
    """The simulated app, split in time. Home's slates are judged by the simulator's true click chances."""

    def __init__(self, part, seed):
        feed = simulate(scenario="app", rows=APP_ROWS, seed=seed)
        self.log, self.split = feed.log, split_log(feed.log)
        on_home = (self.log.segments["surface"].decode() == "home").to_numpy()
        self.rows = np.flatnonzero(on_home & self.log.shown & (self.split.parts == part))
        self.chance = feed.truth.position_free[self.rows].astype(np.float64)

    def metrics(self, ranker):
        scores = score_in_parts(ranker, LogHistory(self.log).own(self.rows))
        offsets = self.log.slate_offsets(self.rows)
        slate = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        top = np.lexsort((-scores, slate))[offsets[:-1]]
        users = run_offsets(self.log.user.codes[self.rows[top]])
        return {"true click chance of the top item": UserSums.of(self.chance[top], users)}


def fitted(study, model, seed, work):
    """The model, from `work` if an earlier run left it there."""
    folder = work / f"{model} seed {seed}"
    if not folder.exists():
        name, *settings = model.split()
        kind = ranker_type(name)
        training = training_on_split(study.log, study.split, seed)
        save_ranker(kind.fit(training, kind.settings_type(**pairs(settings, "A setting"))), folder)
    return load_ranker(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=("movielens", "globo", "app"))
    parser.add_argument("models", nargs="+")
    parser.add_argument("--folder", help="The publisher's files.")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--users", type=int, help="Keep only so many of a click log's users.")
    parser.add_argument("--app-seed", type=int, default=0, help="Which app to simulate.")
    parser.add_argument("--samplers", default="popularity", help="Of a click log's negatives, with commas.")
    parser.add_argument("--test", action="store_true")
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("wearout").setLevel(logging.INFO)

    part, work = TEST if given.test else VALIDATION, given.work / given.study
    if given.study == "app":
        study, work = AppStudy(part, given.app_seed), work / f"seed {given.app_seed}"
    else:
        log = getattr(datasets, given.study)(given.folder)
        if given.users:
            log = log.take(np.arange(log.user_offsets[: given.users + 1][-1]))
        study, work = ClickStudy(log, part, given.samplers.split(",")), work / f"{given.users or 'all'} users"

    first = {}
    for model in given.models:
        runs = [study.metrics(fitted(study, model, seed, work)) for seed in range(given.seeds)]
        for metric in runs[0]:
            mean = UserSums.mean([run[metric] for run in runs])
            by_seed = " ".join(f"{run[metric].value:.4f}" for run in runs)
            line = f"{model} | {metric} {mean.value:.4f} | by seed {by_seed}"
            if metric in first:
                gap = (mean - first[metric]).estimate()
                line += f" | less the first {gap.value:+.4f} ({gap.low:+.4f} to {gap.high:+.4f})"
            first.setdefault(metric, mean)
            print(line, flush=True)


if __name__ == "__main__":
    main()
