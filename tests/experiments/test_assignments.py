import json
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
import tea_tasting

import wearout
from wearout.execution.local.workspace import Workspace

DAY = 86_400
START = 1_700_006_400


def app(users=3000, days=6, seed=0):
    """Slates of two on home, which a fifth of the users never open, and a push on some days.

    The test starts after `days` days, and lasts as long.
    """
    random = np.random.default_rng(seed)
    activity = random.lognormal(-0.3, 0.9, users) * (random.random(users) > 0.2)
    home = np.arange(users).repeat(random.poisson(2 * days * activity))
    push = np.arange(users).repeat(random.poisson(2, users))
    parts = []
    for surface, who, size in (("home", home, 2), ("push", push, 1)):
        times = START + random.integers(-days * DAY, days * DAY, len(who))
        rows = {"user_id": who.repeat(size), "timestamp": times.repeat(size), "surface": surface}
        rows |= {"item_id": np.arange(len(who) * size) % 997, "clicked": random.random(len(who) * size) < 0.3}
        parts.append(pl.DataFrame(rows))
    return pl.concat(parts)


def assigned(users=3000, arms=("control", "held")):
    return pl.DataFrame({"user_id": range(users), "arm": [arms[user % 2] for user in range(users)]})


@pytest.fixture(scope="module")
def holdout():
    """The log of a test in which the arm `held` gets no pushes."""
    is_held = (pl.col("user_id") % 2 == 1) & (pl.col("timestamp") >= START)
    return app().filter(~(is_held & (pl.col("surface") == "push")))


def clicks_by_user(log, users):
    clicks = log.group_by("user_id").agg(
        y=pl.col("clicked").filter(pl.col("timestamp") >= START).sum(),
        x=pl.col("clicked").filter(pl.col("timestamp") < START).sum(),
    )
    return users.join(clicks, on="user_id", how="left").fill_null(0).cast({"x": float, "y": float})


def test_users_without_rows_count_so_a_push_holdout_is_no_gain(holdout):
    during = holdout.filter(pl.col("timestamp") >= START)
    result, truth = wearout.abtest(during, assignments=assigned()), clicks_by_user(during, assigned())
    for name, arm in result.arms.items():
        assert arm.users == 1500
        assert arm.users_without_rows == len(truth.filter(arm=name).join(during, on="user_id", how="anti"))
        assert arm.metrics["plays"].value == pytest.approx(truth.filter(arm=name)["y"].mean())
    assert result.counts_everyone_assigned and result.sizes_as_planned
    assert "per assigned user" in result.advice["figure"]
    assert wearout.abtest(during, users=assigned()).arms == result.arms


def test_a_log_that_has_lost_a_holdouts_users_says_so_even_if_the_sizes_look_right(holdout):
    log = holdout.filter(pl.col("timestamp") >= START, pl.col("user_id") < 600).join(assigned(), on="user_id")
    result = wearout.abtest(log)
    assert result.sizes_as_planned and result.users_seem_missing
    assert "do not trust" in result.summary and "--assignments" in result.summary
    assert not wearout.abtest(app().join(assigned(), on="user_id")).users_seem_missing


def test_earlier_rows_narrow_the_interval_and_are_never_results(holdout):
    result = wearout.abtest(holdout, assignments=assigned().with_columns(assigned_at=START))
    truth = clicks_by_user(holdout, assigned())
    theirs = tea_tasting.Mean("y", "x").analyze(truth, "control", "held", "arm")
    ours = result.arms["held"].changes["plays"]
    assert result.arms["held"].metrics["plays"].value == pytest.approx(truth.filter(arm="held")["y"].mean())
    assert (ours.difference.low, ours.difference.high, ours.p_value) == pytest.approx(
        (theirs.effect_size_ci_lower, theirs.effect_size_ci_upper, theirs.pvalue)
    )
    assert ours.relative.high - ours.relative.low < 0.7 * (ours.unadjusted.high - ours.unadjusted.low)
    assert "CUPED" in result.advice["figure"]

    with_arms = holdout.join(assigned(), on="user_id").with_columns(
        pl.when(pl.col("timestamp") >= START).then("arm")
    )
    for same in (
        wearout.abtest(holdout, assignments=assigned(), start=datetime.fromtimestamp(START, UTC)),
        wearout.abtest(with_arms, assignments=assigned()),
        wearout.abtest(holdout, assignments=assigned(), start=START, memory="1MB"),
    ):
        assert same.arms["held"].changes["plays"].p_value == pytest.approx(ours.p_value)


