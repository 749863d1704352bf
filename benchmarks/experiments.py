"""Whether `abtest` tells the truth about simulated users of the `app` scenario.

python -m benchmarks.experiments [CHECK ...] [--seeds N]
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

import wearout
from benchmarks.serving_rig import Server
from examples.feed_engineer.app import http_client, impressions, play, simulated_app
from wearout.data.log import DAY
from wearout.serving.arms.stored import stored_experiment
from wearout.serving.http.feed_monitor import FeedMonitor
from wearout.serving.http.metrics import Metrics
from wearout.serving.stores import open_store
from wearout.simulation.table import START
from wearout.simulation.world import World

CONFIG = """
store = "state.db"
history = ["log.parquet"]
experiment = "{treatment} {seed}"
[[arm]]
name = "control"
model = "upstream"
[[arm]]
name = "new"
model = "{model}"
policy = "policy.toml"
"""
TREATMENTS = ("push holdout", "cooldown", "far-plus")
LIGHT_USERS = {"days": 14, "sessions": 3, "pushes_per_day": 0.5, "candidates": 20}
"""Most users come seldom, as in real apps, so that many get nothing but pushes during a test."""


def over_http(seeds=1, rows=150_000, days=4):
    """Two arms served over HTTP, against the truth: the same users and luck, all in one arm or the other."""
    for seed in range(seeds):
        app = simulated_app(rows, days, seed=seed, **LIGHT_USERS)
        all_control, first_visits = everyone_in(wearout.Reranker("upstream"), app, holdout=False)
        for treatment in TREATMENTS:
            with tempfile.TemporaryDirectory() as folder:
                all_new = one_test(app, treatment, seed, Path(folder), all_control)
            other_draws(impressions(app.earlier), first_visits, all_control, all_new)


def one_test(app, treatment, seed, folder, all_control):
    """Print what `abtest` finds in the server's store. Returns the log of all users under the treatment."""
    history, holdout, model = impressions(app.earlier), treatment == "push holdout", "upstream"
    history.write_parquet(folder / "log.parquet")
    if treatment == "far-plus":
        model = folder / "model"
        wearout.train(history, "far-plus").save(model)
    rules = [wearout.Rule(max=1, per="2d")] if treatment == "cooldown" else []
    (folder / "policy.toml").write_text(wearout.Policy(rules=rules).to_toml())
    (folder / "serve.toml").write_text(CONFIG.format(treatment=treatment, seed=seed, model=model))

    world = World(app)
    with Server("--config", folder / "serve.toml") as server:
        post = http_client(server.port)
        play(world, without_pushes(post) if holdout else post)
    result = wearout.abtest(folder / "state.db")
    with closing(open_store(folder / "state.db")) as store:
        assigned = stored_experiment(store).table.select(pl.col("user_id").cast(pl.Int32), "arm")
    all_new, _ = everyone_in(
        wearout.Reranker(model, policy=folder / "policy.toml", history=history), app, holdout
    )

    served, change = impressions(world.frame()), result.arms["new"].changes["plays"]
    log_alone = wearout.abtest(served.join(assigned, on="user_id"))
    print(
        f"{treatment}, seed {seed}, {len(assigned):,} users: true {true_change(all_control, all_new):+.1%}\n"
        f"  from the store: {in_words(change.relative)}; CUPED removed {change.variance_removed:.0%}\n"
        f"  from the log alone: {in_words(log_alone.arms['new'].changes['plays'].relative)}; "
        f"{log_alone.summary.partition('.')[0]}\n"
        f"  the same rows as in the true logs: {served.equals(in_arms(assigned, all_control, all_new))}"
    )
    return all_new


def other_draws(history, first_visits, all_control, all_new, draws=100):
    """One test is one draw of the arms. The true logs give others, as users hardly affect each other."""
    random, truth, covered = np.random.default_rng(0), true_change(all_control, all_new), 0
    for _ in range(draws):
        drawn = first_visits.with_columns(arm=random.choice(["control", "new"], len(first_visits)))
        log = pl.concat([history, in_arms(drawn, all_control, all_new)]).drop("category", "base_score")
        found = wearout.abtest(log, assignments=drawn).arms["new"].changes["plays"].relative
        covered += found.low <= truth <= found.high
    print(f"  {covered} of {draws} other draws cover the truth", flush=True)


def true_change(all_control, all_new):
    return all_new["clicked"].sum() / all_control["clicked"].sum() - 1


def without_pushes(post):
    """Hold out pushes: ask the server as usual, and send nothing unless the arm is the control."""

    def held_out(path, body):
        reply = post(path, body)
        return {"items": []} if body.get("surface") == "push" and reply.get("arm") != "control" else reply

    return held_out


