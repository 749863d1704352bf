"""`--decay` in the closed loop, beside re-rankers that space items by their embeddings. It is all simulated.

    python -m benchmarks.diversity [--rows N] [SEED ...]

Every arm re-orders production's own candidates on an `app` feed. The items of one slate do not tire a
simulated user of each other, so spacing them can pay only through later slates. Real users may mind more.
"""

import argparse

import numpy as np

from benchmarks.feeds import varied_app
from wearout import Arm, Policy, Rule
from wearout.simulation.loop import play
from wearout.simulation.pairing import outcomes
from wearout.simulation.sequel import sequel_to
from wearout.simulation.settings import TRIAL_DAYS, FeedSettings
from wearout.simulation.table import LogTables


def mmr(relevance, similarity, slots, weight):
    """Maximal marginal relevance: each pick pays `weight` times its greatest similarity to an earlier one."""
    picks, nearest = [], np.zeros(len(relevance))
    for _ in range(slots):
        worth = relevance - weight * nearest
        worth[picks] = -np.inf
        picks.append(int(worth.argmax()))
        nearest = np.maximum(nearest, similarity[picks[-1]])
    return picks


def dpp(relevance, similarity, slots, weight):
    """Greedy MAP of a determinantal point process: each pick gains `weight` times the log of its volume."""
    picks, residual = [], similarity.copy()
    for _ in range(slots):
        worth = relevance + weight * np.log(np.maximum(residual.diagonal(), 1e-9))
        worth[picks] = -np.inf
        picks.append(int(worth.argmax()))
        column = residual[picks[-1]]
        residual = residual - np.outer(column, column) / max(column[picks[-1]], 1e-9)
    return picks


def spaced(method, weight, vectors):
    def scores(world, visit):
        own, slots = vectors[visit.item_id], min(visit.slots, len(visit.item_id))
        ordered = np.zeros(len(own))
        ordered[method(visit.upstream_score, own @ own.T, slots, weight)] = np.arange(slots, 0, -1)
        return ordered

    return Arm(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[801, 802, 803])
    parser.add_argument("--rows", type=int, default=100_000)
    given = parser.parse_args()
    for seed in given.seeds:
        # Categories tire here, so that decay has something to win.
        sequel = sequel_to(
            FeedSettings(**varied_app(seed, rows=given.rows, category_strength=0.05)), TRIAL_DAYS
        )
        vectors = LogTables(sequel.scenario).items()["embedding"].to_numpy().astype(np.float64)
        arms = {
            "production": Arm(),
            **{f"decay {factor}": Arm(policy=Policy(decay=factor)) for factor in (0.9, 0.7)},
            **{f"MMR {weight}": spaced(mmr, weight, vectors) for weight in (0.3, 1)},
            **{f"DPP {weight}": spaced(dpp, weight, vectors) for weight in (0.1, 0.4)},
            "similar 3 per 7d": Arm(
                policy=Policy(rules=[Rule(by="similar", max=3, per="7d", where={"kind": "story"})])
            ),
        }
        print(f"seed {seed}: expected clicks against production")
        for name, outcome in outcomes({name: play(sequel, arm) for name, arm in arms.items()}).items():
            if change := outcome.changes.get("expected_clicks"):
                print(
                    f"  {name:18}{change.value:+6.1%} ({change.low:+.1%} to {change.high:+.1%})", flush=True
                )


if __name__ == "__main__":
    main()
