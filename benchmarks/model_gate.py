"""How often the server's paired test refuses an honest retrain, and a model trained on shuffled labels.

    python -m benchmarks.model_gate [--rows N] [--feeds N]

All feeds are simulated. The served model is trained on the first 60% of a feed's time. The new one is trained
on the first 80%, which leaves events that neither has seen, or on the same rows as the served one, in a store
that holds nothing newer.
"""

import argparse
from collections import defaultdict

import numpy as np
import polars as pl

import wearout
from wearout.serving.gate.paired_test import paired_test

SHAPES = {
    "slates of ten": {},
    "slates of one": {"list_length": 1},
    "strong position bias": {"ranker": "personalised", "ranker_noise": 0.05, "position_bias": 1.2},
}
FIRST_SEED = 20
"""The test's tolerances were chosen on feeds with lower seeds."""
COLUMNS = ["user_id", "item_id", "timestamp", "impression_id", "position", "category", "clicked"]


def tests_on(feed, model, seed):
    """The paired test of each kind of new model, on each kind of store."""
    old, newer = (feed.filter(pl.col("timestamp") <= pl.col("timestamp").quantile(q)) for q in (0.6, 0.8))
    served = wearout.train(old, model).ranker
    for store, stored, training in (("newer events", feed, newer), ("training data only", old, old)):
        labels = {
            "honest": training.filter(pl.col("user_id").hash(seed) % 10 > 0),
            "shuffled": training.with_columns(pl.col("clicked").shuffle(seed)),
        }
        for kind, rows in labels.items():
            new = wearout.train(rows, model, seed=1).ranker
            yield store, kind, paired_test(served, new, wearout.read_log(stored))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--feeds", type=int, default=4)
    parser.add_argument("--model", default="far-plus")
    given = parser.parse_args()
    results = defaultdict(list)
    for shape, settings in SHAPES.items():
        for seed in range(FIRST_SEED, FIRST_SEED + given.feeds):
            feed = wearout.simulate(rows=given.rows, seed=seed, **settings).frame.select(COLUMNS)
            for store, kind, test in tests_on(feed, given.model, seed):
                results[shape, store, kind].append(test)
    print("| feed | store | new model | refused | served AUC | losses |\n|---|---|---|---|---|---|")
    for case, tests in results.items():
        run = [test for test in tests if test]
        refused = sum(test.is_clearly_worse for test in run)
        auc = np.mean([test.served_auc for test in run])
        losses = ", ".join(f"{test.loss.value:.2f}" for test in run)
        print(f"| {' | '.join(case)} | {refused} of {len(tests)} | {auc:.2f} | {losses} |")


if __name__ == "__main__":
    main()
