"""`run` against production on raw `app` logs. Everything here is simulated.

    python -m benchmarks.production forecast [--rows N] SEED ...   # the forecast against the true gain
    python -m benchmarks.production optimal [--rows N] SEED ...    # the same, where production is optimal
    python -m benchmarks.production loop [--rows N] [--days N] SEED ...   # the model in the closed loop

Each seed draws an app with assumptions of its own. Settings were tuned on seeds under 100.
"""

import argparse
import logging

import numpy as np
import polars as pl

import wearout
from benchmarks.feeds import varied_app
from wearout.evaluation.compare import Comparison
from wearout.evaluation.production.baseline import Baseline
from wearout.evaluation.production.verdict import against_production
from wearout.evaluation.protocol import Protocol
from wearout.simulation.loop import Arm, play
from wearout.simulation.sequel import sequel_to
from wearout.simulation.settings import FeedSettings
from wearout.training.specs import ranker_specs

TRUE_FATIGUE = pl.fold(1.0, lambda a, b: a * b, pl.selectors.ends_with("_fatigue"))
ATTENTION = pl.col("true_probability") / pl.col("true_position_free")


def forecast(log, truth):
    """The results that `run` gives for `far-plus`, and its true gain on the same test slates.

    `truth` holds the log's rows, with their true columns, in the order in which they were read.
    """
    comparison, baseline = Comparison(log, Protocol(), seed=0), Baseline.of(log)
    comparison.add(ranker_specs([baseline.label, "far-plus"], log, {}))
    tested = truth[np.argsort(np.argsort(log.source_row))[comparison.evaluator.rows]]
    assert (tested["clicked"].to_numpy() == comparison.evaluator.clicked).all()

    def true_clicks(label):
        slot = pl.col("score").rank("ordinal", descending=True) - 1
        clicks = (pl.col("true_position_free") * ATTENTION.gather(slot)).over("impression_id")
        return tested.with_columns(score=comparison.runs[label][0].scores).select(clicks.sum()).item()

    true_gain = true_clicks("far-plus") / true_clicks(baseline.label) - 1
    return against_production(comparison, baseline, "far-plus"), true_gain


def check_forecast(seed, rows):
    # Reordering seldom gains 10% in these apps, so every fourth one tires fast and has a steep position bias.
    harsh = {"item_strength": 0.8, "position_bias": 0.9, "production_cap": 0, "scroll_rate": 1}
    feed = wearout.simulate(rows=rows, **varied_app(seed, **(harsh if seed % 4 == 0 else {})))
    show(seed, *forecast(feed.log, feed.frame.filter("viewed")))


def check_optimal(seed, rows):
    """Production sorts by the true chances, which it logs as `base_score` only for even seeds."""
    sequel = sequel_to(FeedSettings(rows=rows, **varied_app(seed, anonymous_share=0)), 28)
    frame = play(sequel, Arm("oracle")).filter("viewed").drop("base_score")
    logged = frame.with_columns(base_score="true_position_free") if seed % 2 == 0 else frame
    show(seed, *forecast(wearout.read_log(logged, groups=["author"], by=["kind", "country"]), frame))


def show(seed, found, true_gain):
    change = found.expected_change
    print(
        f"{seed}: over {found.baseline},",
        f"forecast {change.value:+.1%} ({change.low:+.1%} to {change.high:+.1%}),",
        f"truth {true_gain:+.1%}, {'covered' if change.low <= true_gain <= change.high else 'MISSED'},",
        "claims a gain" if found.beats_baseline else "claims no gain",
        flush=True,
    )


def check_loop(seed, rows, days):
    """The model's gain in expected clicks, as a share of that of the calibrated score times true fatigue."""
    feed = wearout.simulate(rows=rows, **varied_app(seed))
    model, sequel = wearout.train(feed.log), sequel_to(feed.settings, days)
    exponents = {}
    for (surface,), own in feed.frame.group_by("surface"):
        interest = own.select(pl.col("true_position_free") / TRUE_FATIGUE).to_series()
        exponents[surface] = np.polyfit(own["base_score"].log(), interest.log(), 1)[0]

    def knows_fatigue(world, visit):
        return visit.base_score ** exponents[visit.surface] * world.true_fatigue()

    production, reference, ours = (
        play(sequel, Arm(arm))["true_probability"].sum() for arm in ("upstream", knows_fatigue, model)
    )
    print(
        f"{seed}: {model.name} {ours / production - 1:+.1%}, score times true fatigue",
        f"{reference / production - 1:+.1%}, share {(ours - production) / (reference - production):.0%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["forecast", "optimal", "loop"])
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--days", type=float, default=7, help="of the closed loop")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    for seed in given.seeds:
        if given.check == "loop":
            check_loop(seed, given.rows, given.days)
        else:
            (check_forecast if given.check == "forecast" else check_optimal)(seed, given.rows)


if __name__ == "__main__":
    main()
