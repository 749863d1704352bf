"""The list metrics beside a per-list scikit-learn loop.

The loop would take an hour on all the lists, so it is timed on the first few thousand and scaled.

    python -m benchmarks.metrics [ROWS]
"""

import sys

import numpy as np
from sklearn.metrics import average_precision_score, ndcg_score, roc_auc_score

from benchmarks.timing import best_of
from wearout.metrics.ranking import CUTOFFS, slate_metrics

LIST_LENGTH, LOOPED_LISTS = 15, 2000


def looped(scores, clicked):
    found = []
    for score, label in zip(scores.reshape(-1, LIST_LENGTH), clicked.reshape(-1, LIST_LENGTH), strict=True):
        if label.any():
            ndcg = [ndcg_score([label], [score], k=k) for k in CUTOFFS]
            found.append((roc_auc_score(label, score), average_precision_score(label, score), *ndcg))
    return np.mean(found, axis=0)


def main(rows):
    random = np.random.default_rng(0)
    scores = random.normal(size=rows // LIST_LENGTH * LIST_LENGTH)
    clicked = random.random(len(scores)) < 0.1 / (1 + np.exp(-scores)) * 2
    offsets = np.arange(0, len(scores) + 1, LIST_LENGTH)
    ours, found = best_of(lambda: slate_metrics(scores, clicked, offsets))
    part = LOOPED_LISTS * LIST_LENGTH
    theirs, expected = best_of(lambda: looped(scores[:part], clicked[:part]), runs=1)
    names = ("list_auc", "map", *(f"ndcg@{k}" for k in CUTOFFS))
    np.testing.assert_allclose([np.nanmean(found[name][:LOOPED_LISTS]) for name in names], expected)
    theirs *= len(scores) / part
    print(f"{len(scores):,} rows: wearout {ours:.3f} s, scikit-learn {theirs:.0f} s: {theirs / ours:,.0f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 6_000_000)