def test_each_user_starts_at_their_own_time_and_nothing_counts_after_the_end():
    log = pl.DataFrame(
        [(user, f"i{day}", START + day * DAY, 1) for user in range(3) for day in range(5)],
        ["user_id", "item_id", "timestamp", "clicked"],
        orient="row",
    )
    times = [START + day * DAY for day in (1, 3, 4, 2)]
    users = pl.DataFrame({"user_id": [0, 1, 2, 0], "arm": list("abbb"), "assigned_at": times})
    users = pl.concat(
        [users, pl.DataFrame({"user_id": range(5, 9), "arm": "a", "assigned_at": START})],
        how="vertical_relaxed",
    )
    result = wearout.abtest(log, assignments=users, end=START + 4 * DAY)
    assert [(arm.users, arm.metrics["plays"].value) for arm in result.arms.values()] == [(5, 3 / 5), (1, 1)]
    assert result.users_in_several_arms == 1


def test_an_ignored_push_is_no_return():
    def rows(user, day, surface, items, clicked=0):
        return [(user, item, START + int(day * DAY), surface, clicked) for item in items]

    log = [row for user in range(5) for row in rows(user, 0, "home", "ab")]
    log += rows(0, 2, "home", "cd") + rows(1, 2, "push", "c", clicked=1) + rows(2, 2, "push", "c")
    log += rows(3, 2, "weekly_email", "cd") + rows(4, 0.9, "home", "cd")
    frame = pl.DataFrame(log, ["user_id", "item_id", "timestamp", "surface", "clicked"], orient="row")
    users = pl.DataFrame({"user_id": range(7), "arm": list("aabbbab")})
    rates = [
        arm.metrics["return_rate"].value for arm in wearout.abtest(frame, assignments=users).arms.values()
    ]
    assert rates == pytest.approx([2 / 3, 0])


def test_each_outcome_is_a_mean_per_assigned_user(holdout):
    log = holdout.with_columns(revenue=pl.when("clicked").then(2.5), refund=pl.col("clicked") * -2.5, plays=1)
    result = wearout.abtest(log, assignments=assigned(), start=START, outcomes=["revenue", "refund"])
    written = json.loads(result.to_json())["arms"]["held"]
    clicks = written["metrics"]["plays"]["value"]
    assert [written["metrics"][name]["value"] for name in ("revenue", "refund")] == pytest.approx(
        [2.5 * clicks, -2.5 * clicks]
    )
    assert written["metrics"]["refund"]["low"] < -2.5 * clicks < written["metrics"]["refund"]["high"]
    assert written["changes"]["revenue"]["relative"] == pytest.approx(written["changes"]["plays"]["relative"])
    assert "'revenue' per user in 'held'" in result.advice["side_effects"]
    assert "moved elsewhere" not in " ".join(result.advice.values())
    with pytest.raises(wearout.InputError, match="built-in metric"):
        wearout.abtest(log, assignments=assigned(), outcomes=["plays"])


def test_an_outcome_event_counts_by_its_own_time():
    events = [(user, "a", START - 60, "view") for user in range(4)] + [(0, "b", START + 60, "view")]
    events += [(user, None, START + 120, "unsubscribe") for user in (0, 1)] + [
        (3, None, START - 30, "unsubscribe")
    ]
    log = pl.DataFrame(events, ["user_id", "item_id", "timestamp", "event"], orient="row")
    result = wearout.abtest(log, assignments=assigned(4), start=START, outcomes=["unsubscribe"])
    assert [arm.metrics["unsubscribe"].value for arm in result.arms.values()] == [0.5, 0.5]


def offer_shown_to_one_arm():
    """Everyone clicks and buys the offer, and leaves. The other arm's users have no impression at all."""
    events = [(user, "offer", START + 10, "view") for user in range(0, 12, 2)]
    events += [(user, "offer", START + 60, "click") for user in range(12)]
    events += [(user, "offer", START + 90, "buy") for user in range(12)]
    events += [(user, None, START + 99, "leave") for user in range(12)]
    return pl.DataFrame(events, ["user_id", "item_id", "timestamp", "event"], orient="row")


