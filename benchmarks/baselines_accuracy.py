"""The accuracy of FRec and its 13 baselines on public click logs, for docs/benchmarks.md.

    python -m benchmarks.baselines_accuracy {movielens,globo,beauty} FOLDER --work DIR

Each network is trained once for a seed, and tested under each protocol. Finished fits are kept in DIR, so a
rerun goes on where the last one stopped.
"""

import argparse
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch  # noqa: F401  Networks then train in this process, which saves a start-up for each.

from benchmarks import datasets
from wearout.evaluation.compare import Comparison
from wearout.evaluation.papers.frec_tables import NETWORKS
from wearout.evaluation.papers.variants import ABLATIONS
from wearout.evaluation.protocol import Protocol
from wearout.training.specs import model_specs

SHARED = {"history_length": 20, "learning_rate": 0.003, "epochs": 6, "patience": 2}
"""What all fourteen networks are given. Everything else is each one's default."""

GLOBO_USERS = 1000

BEAUTY = {
    **{"width": 64, "history_length": 50, "sampler": "uniform", "shared_negatives": 512, "id_dropout": 0},
    **{"batch_size": 1024, "learning_rate": 0.003, "epochs": 15, "patience": 3},
    **{"stop_on": "mrr", "validation_negatives": 99, "validation_examples": 5000},
}


@dataclass(frozen=True)
class Study:
    read: Callable
    protocols: dict[str, Protocol]
    metrics: dict[str, tuple[str, ...]]
    """To print, for each protocol."""
    entries: dict[str, tuple]
    """By label: a model's name, then its settings. Among several, validation data chooses."""


_PAPER = Protocol(split="per-user", seeds=3)
_ALIKE = {name: (name, SHARED) for name in NETWORKS}
_ABLATED = {f"frec {label}": ("frec", SHARED | change) for label, change in ABLATIONS.items()}
_LAST_ITEM = Protocol(split="leave-one-out", sampler="unseen-uniform", negatives=99, cutoffs=(10,))

STUDIES = {
    "movielens": Study(
        datasets.movielens,
        {"popular": _PAPER, "unseen": replace(_PAPER, sampler="unseen-popularity")},
        {"popular": ("gauc", "ndcg@4", "mrr"), "unseen": ("gauc", "mrr")},
        _ALIKE | _ABLATED,
    ),
    "globo": Study(
        partial(datasets.globo, users=GLOBO_USERS),
        {"popular": replace(_PAPER, seeds=1)},
        {"popular": ("auc", "gauc", "ndcg@4", "mrr")},
        _ALIKE | _ABLATED,
    ),
    "beauty": Study(
        datasets.beauty,
        {"sampled": _LAST_ITEM, "catalogue": replace(_LAST_ITEM, catalogue=True)},
        dict.fromkeys(("sampled", "catalogue"), ("hr@10", "ndcg@10")),
        {
            name: (name, *(BEAUTY | {"dropout": dropout} for dropout in (0.5,)))
            for name in ("sasrec", "gru4rec")
        },
    ),
}


def table(study, comparisons, labels):
    """Means over the seeds. Each protocol's last metric has half its 95% interval over users."""
    lines = [
        ["Network", "Validation"],
        *([label, f"{validation(comparisons, label):.4f}"] for label in labels),
    ]
    for name, comparison in comparisons.items():
        found, metrics = comparison.results(), study.metrics[name]
        lines[0] += [f"{name} {metric}" for metric in metrics]
        for line in lines[1:]:
            model = found.models[line[0]]
            line += [f"{model.metrics[metric]:.4f}" for metric in metrics]
            line[-1] += f" ± {np.diff(model.intervals[metrics[-1]])[0] / 2:.3f}"
    lines[0] += ["Epochs"]
    for line in lines[1:]:
        line += [f"{found.models[line[0]].epochs:.1f}"]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def best_epoch(fitted):
    """The validation score that stopped a fit."""
    return max(epoch.validation for epoch in fitted.ranker.epochs)


def validation(comparisons, label):
    return np.mean([best_epoch(trial.fitted) for trial in next(iter(comparisons.values())).runs[label]])


def gains(comparisons):
    """FRec's MRR less each other entry's, with the p-values over users and over seeds."""
    for name, comparison in comparisons.items():
        if "frec" in comparison.runs:
            for rival, by_metric in (
                comparison.results(rivals=list(comparison.runs)).models["frec"].gains.items()
            ):
                gain = by_metric["mrr"]
                seeds = "" if gain.seed_p_value is None else f", {gain.seed_p_value:.2g} over seeds"
                yield f"{name}: frec - {rival} = {gain.difference.value:+.4f}, p {gain.p_value:.2g}{seeds}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("folder")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", type=lambda text: text.split(","))
    parser.add_argument("--seeds", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("wearout").setLevel(logging.INFO)
    study = STUDIES[arguments.study]
    log, labels = study.read(arguments.folder), arguments.models or list(study.specs)
    comparisons = {
        name: Comparison(log, replace(protocol, seeds=arguments.seeds or protocol.seeds), 0, arguments.work)
        for name, protocol in study.protocols.items()
    }
    for label in labels:
        name, *settings = study.specs[label]
        selector = next(iter(comparisons.values())).selectors[0]
        tried = [model_specs([name], log, values)[name] for values in settings]
        scores = [best_epoch(selector.fit(spec)) for spec in tried]
        if len(tried) > 1:
            print(f"{label}, on validation data:", *(f"{score:.4f}" for score in scores))
        for comparison in comparisons.values():
            comparison.add({label: tried[np.argmax(scores)]})
    print(comparison.results().split, table(study, comparisons, labels), *gains(comparisons), sep="\n")


if __name__ == "__main__":
    main()
