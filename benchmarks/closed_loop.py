"""Rankers and caps in the closed loop, on the judged feeds. Everything here is simulated.

    python -m benchmarks.closed_loop [--rows N] [--days N] [FEED ...]

Models learn from a feed's log, and then choose its lists for some more days, each for all of its users.
"""

import argparse
import time

import wearout
from benchmarks.cap_search import CappedFeed
from benchmarks.feeds import JUDGED
from wearout.diagnosis.pipeline import examine
from wearout.policies.policy import Policy
from wearout.simulation.loop import Arm, play
from wearout.simulation.pairing import UserTotals
from wearout.simulation.sequel import sequel_to
from wearout.simulation.settings import TRIAL_DAYS, FeedSettings

CAPS_OVER_CTR = 2
SHORTFALL = 0.03
"""How far the suggested cap may fall short of the best."""


def run_arms(settings, days):
    """Each arm's totals by user, and what it turned out to be."""
    sequel = sequel_to(settings, days)
    log, capped = wearout.read_log(sequel.earlier, groups=["author"]), CappedFeed(sequel)
    advised = examine(log, raw_curves=False).caps.suggested
    cap = advised and advised.cap
    suggested = (
        Policy(cap.showings, cap.window_minutes or Policy.cap_minutes, cap.cooldown_minutes or None)
        if cap
        else Policy()
    )
    found = capped.search([suggested])
    best, ctr = next(iter(found)), wearout.train(log, "ctr")
    auto = wearout.train(log, "auto")
    # Windows that outlast every item give the same rows, so caps are told apart by their limit.
    distinct = {policy.cap: policy for policy in reversed(found) if policy.cap}
    leading = sorted(distinct.values(), key=found.get, reverse=True)[:CAPS_OVER_CTR]
    arms = {
        "ctr": (Arm(ctr), ""),
        **{f"ctr, cap {place}": (Arm(ctr, cap), in_words(cap)) for place, cap in enumerate(leading, 1)},
        "paper's FAR": (Arm(wearout.train(log, "far", preset="paper")), ""),
        "discount": (Arm(wearout.train(log, "discount")), ""),
        "auto": (Arm(auto), auto.name),
        "oracle": (Arm("oracle"), ""),
    }
    if log.base_score is not None:  # The feed's own order is this score with noise added.
        rule = {name: getattr(leading[0], name) for name in ("cap", "cap_minutes", "cooldown_minutes")}
        arms["score, cap"] = Arm(wearout.train(log, "cap", rule)), in_words(leading[0])
    over_upstream = {"upstream": Policy(), "best cap": best, "suggested cap": suggested}
    results = {name: (UserTotals.of(capped.frame(cap)), in_words(cap)) for name, cap in over_upstream.items()}
    return results | {
        name: (UserTotals.of(play(sequel, arm, name)), about) for name, (arm, about) in arms.items()
    }


def in_words(policy):
    parts = [f"{policy.cap} in {policy.cap_minutes / 60:g} h"] if policy.cap else []
    parts += [f"{policy.cooldown_minutes:g} min apart"] if policy.cooldown_minutes else []
    return ", ".join(parts) or "no cap"


def spelled(change):
    return f"{change.value:+6.1%}" + (
        "" if change.low is None else f" ({change.low:+6.1%} to {change.high:+6.1%})"
    )


def show(results, tiring):
    arms = {name: totals for name, (totals, _) in results.items()}
    ctr, auto = arms["ctr"], arms["auto"]
    print(f"{'':14}{'clicks':>7}  {'against ctr':27}  {'expected, against ctr':27}  repeats")
    for name, (arm, about) in results.items():
        changes = (spelled(arm.change_from(ctr, metric)) for metric in ("clicks", "expected_clicks"))
        clicks, repeats = arm.sums["clicks"][0].sum(), arm.value("repeat_rate")
        print(f"{name:14}{clicks:7.0f}", *changes, f"{repeats:7.1%}", about, sep="  ")

    caps = [name for name in arms if name == "best cap" or ", cap" in name]
    best = max(caps, key=lambda name: arms[name].value("expected_clicks"))
    for rival in dict.fromkeys(("ctr", "best cap", best, "paper's FAR")):
        clicks, expected = (auto.change_from(arms[rival], metric) for metric in ("clicks", "expected_clicks"))
        target = verdict(clicks, 0) if tiring or rival == "ctr" else "no target"
        print(f"auto against {rival:13} clicks {spelled(clicks)}  expected {spelled(expected)}  {target}")
    repeats = auto.change_from(ctr, "repeat_rate")
    fewer = verdict(repeats.complement(), 1) if tiring else "no target"
    print(f"auto against ctr: repeat rate {spelled(repeats)}  {fewer}")
    advice = arms["suggested cap"].change_from(arms["best cap"], "expected_clicks")
    print(f"suggested against best cap: expected {spelled(advice)}  {verdict(advice, -SHORTFALL)}")


def verdict(change, least):
    return "met" if change.above(least) else "met, within noise" if change.value > least else "MISSED"


def main(feeds=JUDGED):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FEED", help=", ".join(feeds))
    parser.add_argument("--rows", type=int, default=300_000, help="of the log that the models learn from")
    parser.add_argument("--days", type=float, default=4, help="of the trial")
    given = parser.parse_args()
    chosen = {name: FeedSettings(rows=given.rows, **feeds[name]) for name in given.names or feeds}
    CappedFeed(sequel_to(FeedSettings(rows=10_000), TRIAL_DAYS)).check(Policy(2, 2880, 30))
    for name, settings in chosen.items():
        started = time.process_time()
        results = run_arms(settings, given.days)
        users = results["ctr"][0].sums["clicks"].shape[1]
        print(f"\n{name} (simulated): {users:,} users, {time.process_time() - started:.0f} core-seconds")
        show(results, settings.fatigue)
        print(end="", flush=True)


if __name__ == "__main__":
    main()