def everyone_in(live, app, holdout):
    """The impressions of all users under one `Reranker`, and the time of each user's first visit."""
    world, first_visits = World(app), {}

    def post(path, body):
        if path == "/events":
            return live.take("events", body)
        first_visits.setdefault(body["user_id"], body["timestamp"])
        return msgspec.to_builtins(live.answer(body))

    play(world, without_pushes(post) if holdout else post)
    users = pl.DataFrame(
        list(first_visits.items()), {"user_id": pl.Int32, "assigned_at": pl.Int64}, orient="row"
    )
    return impressions(world.frame()), users


def in_arms(assigned, all_control, all_new):
    """The log of a test with these assignments."""
    logs = {"control": all_control, "new": all_new}
    parts = [log.join(assigned.filter(arm=arm), on="user_id", how="semi") for arm, log in logs.items()]
    return pl.concat(parts).sort("user_id", "timestamp", "position")


def in_words(change):
    return f"{change.value:+.1%} ({change.low:+.1%} to {change.high:+.1%})"


def same_arms(seeds=4, rows=100_000, draws=100):
    """How often two identical arms differ significantly, over the last two of four weeks."""
    shares_of_new = {"50:50": (0.5, 0.5), "90:10": (0.1, 0.1), "ramp from 10% to 50%": (0.1, 0.5)}
    alarms, start = {design: Counter() for design in shares_of_new}, START + 14 * DAY
    for seed in range(seeds):
        frame = wearout.simulate(scenario="app", rows=rows, seed=100 + seed, anonymous_share=0).frame
        log = wearout.read_log(frame.drop("category"), outcomes=["revenue", "hide", "unsubscribe"])
        users, random = frame["user_id"].unique().sort(), np.random.default_rng(seed)
        is_late = users.to_numpy().astype(np.int64) % 2
        for design, shares in shares_of_new.items():
            share = np.array(shares)[is_late]
            planned = {"control": 1 - share.mean(), "new": share.mean()}
            for _ in range(draws):
                arm = np.where(random.random(len(users)) < share, "new", "control")
                table = pl.DataFrame({"user_id": users, "arm": arm, "assigned_at": start + 7 * DAY * is_late})
                result = wearout.abtest(log, assignments=table, planned=planned)
                alarms[design].update({name: c.significant for name, c in result.arms["new"].changes.items()})
                alarms[design]["sizes"] += not result.sizes_as_planned
    for design, counts in alarms.items():
        rates = ", ".join(f"{name} {count / (seeds * draws):.1%}" for name, count in counts.items())
        print(f"{seeds * draws} A/A tests of about {len(users):,} users, {design}: {rates}")


def overhead(seeds=5, ranks=1000):
    """The CPU time of a rank with arms, and with its monitoring, over that of a plain `Reranker`."""
    history = impressions(simulated_app(50_000).earlier)
    model, time_of_ranks = wearout.train(history, "far-plus"), START + 28 * DAY
    candidates = history.unique("item_id").head(100).select("item_id", "category", "base_score").to_dicts()
    users = history["user_id"].unique().to_list()
    request = {"timestamp": time_of_ranks, "surface": "home", "k": 10, "candidates": candidates}
    bodies = [msgspec.json.encode(request | {"user_id": users[n % len(users)]}) for n in range(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        store, arms = Path(folder) / "state.db", [wearout.ServedArm(name, 1, model) for name in "ab"]
        ways = {"plain": wearout.Reranker(model, store, history=history)}
        ways |= {"arms": wearout.LiveExperiment(arms, store), "monitored": wearout.Reranker(model, store)}
        seconds = {name: [] for name in ways}
        for _ in range(seeds):
            monitor = FeedMonitor(ways["monitored"], Metrics())  # A new one follows all of these ranks.
            ways["monitored"].on_ranked = lambda *rank, monitor=monitor: monitor.ranked(None, *rank)
            for name, live in ways.items():
                started = time.process_time()
                for body in bodies:
                    live.answer(body)
                seconds[name].append(time.process_time() - started)
    print(", ".join(f"{name} {min(each) / min(seconds['plain']):.2f}x" for name, each in seconds.items()))


if __name__ == "__main__":
    checks = {check.__name__: check for check in (over_http, same_arms, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(checks))
    parser.add_argument("--seeds", type=int)
    arguments = parser.parse_args()
    for name in arguments.checks or checks:
        checks[name](**({"seeds": arguments.seeds} if arguments.seeds else {}))
