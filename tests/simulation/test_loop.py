import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import wearout
from benchmarks.cap_search import CappedFeed
from wearout.errors import InputError
from wearout.policies.policy import Policy
from wearout.policies.rule import Rule
from wearout.simulation.loop import Arm, play
from wearout.simulation.sequel import sequel_to
from wearout.simulation.settings import FeedSettings
from wearout.simulation.world import World

SETTINGS = FeedSettings(rows=8000, days=6, seed=3, ranker="personalised", click_rate=0.15, item_strength=0.4)


@pytest.fixture(scope="module")
def sequel():
    return sequel_to(SETTINGS, 1)


@pytest.fixture(scope="module")
def log(sequel):
    return wearout.read_log(sequel.earlier, groups=["author"])


def offered(sequel, shown):
    """Every candidate of every visit, when the lists are those of `shown`."""
    world, lists = World(sequel), dict(shown.group_by("impression_id").agg("item_id").iter_rows())
    names = ("user_id", "timestamp", "impression_id", "gender", "age", "item_id", "category", "author")
    rows = []
    while visit := world.next_visit():
        columns = {name: getattr(visit, name) for name in (*names, "published", "base_score")}
        rows.append(pl.DataFrame(columns))
        world.show(lists[visit.impression_id])
    return pl.concat(rows)


@pytest.mark.parametrize(
    ("name", "settings", "policy"),
    [
        ("ctr", {}, Policy(cap=2, decay=0.9, decay_by="author")),
        ("far-plus", {"trees": 10, "patience": 0}, Policy()),
    ],
)
def test_each_list_is_what_offline_ranking_gives_from_the_earlier_log_and_the_arms_own(
    sequel, log, name, settings, policy
):
    model = wearout.train(log, name, settings)
    shown = play(sequel, Arm(model, policy), event_delay=0)
    candidates = offered(sequel, shown)
    if "base_score" not in model.ranker.inputs:
        candidates = candidates.drop("base_score")
    ranked = model.rank(candidates, pl.concat([sequel.earlier, shown]), policy, groups=["author"])
    best = ranked.filter(pl.col("rank") <= SETTINGS.list_length).sort("impression_id", "rank")
    assert len(shown) > 500
    assert best["item_id"].to_list() == shown["item_id"].to_list()


def test_a_cap_counts_the_earlier_log_and_the_lists_of_a_moment_ago():
    static = {"catalogue": 400, "candidates": 400, "new_items_per_day": 0, "list_length": 2}
    sequel = sequel_to(FeedSettings(rows=500, days=2, sessions=3, activity_spread=0, **static), 1)
    capped, free = (play(sequel, Arm(policy=policy)) for policy in (Policy(1, 10_000), Policy()))
    pair = ["user_id", "item_id"]
    assert capped.n_unique(pair) == len(capped) and capped.join(sequel.earlier, on=pair).is_empty()
    assert free.n_unique(pair) < len(free) and not free.join(sequel.earlier, on=pair).is_empty()


@pytest.mark.parametrize("model", ["upstream", "oracle"])
def test_a_policy_that_never_binds_changes_nothing(sequel, model):
    assert_frame_equal(play(sequel, Arm(model, Policy(cap=10_000))), play(sequel, Arm(model)))


def test_the_oracle_shows_the_best_first_and_earns_more_than_the_feed(sequel):
    oracle, own = play(sequel, Arm("oracle")), play(sequel, Arm())
    assert np.all(
        oracle.select(pl.col("true_position_free").diff().over("impression_id")).drop_nulls().to_numpy() <= 0
    )
    assert oracle["true_probability"].sum() > 1.05 * own["true_probability"].sum()


def test_an_arm_that_reads_what_the_feed_lacks_is_refused(log):
    for arm, words in (
        (Arm(wearout.train(log, "cap", cap=2)), r"needs 'base_score'.*ranker=personalised"),
        (Arm(wearout.train(log, "logged")), "Use 'upstream'"),
        (Arm(policy=Policy(decay=0.5, decay_by="brand")), "'decay_by' names 'brand'.*author"),
    ):
        with pytest.raises(InputError, match=words):
            arm.opened(FeedSettings(), "new")


APP = {"scenario": "app", "rows": 12_000, "days": 7, "seed": 5, "anonymous_share": 0.6, "hide_rate": 0.05}
PUSH = {"surface": ["push"]}


def test_rules_on_an_app_give_the_rows_of_an_independent_compiled_loop():
    rules = [
        Rule(by="similar", max=2, per="7d", where={"kind": "story", "surface": ["home", "push"]}),
        Rule(by="tags", max=9, per="1d", where={"country": "DE", "surface": "related"}, action="drop"),
        Rule(by="user", max=1, per="1d", where=PUSH, count=PUSH, action="drop"),
    ]
    CappedFeed(sequel_to(FeedSettings(**APP), 2)).check(
        Policy(rules=rules, reserve="10m", similar_threshold=0.9)
    )


def test_a_trial_acts_on_outcomes_and_counts_users_who_were_sent_nothing(tmp_path):
    rules = [
        Rule(by="author", of="hide", max=1, per="14d", action="drop"),
        Rule(by="user", max=1, per="30d", where=PUSH, action="drop"),
    ]
    (tmp_path / "policy.toml").write_text(Policy(rules=rules).to_toml())
    result = wearout.trial({"upstream": Arm("upstream", tmp_path / "policy.toml")}, 2, **APP)
    hidden = pl.col("timestamp").filter(pl.col("hide") == 1).min().over("user_id", "author")
    assert set(result.frame.filter(pl.col("timestamp") > hidden)["arm"]) == {"upstream"}

    seen = dict(result.frame.group_by("arm").agg(pl.col("user_id").n_unique()).rows())
    assert seen["policy"] < seen["upstream"] == len(result.assignments) / 2
    clicks = result.frame.filter(arm="policy")["clicked"].sum()
    assert result.arms["policy"].metrics["clicks"] == pytest.approx(clicks / seen["upstream"])
    assert "hide" in result.abtest.arms["policy"].metrics


def test_a_function_can_score_by_the_true_fatigue(sequel):
    freshest = play(sequel, Arm(lambda world, visit: world.true_fatigue()))
    fatigue = pl.col("true_item_fatigue") * pl.col("true_category_fatigue")
    assert freshest.select(fatigue.diff().over("impression_id").max()).item() <= 0
