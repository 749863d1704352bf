"""One epoch of FRec on all of Globo's clicks: its time and memory, and how well the interests retrieve.

python -m benchmarks.frec_globo FOLDER [--users N] [--save MODEL]
"""

import argparse
import resource
import time

import numpy as np

from benchmarks.datasets import globo
from wearout.api.recommend import recommend
from wearout.rankers.base import Training
from wearout.rankers.bundle import save_ranker
from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--users", type=int)
    parser.add_argument("--save")
    given = parser.parse_args()
    log = globo(given.folder, given.users)
    started = time.perf_counter()
    ranker = Frec.fit(Training(log, log.shown, np.zeros(len(log), bool)), FrecSettings(epochs=1))
    whole, epoch = time.perf_counter() - started, ranker.epochs[0].seconds
    positives = len(log) - len(log.user_offsets) + 1
    print(f"{log}, {len(ranker.item_ids):,} items")
    print(
        f"One epoch: {epoch:.0f} s, {positives / epoch:,.0f} positives a second; the whole fit: {whole:.0f} s"
    )
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"Peak memory: {own / 1e9:.2f} GB here, {ranker.peak_memory / 1e9:.2f} GB in the training process",
        flush=True,
    )
    if given.save:
        save_ranker(ranker, given.save)

    some, found = log.take(slice(0, log.user_offsets[:51][-1])), []
    for exact in (False, True):
        started = time.perf_counter()
        found.append(recommend(ranker, some, exact=exact))
        print(
            f"Top 10 for 50 users, {'exact' if exact else 'retrieved'}: {time.perf_counter() - started:.2f} s"
        )
    both = found[0].join(found[1], on=["user_id", "item_id"])
    print(f"Retrieval finds {len(both) / len(found[1]):.1%} of the exact top 10")


if __name__ == "__main__":
    main()
