"""The accuracy of `auto` and its candidates, on real logs and against the truth of simulated ones.

python -m benchmarks.rankers real FOLDER     # FOLDER holds kuairand/ and ranklens/
python -m benchmarks.rankers earlier FOLDER MODELS   # against MODELS/kuairand and MODELS/ranklens
python -m benchmarks.rankers simulated [ROWS]
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import wearout
from benchmarks.feeds import JUDGED
from wearout.data.log import HOUR
from wearout.evaluation.compare import Comparison
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.summary import with_interval
from wearout.metrics.ranking import slate_metrics
from wearout.training.specs import model_specs

# Trees stop early on the newest tenth of the first three quarters; the last quarter is the test.
PROTOCOL = Protocol(fractions=(67.5, 7.5, 25))


def real(folder):
    kuairand = {"source": folder / "kuairand", "format": "kuairand"}
    for title, reading, models in (
        ("KuaiRand", kuairand, ["ctr", "discount", "far", "far-plus", "fusion", "auto"]),
        (
            "KuaiRand with tab and duration_ms",
            kuairand | {"features": ["tab", "duration_ms"]},
            ["ctr", "far-plus", "auto"],
        ),
        (
            "RankLens",
            {"source": folder / "ranklens", "format": "metarank"},
            ["ctr", "discount", "far", "far-plus", "auto"],
        ),
    ):
        log = wearout.read_log(**reading)
        comparison = Comparison(log, PROTOCOL, seed=0)
        comparison.add(
            model_specs(models, log, {})
            | {"far, paper": model_specs(["far"], log, {"preset": "paper"})["far"]}
        )
        found = comparison.results(rivals=["far"])
        print(f"\n{title}: {found.headline}")
        show(found)


def against_earlier(folder, models):
    """`auto` against saved models that were trained on the first three quarters of the same logs."""
    for name, reading in (
        (
            "kuairand",
            {"format": "kuairand", "groups": ["author_id", "tag"], "outcomes": ["is_hate", "long_view"]},
        ),
        ("ranklens", {"format": "metarank", "groups": ["genres", "tags", "actors", "director"]}),
    ):
        entries = {"earlier": models / name, "ctr": "ctr", "auto": "auto"}
        found = wearout.compare(
            folder / name, entries, baseline="earlier", fractions=PROTOCOL.fractions, **reading
        ).results
        print(f"\n{name}: {found.headline}, {found.split.test_rows:,} test rows")
        show(found)


def show(found):
    for label, model in found.models.items():
        gains = (
            f"over {rival} {with_interval(gain[found.headline].difference, '+.4f')}"
            for rival, gain in model.gains.items()
        )
        print(f"{label:11} {model.model:9} {model.metrics[found.headline]:.4f}", *gains, sep="  ", flush=True)


def without_taste(feed):
    """The truth with users' tastes averaged away: every item's true appeal at the time, and true fatigue."""
    log, truth = feed.log, feed.truth
    fatigue = truth.item_fatigue * truth.category_fatigue
    rows = pl.DataFrame({"user": log.user.codes, "item": log.item.codes, "period": log.time // (2 * HOUR)})
    interest = pl.col("interest") - pl.col("interest").mean().over("user")
    rows = rows.with_columns(interest=np.log(truth.position_free / fatigue)).with_columns(interest)
    return rows.select(pl.mean("interest").over("item", "period").exp())["interest"].to_numpy() * fatigue


def simulated(rows, feeds=JUDGED, models=("ctr", "discount", "far", "far-plus", "auto"), settings=None):
    """The share of the MRR gap between `ctr` and the true position-free chances that each model closes."""
    for name, feed_settings in feeds.items():
        feed = wearout.simulate(rows=rows, **feed_settings)
        comparison = Comparison(feed.log, Protocol(), seed=0)
        comparison.add(model_specs(models, feed.log, settings or {}))
        evaluator = comparison.evaluator

        def mrr(scores, evaluator=evaluator):
            offsets = evaluator.log.slate_offsets(evaluator.rows)
            return np.nanmean(slate_metrics(scores, evaluator.clicked, offsets, ())["mrr"])

        found = {label: mrr(runs[0].scores) for label, runs in comparison.runs.items()}
        floor, ceiling = found.pop("ctr"), mrr(feed.truth.position_free[evaluator.rows])
        found["all but taste"] = mrr(without_taste(feed)[evaluator.rows])
        shares = (f"{label} {(value - floor) / (ceiling - floor):.0%}" for label, value in found.items())
        chosen = comparison.runs[models[-1]][0].fitted.ranker.name
        print(f"{name:13} ctr {floor:.4f}  truth {ceiling:.4f}", *shares, f"({chosen})", sep="  ", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "real":
        real(Path(sys.argv[2]))
    elif sys.argv[1] == "earlier":
        against_earlier(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        simulated(int(sys.argv[2]) if len(sys.argv) > 2 else 3_000_000)
