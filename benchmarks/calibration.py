"""Whether the diagnosis tells the truth, on simulated feeds whose true effects are known.

python -m benchmarks.calibration [CHECK ...] [--feeds N] [--first-seed N]

Seeds under 100 are for development. The published figures use the default seeds, which start at 2000.
"""

import argparse
import logging
from collections import Counter, defaultdict

import numpy as np
import polars as pl

from benchmarks.feeds import varied_app
from tests.diagnosis.feeds import daily_messages, stories
from wearout.data.slices import slices_of
from wearout.diagnosis.log_counts import LogColumns
from wearout.diagnosis.pipeline import examine_buckets
from wearout.diagnosis.results import by_key
from wearout.experiments.experiment import compare_arms
from wearout.features.sweep import RETENTION
from wearout.io.read import read_log
from wearout.simulation.feed import simulate

TRUE_KEYS = {"item": "item", "similar": "similar", "author": "author", "tags": "tags", "user": "volume"}
PLAIN_FEEDS = {
    "falling": {},
    "rising, then falling": {"item_fatigue": "rising"},
    "none": {"fatigue": False},
    "personalised, with base_score": {"ranker": "personalised"},
}


def diagnosed(log, *, brief=False):
    """The diagnosis without its raw charts and its advice, which these checks do not read."""
    logs, columns = slices_of(log), LogColumns.of(log)
    return examine_buckets(logs, columns, RETENTION, raw_curves=False, brief=brief, with_advice=False)


def app_log(feed, frame=None, **reading):
    frame = feed.frame if frame is None else frame
    return read_log(frame, items=feed.items, identities=feed.identities, **reading)


def described(fatigue, truth):
    rate = fatigue.pooled
    marks = (
        "" if abs(rate.value - truth) <= 0.05 else " OFF",
        "" if rate.low <= truth <= rate.high else " MISSED",
    )
    interval = f"({rate.low:.2f} to {rate.high:.2f})"
    return f"{rate.value:.3f} {interval} {fatigue.verdict}, truth {truth:.3f}{''.join(marks)}"


def detectable_authors(feed):
    """The planted authors whom a test that knew every row's true multiplier would expect to find.

    Such a test compares rows of one item, and needs 3.5 standard errors to pass among 120 authors.
    """
    rows = feed.frame.filter("viewed", pl.col("author").is_in(feed.tiring_authors))
    log_rate, clicks = pl.col("true_author_fatigue").log(), pl.col("true_probability")
    centred = log_rate - ((log_rate * clicks).sum() / clicks.sum()).over("item_id")
    signal = rows.select("author", signal=centred**2 * clicks).group_by("author").sum()
    return set(signal.filter(pl.col("signal") > 3.5**2)["author"])


def apps(first_seed, feeds=4, rows=1_250_000):
    """Each key on each surface, item fatigue by country, planted creators and the trend, on varied apps.

    Every second feed has a planted trend. About a million of the rows are viewed.
    """
    for seed in range(first_seed, first_seed + feeds):
        growth = 0.3 * (seed % 2)
        feed = simulate(**varied_app(seed, rows=rows, fatigue_growth=growth))
        found = diagnosed(app_log(feed, groups=["author"], by=["country"]))
        print(f"seed {seed}: {found.log.rows:,} impressions, {found.log.clicks:,} clicks")
        for column, keys in (("surface", ("item", "similar", "author", "user")), ("country", ("item",))):
            for name, segment in found.segments[column].items():
                for key in keys:
                    truth = feed.true_pooled(TRUE_KEYS[key], pl.col(column) == name)
                    print(f"  {name}, {key}: {described(by_key(segment)[key], truth)}")
        listed = {each.name for each in found.group_fatigue["author"].fastest_wearing}
        planted, trend = set(feed.tiring_authors), found.item_fatigue.trend
        print(f"  category: {described(found.category_fatigue, 1)}")
        print(
            f"  creators: {len(listed & planted)} of {len(planted)} found, and {len(listed - planted)} others"
        )
        detectable = detectable_authors(feed)
        print(f"  of the {len(detectable)} whom an ideal test would find, {len(listed & detectable)} found")
        print(f"  growth {growth}: {trend.verdict}, {trend.per_week.value:+.3f} a week", flush=True)


