"""Networks against each other on one log, with paired differences from the first model named.

    python -m benchmarks.networks_accuracy movielens --folder FOLDER --work DIR --seeds 3 --test paper
    python -m benchmarks.networks_accuracy app --work DIR frec-plus "frec-plus time=false" far-plus

A model is its name, followed by any settings. With the word `tuned` among them, it is fitted once with each
of `RECIPES`, and the validation rows choose the one that all seeds use. `paper` stands for FRec and its three
strongest rivals, all tuned, and `ablations` for tuned FRec without each of its parts.

The validation rows are scored, unless `--test` is given. DIR keeps each fit and its scores, so a second run
goes on where the first stopped. Clear it after changing the code or a default.
"""

import argparse
import json
import logging
import time
from pathlib import Path

import numpy as np
import torch  # noqa: F401  Networks then train in this process, which saves a start-up for each.

from benchmarks import datasets
from benchmarks.frec_fatigue import FEED
from wearout.cli.options import pairs
from wearout.data.log import run_offsets
from wearout.data.splits import TEST, VALIDATION, split_log
from wearout.evaluation.evaluators import SampledEvaluator
from wearout.evaluation.item_choice import ItemChoice
from wearout.evaluation.papers.variants import ABLATIONS
from wearout.evaluation.protocol import Protocol
from wearout.features.batch import LogHistory
from wearout.metrics.users import UserSums, row_sums
from wearout.rankers.base import score_in_parts
from wearout.rankers.bundle import load_ranker, save_ranker
from wearout.rankers.neural.ranker import NeuralRanker
from wearout.rankers.registry import ranker_type
from wearout.simulation.feed import simulate
from wearout.training.model_selector import training_on_split

RECIPES = ("batch_size=200", "batch_size=200 learning_rate=0.01 anneal=true shrinkage=150")
"""The tuning budget: the shared defaults, and those of `frec-plus`. Small logs need the smaller batch."""
PAPER = [f"{name} tuned" for name in ("frec", "sli-rec", "clsr", "gru4rec")]
"""The rivals had the best validation scores of the 13 baselines on MovieLens, after six epochs each."""
ABLATED = [f"frec tuned {key}={value}" for change in ABLATIONS.values() for key, value in change.items()]
SIMULATED = {"app": {"scenario": "app"}, "random": FEED}
"""In `random`, slates are drawn at random from a fixed catalogue, so nothing hides its strong fatigue."""


class ClickStudy:
    """A log of clicks alone, split 8:1:1 in each user's time. A click is ranked against 9 other items.

    They are drawn by popularity, as in the FRec paper. Some are then items that the user has already had,
    which a network can rule out by memory alone, so "unseen" draws none of those.
    """

    def __init__(self, log):
        self.log, self.split = log, split_log(log, "per-user")

    def metrics(self, ranker, part):
        history, rows, found = LogHistory(self.log), np.flatnonzero(self.split.parts == part), {}
        for label, sampler in (("MRR", "popularity"), ("unseen MRR", "unseen-popularity")):
            found[label] = SampledEvaluator(history, rows, Protocol(sampler=sampler)).headline_metric(ranker)
        return found


class ImpressionStudy:
    """A log with ignored impressions and one item a request, split in time.

    The paper's GAUC misleads on such a log, so item AUC stands in for it: see `ItemChoice`.
    """

    def __init__(self, log):
        self.log, self.split = log, split_log(log)

    def metrics(self, ranker, part):
        history, rows = LogHistory(self.log), np.flatnonzero(self.log.shown & (self.split.parts == part))
        scores = score_in_parts(ranker, history.own(rows))
        pooled = row_sums(scores, self.log.clicked[rows], self.log.user.codes[rows])["auc"]
        return {"AUC": pooled, "item AUC": ItemChoice(history, rows).auc(ranker, rows)}


class SimulatedStudy:
    """A simulated feed, which is also judged by its true click chances. Of an app, only home is judged."""

    def __init__(self, feed):
        self.log, self.split = feed.log, split_log(feed.log)
        self.judged = self.log.shown
        if "surface" in self.log.segments:
            self.judged = self.judged & (self.log.segments["surface"].decode() == "home").to_numpy()
        self.chance = feed.truth.position_free.astype(np.float64)

    def metrics(self, ranker, part):
        rows = np.flatnonzero(self.judged & (self.split.parts == part))
        scores = score_in_parts(ranker, LogHistory(self.log).own(rows))
        offsets = self.log.slate_offsets(rows)
        slate = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        top = rows[np.lexsort((-scores, slate))[offsets[:-1]]]
        chance = UserSums.of(self.chance[top], run_offsets(self.log.user.codes[top]))
        gauc = row_sums(scores, self.log.clicked[rows], self.log.user.codes[rows])["gauc"]
        return {"top item's true click chance": chance, "GAUC": gauc}


