"""FRec's training steps with 20 million items, beside 90,000: steps a second of CPU time, and peak memory.

python -m benchmarks.networks_scale [--items N] [--steps N]

Clicks are simulated, and spread evenly over all items, which is the worst case for the processor's caches.
The fit is a whole one, from mapped arrays to the exported graph, with an epoch of only `--steps` steps.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings
from wearout.rankers.neural.training.corpus import Corpus
from wearout.rankers.neural.training.process import TrainingJob
from wearout.rankers.neural.training.trainer import fit

USERS, CLICKS, CATEGORIES, WARM_UP = 20_000, 50, 2000, 5


def corpus_of(items: int, targets: int) -> Corpus:
    rng, rows = np.random.default_rng(0), np.arange(USERS * CLICKS)
    item = rng.integers(items, size=len(rows), dtype=np.int32)
    item_category = np.arange(items, dtype=np.int32) % CATEGORIES + 1

    def some(count: int) -> np.ndarray:
        chosen = np.sort(rng.choice(rows[rows % CLICKS > 0], count, replace=False))
        return np.column_stack((chosen, chosen - chosen % CLICKS, chosen))

    return Corpus(
        time=rows,
        click_time=rows,
        shown=np.ones(len(rows), bool),
        user=(rows // CLICKS).astype(np.int32),
        item=item,
        category=item_category[item],
        item_category=item_category,
        item_row=np.arange(1, items + 1),
        category_row=np.arange(CATEGORIES + 1),
        user_row=np.arange(1, USERS + 1),
        train=some(targets),
        validation=some(500),
        impressions=False,
    )


def measure(items: int, steps: int) -> float:
    settings, stamps = FrecSettings(epochs=1, device="cpu"), []
    job = TrainingJob(Frec.network, f"{FrecSettings.__module__}:FrecSettings", settings.model_dump(), 0, None)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        corpus_of(items, (WARM_UP + steps) * settings.batch_size).save(Path(folder))
        fitted = fit(job, Corpus.load(Path(folder)), {}, lambda *_: stamps.append(time.process_time()))
    rate = steps / (stamps[WARM_UP + steps - 1] - stamps[WARM_UP - 1])
    table, peak = fitted.weights["embeddings.items"].nbytes / 1e9, (fitted.peak_memory or 0) / 1e9
    print(
        f"{items:>11,} items: {rate:.1f} steps of {settings.batch_size} a second of CPU time; "
        f"table {table:.2f} GB, peak memory {peak:.2f} GB",
        flush=True,
    )
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=20_000_000)
    parser.add_argument("--steps", type=int, default=40)
    given = parser.parse_args()
    small = measure(90_000, given.steps)
    print(f"A step takes {small / measure(given.items, given.steps):.2f}x as long with more items")


if __name__ == "__main__":
    main()
