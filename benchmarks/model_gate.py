"""How often the server's paired test refuses an honest retrain, and a model trained on shuffled labels.

    python -m benchmarks.model_gate [--rows N] [--feeds N] [--models NAME ...]

All feeds are simulated. The served model is trained on the first 60% of a feed's time. The new one is trained
on the first 80%, which leaves events that neither has seen, or on the same rows as the served one, in a store
that holds nothing newer.
"""

import argparse
from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
import polars as pl

import wearout
from wearout.serving.gate.paired_test import paired_test

FIRST_SEED = 20
"""The test's tolerances were chosen on feeds with lower seeds."""
COLUMNS = ["user_id", "item_id", "timestamp", "impression_id", "position", "category", "clicked"]


def simulated_feed(rows, seed, **settings):
    return wearout.simulate(rows=rows, seed=seed, **settings).frame.select(COLUMNS)


def strong_signal_feed(rows, seed):
    """Random slates of ten, of 300 items whose click rates differ widely and fall with each repeat."""
    chance, slates = np.random.default_rng(seed), rows // 10
    frame = pl.DataFrame(
        {
            "user_id": chance.integers(slates // 20, size=slates).repeat(10),
            "item_id": chance.random((slates, 300)).argsort()[:, :10].ravel(),
            "timestamp": np.sort(1_735_689_600 + chance.integers(21 * 86_400, size=slates)).repeat(10),
            "position": np.tile(np.arange(1, 11), slates),
        }
    )
    repeats = frame.select(pl.int_range(pl.len()).over("user_id", "item_id")).to_series().to_numpy()
    rates = chance.beta(0.6, 3, 300)[frame["item_id"]] * 0.5**repeats / frame["position"].to_numpy() ** 0.3
    return frame.with_columns(clicked=chance.random(len(frame)) < rates, category=pl.col("item_id") % 10)


FEEDS = {
    "slates of ten": simulated_feed,
    "slates of one": partial(simulated_feed, list_length=1),
    "strong position bias": partial(
        simulated_feed, ranker="personalised", ranker_noise=0.05, position_bias=1.2
    ),
    "strong signal": strong_signal_feed,
}


def tests_on(feed, model, seed):
    """The paired test of each kind of new model, on each kind of store."""
    old, newer = (feed.filter(pl.col("timestamp") <= pl.col("timestamp").quantile(q)) for q in (0.6, 0.8))
    served = wearout.train(old, model).ranker
    for stored, training in ((feed, newer), (old, old)):
        labels = {
            "90% of users": training.filter(pl.col("user_id").hash(seed) % 10 > 0),
            "half of users": training.filter(pl.col("user_id").hash(seed) % 2 > 0),
            "shuffled": training.with_columns(pl.col("clicked").shuffle(seed)),
        }
        for kind, rows in labels.items():
            new = wearout.train(rows, model, seed=1).ranker
            yield kind, paired_test(served, new, wearout.read_log(stored))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--feeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=["far", "far-plus"])
    given = parser.parse_args()
    results = defaultdict(list)
    for (shape, make), seed in product(FEEDS.items(), range(FIRST_SEED, FIRST_SEED + given.feeds)):
        feed = make(given.rows, seed)
        for model in given.models:
            for kind, test in tests_on(feed, model, seed):
                results[shape, kind].append(test)
    print("| feed | new model | refused | served AUC | largest loss let through |\n|---|---|---|---|---|")
    for case, tests in results.items():
        run = [test for test in tests if test]
        passed = [test.loss.value for test in run if not test.is_clearly_worse]
        auc, refused = np.mean([test.served_auc for test in run]), len(run) - len(passed)
        largest = f"{max(passed):.3f}" if passed else ""
        print(f"| {' | '.join(case)} | {refused} of {len(tests)} | {auc:.2f} | {largest} |")


if __name__ == "__main__":
    main()