def tireless_log(seed):
    """A feed without fatigue, whose kind and size depend on the seed. Returns the kind and the log."""
    random = np.random.default_rng(seed)
    size = float(np.exp(random.uniform(0, np.log(8))))
    if seed % 4 == 0:
        return "daily messages", read_log(daily_messages(seed=seed, users=int(150 * size)))
    if seed % 8 == 1:
        frame = stories(
            lambda others, story: 1, seed=seed, users=int(200 * size), carousel=random.choice([0, 0.8])
        )
        return "stories without a score", read_log(frame.rename({"story": "similar"}), groups=["similar"])
    settings = {
        "rows": int(15_000 * size),
        "fatigue": False,
        "withdraw_clicked": bool(random.random() < 0.15),
    }
    if seed % 8 in (3, 5):
        ranker = str(random.choice(["popular", "personalised", "random"]))
        return "plain feed", simulate(seed=seed, ranker=ranker, **settings).log
    feed = simulate(**varied_app(seed, click_feedback=float(random.choice([0, 0, 0, 0.3])), **settings))
    frame = feed.frame.drop("base_score") if random.random() < 0.25 else feed.frame
    return "app", app_log(feed, frame, groups=["author", "tags"])


def false_alarms(first_seed, feeds=200):
    """For each key: the verdicts on feeds without fatigue, and how often the interval covers 1."""
    verdicts, covered, others = defaultdict(Counter), defaultdict(list), Counter()
    for seed in range(first_seed, first_seed + feeds):
        kind, log = tireless_log(seed)
        found = diagnosed(log)
        for key, fatigue in by_key(found).items():
            verdicts[key][fatigue.verdict] += 1
            if key == "item":
                verdicts[f"item, {kind}"][fatigue.verdict] += 1
            if (rate := fatigue.pooled) and rate.low is not None:
                covered[key].append(rate.low <= 1 <= rate.high)
                if not covered[key][-1]:
                    print(
                        f"  seed {seed}, {kind}, {len(log):,} rows, {key}: {described(fatigue, 1)}",
                        flush=True,
                    )
        lists = [found.fastest_wearing.items, *(each.fastest_wearing for each in by_key(found).values())]
        trend = found.item_fatigue.trend
        others.update(
            {
                kind: 1,
                "with a list": any(lists),
                "with a trend": bool(trend and trend.verdict != "no clear trend"),
            }
        )
    for key, counts in sorted(verdicts.items()):
        coverage = f"; {sum(covered[key])} of {len(covered[key])} intervals cover 1" if covered[key] else ""
        print(f"{key}: {dict(counts)}{coverage}")
    print(dict(others))


def small_logs(first_seed, feeds=200):
    """350 users who join on different days, drift away, and get a random daily message."""
    for rate in (1.0, 0.6):
        logs = (read_log(daily_messages(rate, seed=first_seed + index)) for index in range(feeds))
        found = [diagnosed(log, brief=True).item_fatigue for log in logs]
        covered = sum(each.pooled.low <= rate <= each.pooled.high for each in found)
        needed = [each.data_needed for each in found if each.data_needed] or [np.nan]
        print(
            f"true rate {rate}: {dict(Counter(each.verdict for each in found))}; {covered} of {feeds} "
            f"intervals cover it; {min(needed):.1f} to {max(needed):.1f} times as many users needed"
        )


def curves(first_seed, feeds=3, rows=1_500_000):
    """The adjusted item curve against the truth, at 1 to 5 earlier impressions, on plain feeds."""
    for number, (name, settings) in enumerate(PLAIN_FEEDS.items()):
        errors, covered, raw = [], [], []
        for index in range(feeds):
            feed = simulate(rows=rows, seed=first_seed + 100 * number + index, **settings)
            found, truth = (
                diagnosed(feed.log, brief=True).item_fatigue,
                feed.true_curve()[1:6],
            )
            errors.append(found.adjusted[1:6] - truth)
            raw.append(found.raw[1:6] - truth)
            covered.append((found.low[1:6] <= truth) & (truth <= found.high[1:6]))
        print(
            f"{name}: worst error {np.abs(errors).max():.3f} (raw {np.abs(raw).max():.3f}), mean error "
            f"{np.mean(errors):+.3f}, {np.sum(covered)} of {np.size(covered)} intervals cover the truth"
        )


def same_arms(first_seed, feeds=400, rows=100_000):
    """How often two identical arms differ significantly."""
    alarms = Counter()
    for seed in range(feeds):
        experiment = compare_arms(
            slices_of(simulate(rows=rows, seed=first_seed + seed, arms=True).log), retention=RETENTION
        )
        alarms.update({name: change.significant for name, change in experiment.arms["B"].changes.items()})
        alarms["sizes"] += not experiment.sizes_as_planned
    print(f"{feeds} A/A tests:", ", ".join(f"{name} {count / feeds:.1%}" for name, count in alarms.items()))


if __name__ == "__main__":
    checks = {check.__name__: check for check in (apps, false_alarms, small_logs, curves, same_arms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"Of {', '.join(checks)}; all by default.")
    parser.add_argument("--feeds", type=int)
    parser.add_argument("--first-seed", type=int, default=2000)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.checks or checks:
        checks[name](arguments.first_seed, **({"feeds": arguments.feeds} if arguments.feeds else {}))
