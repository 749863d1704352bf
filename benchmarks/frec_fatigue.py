"""Whether FRec learns fatigue, on simulated feeds with random exposure: one with fatigue and one without.

python -m benchmarks.frec_fatigue [--rows N] [--seed N] [--set KEY=VALUE ...]
"""

import argparse
from dataclasses import dataclass, replace
from pkgutil import resolve_name

import numpy as np
import torch

from wearout.cli.options import pairs
from wearout.data.log import NEVER
from wearout.features.batch import Batch, Past
from wearout.features.windows import HistoryRanges
from wearout.rankers.base import Training
from wearout.rankers.neural.models.frec import augment
from wearout.rankers.neural.ranker import Frec
from wearout.rankers.neural.settings import FrecSettings
from wearout.rankers.neural.training.corpus import Corpus
from wearout.rankers.neural.training.trainer import Trainer
from wearout.simulation.feed import simulate
from wearout.training.model_selector import training_on_all

REPEATS = 5
FEED = {"ranker": "random", "catalogue": 60, "new_items_per_day": 0, "click_rate": 0.2, "item_strength": 0.4}


@dataclass(frozen=True)
class Contrast:
    rising: float
    """The share of augmentations with f' > f, on validation rows, in evaluation mode."""
    spread: float
    """The standard deviation of tanh(f) among a history's candidates, averaged over histories."""

    def __str__(self) -> str:
        return f"f' > f in {self.rising:.1%} of augmentations; spread of tanh(f) {self.spread:.3f}"


def contrast(ranker: Frec, training: Training) -> Contrast:
    trainer = Trainer(
        resolve_name(ranker.network),
        ranker.settings,
        Corpus.of(training, ranker.settings),
        0,
        torch.device("cpu"),
    )
    network, rng, rises, spreads = trainer.network.eval(), np.random.default_rng(0), [], []
    network.load_state_dict({name: torch.tensor(array) for name, array in ranker.weights.items()})
    with torch.no_grad():
        for which in trainer.validation.steps(rng)[:4]:
            step = trainer.tensors(trainer.validation.sample(which, rng), rng, 0)
            encoding, mask = (
                network.encode(step.history, step.candidates),
                step.history.mask[:, -ranker.settings.window :],
            )
            replaced = augment(mask, network.repeats(step.history, step.candidates)[:, 0], 4)
            rises.append(network.fatigue_increase(encoding.event_fatigue[:, 0], replaced, mask)[mask[:, -1]])
            spreads.append(network.mean_fatigue(encoding, step.history).tanh().std(1)[mask[:, -1]])
    return Contrast((torch.cat(rises) > 0).float().mean().item(), torch.cat(spreads).mean().item())


def scores_by_repeats(ranker: Frec, training: Training, cases: int = 500) -> np.ndarray:
    """The mean score as 0, 1, ... ignored events in a full window are replaced by the candidate itself."""
    rng, window = np.random.default_rng(0), ranker.settings.window
    batch = training.history.own(training.validation)
    past, histories = batch.past, HistoryRanges.of(batch, ranker.memory)
    scores = []
    for history in rng.permutation(np.flatnonzero(histories.stop - histories.start >= window)):
        events, candidate = (
            slice(histories.start[history], histories.stop[history]),
            batch.candidates[histories.offsets[[history]]],
        )
        own = Past(
            *(getattr(past, name)[events].copy() for name in ("time", "click_time", "shown", "item")),
            {name: past.column(name)[events].copy() for name in ("category", "position")},
        )
        ignored = np.flatnonzero(own.click_time[-window:] == NEVER) - window
        if candidate.item[0] in own.item[-window:] or len(ignored) < REPEATS:
            continue
        asked = replace(
            Batch.for_user(own, candidate, batch.items), users=batch.users[histories.user[[history]]]
        )
        scores.append([ranker.score(asked)[0]])
        for slot in rng.permutation(ignored)[:REPEATS]:
            own.item[slot], own.category[slot] = candidate.item[0], candidate.category[0]
            scores[-1].append(ranker.score(asked)[0])
        if len(scores) == cases:
            break
    return np.mean(scores, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=150_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append")
    given = parser.parse_args()
    settings = FrecSettings.model_validate(pairs(given.set, "--set"))
    for fatigue in (True, False):
        training = training_on_all(
            simulate(rows=given.rows, seed=given.seed, fatigue=fatigue, **FEED).log, given.seed
        )
        ranker = Frec.fit(training, settings)
        found, scores = contrast(ranker, training), scores_by_repeats(ranker, training)
        print("With fatigue:" if fatigue else "Without fatigue:")
        print("  validation GAUC by epoch:", *(f"{epoch.validation:.4f}" for epoch in ranker.epochs))
        print(" ", found)
        print(
            f"  change in score at 1 to {REPEATS} repeats:",
            *(f"{change:+.3f}" for change in scores[1:] - scores[0]),
            flush=True,
        )


if __name__ == "__main__":
    main()