class Fits:
    """A study's fitted models and their metrics, each computed once and kept in `work`."""

    def __init__(self, study, work, threads):
        self.study, self.work, self.threads = study, work, threads

    def folder(self, model, seed):
        """The folder of a model, which is fitted now unless an earlier run left it there."""
        folder = self.work / f"{model} seed {seed}"
        if not (folder / "fit.json").exists():
            name, *words = model.split()
            kind, started = ranker_type(name), time.process_time()
            is_network = issubclass(kind, NeuralRanker)
            settings = pairs(words, "A setting") | ({"threads": self.threads} if is_network else {})
            training = training_on_split(self.study.log, self.study.split, seed)
            ranker = kind.fit(training, kind.settings_type(**settings))
            save_ranker(ranker, folder / "model")
            curve = [epoch.validation for epoch in ranker.epochs] if is_network else []
            fit = {"validation": curve, "cpu_seconds": time.process_time() - started}
            (folder / "fit.json").write_text(json.dumps(fit))
        return folder

    def curve(self, model, seed):
        """The validation score after each epoch."""
        return json.loads((self.folder(model, seed) / "fit.json").read_text())["validation"]

    def resolved(self, model):
        """The model, with the best recipe in place of `tuned`. An ablation takes the whole network's."""
        name, *words = model.split()
        if "tuned" not in words:
            return model
        return model.replace("tuned", max(RECIPES, key=lambda recipe: max(self.curve(f"{name} {recipe}", 0))))

    def metrics(self, model, seed, part):
        folder = self.folder(model, seed)
        path = folder / ("test.npz" if part == TEST else "validation.npz")
        if not path.exists():
            found = self.study.metrics(load_ranker(folder / "model"), part)
            np.savez(path, **{name: (sums.total, sums.weight) for name, sums in found.items()})
        with np.load(path) as saved:
            return {name: UserSums(*sums) for name, sums in saved.items()}


def report(fits, models, seeds, part):
    """Print means over the seeds. The 95% interval of a difference is over users, and ignores the seeds."""
    first = {}
    for model in map(fits.resolved, models):
        runs = [fits.metrics(model, seed, part) for seed in range(seeds)]
        print(model, "| epochs", *(len(fits.curve(model, seed)) for seed in range(seeds)))
        for metric in runs[0]:
            mean = UserSums.mean([run[metric] for run in runs])
            by_seed = " ".join(f"{run[metric].value:.4f}" for run in runs)
            line = f"  {metric} {mean.value:.4f} | by seed {by_seed}"
            if metric in first:
                gap = (mean - first[metric]).estimate()
                line += f" | less the first {gap.value:+.4f} ({gap.low:+.4f} to {gap.high:+.4f})"
            first.setdefault(metric, mean)
            print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=("movielens", "globo", "kuairand", *SIMULATED))
    parser.add_argument("models", nargs="+")
    parser.add_argument("--folder", help="The publisher's files.")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--users", type=int, help="Keep only so many of a public log's users.")
    parser.add_argument("--rows", type=int, default=150_000, help="The size of a simulated feed.")
    parser.add_argument("--feed-seed", type=int, default=0, help="Tune on seeds under 100 only.")
    parser.add_argument("--threads", type=int, help="PyTorch's threads.")
    parser.add_argument("--test", action="store_true")
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("wearout").setLevel(logging.INFO)

    if given.study in SIMULATED:
        feed = simulate(rows=given.rows, seed=given.feed_seed, **SIMULATED[given.study])
        study, size = SimulatedStudy(feed), f"{given.rows} rows, seed {given.feed_seed}"
    else:
        log = datasets.first_users(getattr(datasets, given.study)(given.folder), given.users)
        study = (ImpressionStudy if log.has_non_clicks else ClickStudy)(log)
        size = f"{given.users or 'all'} users"
    print(
        study.log, "| training, validation and test rows:", *np.bincount(study.split.parts[study.log.shown])
    )
    groups = {"paper": PAPER, "ablations": ABLATED}
    models = [model for word in given.models for model in groups.get(word, [word])]
    fits = Fits(study, given.work / given.study / size, given.threads)
    report(fits, models, given.seeds, TEST if given.test else VALIDATION)


if __name__ == "__main__":
    main()
