"""FRec beside plain PyTorch, on a simulated click log shaped like the paper's Taobao set.

    python -m benchmarks.frec_speed [train] [plus] [score]

"Plain" is the same network in float32 with one row for each candidate, padded histories and dense Adam.
The two take turns, so that a change in the machine's speed falls on both.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name

import numpy as np
import polars as pl
import torch

from wearout.data.log import Log
from wearout.evaluation.catalogue import offering
from wearout.features.batch import Batch, Candidates
from wearout.features.windows import HistoryRanges
from wearout.io.read import read_log
from wearout.rankers.base import Training
from wearout.rankers.neural.models.frec import FrecNetwork, augment
from wearout.rankers.neural.network import History, Items
from wearout.rankers.neural.ranker import Frec, FrecPlus
from wearout.rankers.neural.settings import FrecPlusSettings, FrecSettings
from wearout.rankers.neural.training.corpus import Corpus
from wearout.rankers.neural.training.examples import ClickExamples, MiniBatch
from wearout.rankers.neural.training.trainer import Trainer, torch_threads

ITEMS, USERS, ROUNDS = 90_000, 12_000, 3


def click_log() -> Log:
    """Users with 10 or more clicks, 55 on average, on items whose popularity follows a power law."""
    rng = np.random.default_rng(0)
    lengths = 10 + rng.lognormal(np.log(45) - 0.32, 0.8, USERS).astype(int)
    popularity = 1 / (np.arange(ITEMS) + 20) ** 0.7
    drawn = rng.choice(ITEMS, lengths.sum() - ITEMS, p=popularity / popularity.sum())
    item = rng.permutation(np.append(np.arange(ITEMS), drawn))
    columns = {"user_id": np.repeat(np.arange(USERS), lengths), "item_id": item, "category": item % 2000}
    return read_log(pl.DataFrame(columns | {"timestamp": 1_700_000_000 + np.arange(len(item))}))


class Plain:
    def __init__(self, trainer: Trainer):
        self.corpus, self.network = trainer.corpus, FrecNetwork(trainer.settings, trainer.network.sizes)
        self.optimizer = torch.optim.Adam(self.network.parameters(), weight_decay=trainer.settings.l2)
        self.examples = ClickExamples(self.corpus, self.corpus.train, trainer.settings, trim=False)

    def embed(self, item: np.ndarray, category: np.ndarray) -> Items:
        tables = self.network.embeddings
        rows = (
            torch.from_numpy(self.corpus.item_row[item]),
            torch.from_numpy(self.corpus.category_row[category]),
        )
        parts = map(torch.nn.functional.embedding, rows, (tables.items, tables.categories))
        return Items(torch.cat(list(parts), -1), *rows)

    def rows(self, sample: MiniBatch) -> tuple[History, Items]:
        event = np.repeat(sample.windows.event, sample.item.shape[1], axis=0)
        past, mask = (
            self.embed(self.corpus.item[event], self.corpus.category[event]),
            torch.from_numpy(event >= 0),
        )
        history = History(mask, past.key, past.category, *[torch.empty(0)] * 4)
        history.vectors = past.vectors
        return history, self.embed(sample.item.reshape(-1, 1), sample.category.reshape(-1, 1))

    def take_step(self, step: np.ndarray, rng: np.random.Generator) -> None:
        network, (history, candidates) = self.network, self.rows(self.examples.sample(step, rng))
        encoding = network.encode(history, candidates)
        fatigue = network.mean_fatigue(encoding, history)
        scores = network.penalised_scores(encoding.features, fatigue).reshape(len(step), -1)
        positives = slice(None, None, scores.shape[1])
        mask = history.mask[positives, -network.settings.window :]
        replaced = augment(mask, network.repeats(history, candidates)[positives, 0], 4)
        rises = network.fatigue_increase(encoding.event_fatigue[positives, 0], replaced, mask)
        contrast = torch.nn.functional.pad(-rises, (1, 0)).logsumexp(1).mean()
        self.optimizer.zero_grad()
        (network.settings.alpha * contrast - scores.log_softmax(1)[:, 0].mean()).backward()
        self.optimizer.step()


def seconds_each(work: Callable[..., object], inputs: list) -> float:
    started = time.perf_counter()
    for given in inputs:
        work(given)
    return (time.perf_counter() - started) / len(inputs)


def time_training(trainer: Trainer, plain: Plain) -> None:
    rng = np.random.default_rng(0)
    steps = trainer.examples.steps(rng)
    lengths = np.concatenate([(plain.examples.sample(s, rng).windows.event >= 0).sum(1) for s in steps[:20]])
    print(f"Mean history: {lengths.mean():.0f} of 100; window: {lengths.clip(max=40).mean():.0f} of 40.")
    turns = []
    for turn in range(ROUNDS + 1):  # The first one warms up.
        some = steps[20 * turn :][: 20 if turn else 2]
        with torch_threads(trainer.threads):
            tuned = seconds_each(lambda step: trainer.take_step(step, rng), some)
        turns.append((seconds_each(lambda step: plain.take_step(step, rng), some[:4]), tuned))
    slow, fast = len(steps[0]) / np.median(turns[1:], axis=0)
    print(f"Training, positives a second: plain {slow:,.0f}, wearout {fast:,.0f}: {fast / slow:.1f}x")


def time_frec_plus(frec: Trainer) -> None:
    """`frec-plus` beside FRec, each with its default settings, on the same steps."""
    plus = Trainer(resolve_name(FrecPlus.network), FrecPlusSettings(), frec.corpus, 0, frec.device)
    rng = np.random.default_rng(0)
    steps = frec.examples.steps(rng)
    with torch_threads(frec.threads):
        turns = [
            [seconds_each(partial(each.take_step, rng=rng), steps[20 * turn :][:20]) for each in (frec, plus)]
            for turn in range(ROUNDS + 1)
        ]
    frec_rate, plus_rate = len(steps[0]) / np.median(turns[1:], axis=0)
    print(
        f"Positives a second: frec {frec_rate:,.0f}, frec-plus {plus_rate:,.0f}: {plus_rate / frec_rate:.1f}x"
    )


def time_scoring(log: Log, plain: Plain) -> None:
    """A request of 100 candidates on one thread. Ours starts from raw events; plain from ready windows."""
    rng, corpus = np.random.default_rng(0), plain.corpus
    few = np.arange(len(log)) < 200
    ranker = Frec.fit(Training(log, few, np.zeros(len(log), bool)), FrecSettings(epochs=1))
    torch.set_num_threads(1)
    plain.network.eval()
    everything, items, graph = Batch.of(log), Candidates.of(log), ranker.scorer.graphs["scores"]
    full = np.flatnonzero(corpus.train[:, 2] - corpus.train[:, 1] >= 100)
    for name, pool in (("uneven", len(corpus.train)), ("full", full)):
        samples, batches, feeds = [], [], []
        for target in rng.choice(pool, 100):
            row, chosen = corpus.train[target, 0], rng.integers(len(log), size=(1, 100))
            sample = plain.examples.sample(np.array([target]), rng)
            samples.append(replace(sample, item=corpus.item[chosen], category=corpus.category[chosen]))
            batches.append(batch := offering(everything, slice(row, row + 1), items, chosen))
            feeds.append(
                ranker.scorer.inputs(
                    graph, batch, HistoryRanges.of(batch, None), slice(None), np.arange(100)[None]
                )
            )
        with torch.inference_mode():
            turns = [
                (
                    seconds_each(lambda sample: plain.network(*plain.rows(sample)), samples[:30]),
                    seconds_each(ranker.score, batches),
                    seconds_each(graph.run, feeds),
                )
                for _ in range(ROUNDS + 1)
            ]
        slow, fast, bare = 1000 * np.median(turns[1:], axis=0)
        print(
            f"Scoring, {name}, ms: plain {slow:.2f}, wearout {fast:.2f} (ONNX {bare:.2f}): {slow / fast:.1f}x"
        )


def main(parts: list[str]) -> None:
    log, settings = click_log(), FrecSettings()
    corpus = Corpus.of(Training(log, np.ones(len(log), bool), np.zeros(len(log), bool)), settings)
    trainer = Trainer(resolve_name(Frec.network), settings, corpus, 0, torch.device("cpu"))
    plain = Plain(trainer)
    if "train" in parts:
        time_training(trainer, plain)
    if "plus" in parts:
        time_frec_plus(trainer)
    if "score" in parts:
        time_scoring(log, plain)


if __name__ == "__main__":
    main(sys.argv[1:] or ["train", "plus", "score"])