@pytest.mark.parametrize("road", ["table", "buckets", "store"])
def test_outcomes_count_without_an_impression_and_clicks_do_not(road, monkeypatch):
    log, items = offer_shown_to_one_arm(), pl.DataFrame({"item_id": ["offer"], "category": ["shoes"]})
    reading = {"outcomes": ["buy", "leave"], "items": items}
    monkeypatch.setattr(Workspace, "always_in_buckets", road == "buckets")
    with wearout.Reranker("upstream", **reading) as live:
        live.record(log)
        result = wearout.abtest(live if road == "store" else log, assignments=assigned(12), **reading)
    for name in reading["outcomes"]:
        assert [arm.metrics[name].value for arm in result.arms.values()] == [1, 1]
    assert sorted(arm.metrics["plays"].value for arm in result.arms.values()) == [0, 1]
    assert result.clicks_without_impression == 6
    assert "It leaves out 6 clicks with no impression." in result.advice["figure"]


def test_a_log_that_has_set_outcomes_aside_is_refused():
    log = wearout.read_log(offer_shown_to_one_arm(), outcomes=["buy"])
    with pytest.raises(wearout.InputError, match="lacks 6 outcomes with no impression"):
        wearout.abtest(log, assignments=assigned(12))


def test_ids_that_are_one_person_count_once(holdout):
    log = holdout.with_columns(
        user_id=pl.when(pl.col("timestamp") % 2 == 0)
        .then(pl.format("phone{}", "user_id"))
        .otherwise(pl.col("user_id").cast(str))
    )
    links = assigned().select("user_id", anonymous_id=pl.format("phone{}", "user_id"))
    users = pl.concat(
        [assigned().cast(str), assigned(100, ["held"] * 2).with_columns(user_id=links["anonymous_id"][:100])]
    )
    result = wearout.abtest(log, assignments=users, identities=links, start=START)
    assert result.arms == wearout.abtest(holdout, assignments=assigned(), start=START).arms
    assert result.users_in_several_arms == 50


def test_a_ramp_up_does_not_favour_the_control():
    random, users = np.random.default_rng(5), 3000
    is_early = np.arange(users) < users // 2
    arm = np.where(random.random(users) < np.where(is_early, 0.1, 0.9), "new", "control")
    table = pl.DataFrame({"user_id": range(users), "arm": arm, "assigned_at": START + 4 * DAY * ~is_early})
    result = wearout.abtest(app(), assignments=table)
    plain = [arm.metrics["plays"].value for arm in result.arms.values()]
    assert result.shares_changed and plain[1] < 0.6 * plain[0]
    assert (
        result.arms["new"].changes["plays"].relative.low
        < 0
        < result.arms["new"].changes["plays"].relative.high
    )


def test_it_says_how_many_more_users_it_needs(holdout):
    def power(effect):
        return (
            result := wearout.abtest(holdout, assignments=assigned(), start=START, effect=effect)
        ).power, result

    small, result = power(0.01)
    assert not small.large_enough and small.users_needed == 3000 + small.more_users
    assert small.users_needed == pytest.approx(3000 * (small.detectable / 0.01) ** 2, abs=1)
    assert "more users" in result.advice["size"] and "more users" in result.html()
    large, result = power(small.detectable * 1.01)
    assert large.large_enough and large.more_users == 0 and "is large enough to find" in result.advice["size"]


def test_a_file_as_people_save_it(holdout, tmp_path):
    lines = [f"{user};{'control' if user % 2 == 0 else 'held'};2023-11-15 01:00" for user in range(3000)]
    text = "\r\n".join(["User ID;Variant;Assigned At", *lines, lines[0], "3000;;", ""])
    (tmp_path / "arms.csv").write_text(text, encoding="utf-8-sig")
    result = wearout.abtest(holdout, assignments=tmp_path / "arms.csv", timezone="Europe/Paris")
    assert result.arms == wearout.abtest(holdout, assignments=assigned(), start=START).arms


@pytest.mark.parametrize(
    ("users", "options", "message"),
    [
        (assigned().drop("arm"), {}, "no column for arm"),
        (assigned().with_columns(user_id=pl.format("u{}", "user_id")), {}, "same user ids"),
        (pl.concat([assigned(), assigned(1, ["held"])]), {}, "user '0' in more than one arm"),
        (
            assigned().with_columns(assigned_at=pl.when(pl.col("user_id") > 0).then(START)),
            {},
            "gives no timestamp",
        ),
        (assigned(), {"start": "soon"}, "not a time"),
        (assigned(), {"start": "2030-01-01"}, "after the test's start"),
        (assigned(), {"effect": 5}, "such as 0.05"),
    ],
)
def test_unusable_assignments_are_refused(holdout, users, options, message):
    with pytest.raises(wearout.InputError, match=message):
        wearout.abtest(holdout, assignments=users, **options)
