"""The policy that `diagnose` suggests, tried in the closed loop on `app` feeds. Everything here is simulated.

    python -m benchmarks.policy_search [--rows N] [--no-fatigue] [--no-search] FIRST_SEED FEEDS

Each feed's assumptions are drawn from its seed. The search was developed on seeds under 100. The truth is the
change in expected clicks in the week after the log, and `best` is the best of a wide closed-loop search.
"""

import argparse

import polars as pl

from benchmarks.cap_search import CappedFeed
from benchmarks.feeds import varied_app
from wearout.diagnosis.pipeline import examine
from wearout.simulation.feed import SimulatedFeed
from wearout.simulation.sequel import sequel_to
from wearout.simulation.settings import TRIAL_DAYS, FeedSettings
from wearout.simulation.table import LogTables

SEARCHED_USERS = 600
"""The wide search runs on about this many users, and its three best policies then on all."""


def in_words(policy):
    return "; ".join(rule.in_words() for rule in policy.rules) or "no rules"


def judge(settings, search):
    """The advice for one feed, its true gain, and the best gain and policy found, if `search`."""
    sequel = sequel_to(settings, TRIAL_DAYS)
    tables = LogTables(sequel.scenario)
    items = tables.items().filter(pl.col("published") <= sequel.earlier["timestamp"].max())
    log = SimulatedFeed(settings, sequel.earlier, items, tables.identities()).log
    advice, loop = examine(log, raw_curves=False).policy, CappedFeed(sequel)
    policies = [advice.policy]
    if search:
        policies += CappedFeed(sequel, max(len(sequel.states) // SEARCHED_USERS, 1)).best_app_policies()
    best = max(policies, key=loop.gain)
    return advice, loop.gain(advice.policy), loop.gain(best), best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("feeds", type=int)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--no-fatigue", action="store_true")
    parser.add_argument("--no-search", action="store_true")
    given = parser.parse_args()
    results = []
    for seed in range(given.first_seed, given.first_seed + given.feeds):
        settings = FeedSettings(**varied_app(seed, rows=given.rows, fatigue=not given.no_fatigue))
        advice, truth, most, best = judge(settings, not given.no_search)
        forecast = advice.expected_change
        results.append((forecast, truth, most))
        print(
            f"{seed}: forecast {forecast.value:+.1%} ({forecast.low:+.1%} to {forecast.high:+.1%}), "
            f"truth {truth:+.1%}, best {most:+.1%}\n"
            f"   ours: {in_words(advice.policy)}\n   best: {in_words(best)}",
            flush=True,
        )
    large = [forecast for forecast, truth, _ in results if truth > 0.1]
    covered = sum(forecast.low <= truth <= forecast.high for forecast, truth, _ in results)
    print(f"The interval covers the truth in {covered} of {len(results)}.")
    print(f"It excludes zero in {sum(each.above(0) for each in large)} of {len(large)} with a gain over 10%.")
    print(f"The lowest true gain is {min(truth for _, truth, _ in results):+.1%}.")
    if not given.no_search:
        shares = sorted(truth / most for _, truth, most in results if most > 0.01)
        print("Shares of the best gain:", *(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    main()
