"""Whether the diagnosis tells the truth, on many simulated feeds.

python -m benchmarks.calibration [CHECK ...] [--seeds N]
"""

import argparse
from collections import Counter

import numpy as np
import polars as pl

from wearout.data.slices import slices_of
from wearout.diagnosis.pipeline import examine
from wearout.experiments.experiment import compare_arms
from wearout.features.sweep import RETENTION
from wearout.io.read import read_log
from wearout.simulation.feed import simulate

SHAPES = {
    "falling": {},
    "rising, then falling": {"item_fatigue": "rising"},
    "none": {"fatigue": False},
    "personalised, with base_score": {"ranker": "personalised"},
}


def item_fatigue(log):
    return examine(log, raw_curves=False).item_fatigue


def curves(seeds=5, rows=1_500_000):
    """The adjusted curve against the truth, at 1 to 5 earlier views."""
    for number, (name, settings) in enumerate(SHAPES.items()):
        errors, covered, raw = [], [], []
        for seed in range(seeds):
            feed = simulate(rows=rows, seed=1000 + 100 * number + seed, **settings)
            found, truth = item_fatigue(feed.log), feed.true_curve()[1:6]
            errors.append(found.adjusted[1:6] - truth)
            raw.append(found.raw[1:6] - truth)
            covered.append((found.low[1:6] <= truth) & (truth <= found.high[1:6]))
        print(
            f"{name}: worst error {np.abs(errors).max():.3f} (raw {np.abs(raw).max():.3f}), mean error "
            f"{np.mean(errors):+.3f}, {np.sum(covered)} of {np.size(covered)} intervals cover the truth"
        )


def false_alarms(seeds=100, rows=100_000):
    """Verdicts on feeds with no fatigue."""
    for withdrawn in (False, True):
        verdicts, raw, covered, caps = Counter(), [], [], 0
        for seed in range(seeds):
            feed = simulate(rows=rows, seed=2000 + seed, fatigue=False, withdraw_clicked=withdrawn)
            findings = examine(feed.log, raw_curves=False)
            found = findings.item_fatigue
            verdicts[found.verdict] += 1
            caps += findings.caps.suggested is not None
            raw.append(np.average(found.raw[6:], weights=found.rows[6:]))
            covered += [low <= 1 <= high for low, high in zip(found.low[1:6], found.high[1:6], strict=True)]
        print(
            f"no fatigue{', clicked items withdrawn' * withdrawn}: {dict(verdicts)}; {caps} caps suggested; "
            f"raw rate at 6+ views {np.mean(raw):.2f}; "
            f"{np.mean(covered):.1%} of {len(covered)} intervals cover 1"
        )


def same_arms(seeds=400, rows=100_000):
    """How often two identical arms differ significantly."""
    alarms = Counter()
    for seed in range(seeds):
        experiment = compare_arms(
            slices_of(simulate(rows=rows, seed=3000 + seed, arms=True).log), retention=RETENTION
        )
        alarms.update({name: change.significant for name, change in experiment.arms["B"].changes.items()})
        alarms["sizes"] += not experiment.sizes_as_planned
    print(f"{seeds} A/A tests:", ", ".join(f"{name} {count / seeds:.1%}" for name, count in alarms.items()))


def refits(seeds=100, rows=100_000):
    """The intervals' widths against those of a bootstrap that really resamples users and fits again."""
    feed = simulate(rows=rows, seed=4000)
    found, users = item_fatigue(feed.log), feed.frame["user_id"].unique().sort()
    logs = []
    for seed in range(seeds):
        drawn = users.sample(fraction=1, with_replacement=True, seed=seed).to_frame().with_row_index("copy")
        frame = (
            drawn.join(feed.frame, on="user_id").drop("user_id").select(pl.exclude("copy"), user_id="copy")
        )
        logs.append(np.log(item_fatigue(read_log(frame, groups=("author",))).adjusted[1:6]))
    widths = np.log(np.divide(found.high[1:6], found.low[1:6])) / (2 * 1.96 * np.std(logs, axis=0, ddof=1))
    print(f"interval width over that of {seeds} refits, at 1 to 5 views:", np.round(widths, 2))


if __name__ == "__main__":
    checks = {check.__name__: check for check in (curves, false_alarms, same_arms, refits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"Of {', '.join(checks)}; all by default.")
    parser.add_argument("--seeds", type=int)
    arguments = parser.parse_args()
    for name in arguments.checks or checks:
        checks[name](**({"seeds": arguments.seeds} if arguments.seeds else {}))
