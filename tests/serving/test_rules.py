"""Rules in a `Reranker` and a server: counting, reservations, outages and edits of the file."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings

from benchmarks.serving_rig import Redis, Server, wait_until
from tests.policies.brute_force import expected, logs_and_slates, policies
from tests.serving.conftest import shared_places
from tests.serving.probe import START, Probe, event
from wearout import InputError, Policy, Reranker, Rule, load
from wearout.data.log import DAY, MINUTE
from wearout.policies import policy_file
from wearout.serving.arms.live_experiment import LiveExperiment
from wearout.serving.state.layout import user_key

PUSH = {"surface": ["push"]}
ONE_PUSH = Rule(
    name="one", by="user", max=1, per="1d", where=PUSH, count=PUSH, action="drop", on_outage="drop"
)
CANDIDATES = [{"item_id": item, "base_score": -place} for place, item in enumerate("abc")]


def sent(live, minute=0, surface="push", k=1):
    ranking = live.rank("u", CANDIDATES, timestamp=START + minute * MINUTE, surface=surface, k=k)
    return "".join(item.item_id for item in ranking)


def test_ten_rules_equal_a_brute_force_count(place, small_pages):
    examples = count()

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(policies(keys=["tags"], outcomes=["hide"]), logs_and_slates())
    def check(policy, log_and_slates):
        (events, slates), example = log_and_slates, next(examples)
        live.use_policy(policy)
        live.record([row | {"user_id": f"{row['user_id']}{example}"} for row in events])
        for slate in slates:
            request = {name: slate[0][name] for name in ("timestamp", "surface")}
            ranking = live.rank(f"{slate[0]['user_id']}{example}", slate, **request)
            held_by, dropped = expected(policy, events, slate)
            assert {item.item_id: item.held_by for item in [*ranking, *ranking.dropped]} == held_by
            assert {item.item_id for item in ranking.dropped} == dropped
            assert sum(ranking.held.values()) == sum(map(len, held_by.values()))

    with Reranker("upstream", place) as live:
        check()


def test_a_reservation_ends_when_its_time_passes_or_its_impression_takes_over(place):
    two_pushes = Rule(**ONE_PUSH.as_table() | {"max": 2})
    with Reranker("upstream", place, Policy(rules=[two_pushes], reserve="10m")) as live:
        assert sent(live, surface="home", k=3) == "abc"
        assert [sent(live, minute) for minute in (0, 1, 2, 9, 10)] == ["a", "a", "", "", "a"]
        assert len(live.recent_log()) == 0

        assert sent(live, 30) == "a"
        live.record([event("a", 30.1, surface="push")])
        assert sent(live, 31) == "a"  # The impression does not count twice.
        live.record([event("a", 30.1, surface="push"), event("a", 31.1, surface="home")])
        assert sent(live, 32) == ""  # Neither a copy nor another surface's impression ends the second.
        assert sent(live, 41) == "a"


def test_reservations_count_by_every_key_and_go_with_their_user():
    rule = Rule(by="category", max=1, per="1d", action="drop")
    live = Reranker("upstream", policy=Policy(rules=[rule], reserve="1h"))
    rows = [row | {"category": category} for row, category in zip(CANDIDATES, "xxy", strict=True)]
    assert [[item.item_id for item in live.rank("u", rows, k=1)] for _ in range(3)] == [["a"], ["c"], []]
    live.delete_user("u")
    assert len(live.rank("u", rows)) == 2


def test_reservations_that_were_never_reported_are_swept():
    live = Reranker("upstream", policy=Policy(rules=[ONE_PUSH], reserve="0.01s"))
    assert sent(live) == "a"
    assert live.store.read([user_key("u")]) != [None]
    time.sleep(0.02)
    for day in range(32):
        live.record([event("a", day * DAY / MINUTE, f"other {user}") for user in range(30)])
    assert live.store.read([user_key("u")]) == [None]


@shared_places
def test_parallel_ranks_of_several_rerankers_send_one_push(place):
    policy = Policy(rules=[ONE_PUSH], reserve="10m")
    with Reranker("upstream", place, policy) as one, Reranker("upstream", place, policy) as other:
        for user in range(5):
            with ThreadPoolExecutor(32) as pool:
                ranks = [
                    pool.submit(live.rank, user, CANDIDATES, surface="push") for live in [one, other] * 16
                ]
            assert sum(len(rank.result()) for rank in ranks) == 1
            assert not any(rank.result().degraded for rank in ranks)


def test_with_the_store_down_only_rules_that_say_so_hold_anything(redis_server, tmp_path):
    policy = Policy(rules=[ONE_PUSH, Rule(by="user", max=1, per="1d", action="drop")], reserve="1m")
    with Redis(tmp_path) as server, Reranker("upstream", server.url, policy) as live:
        server.kill()
        home, push = (live.rank("u", CANDIDATES, surface=surface) for surface in ("home", "push"))
        assert (len(home), home.dropped, home.degraded) == (3, [], True)
        assert (len(push), [item.held_by for item in push.dropped], push.degraded) == (0, [["one"]] * 3, True)


def test_an_edit_is_taken_once_it_is_whole_and_a_bad_one_is_not(tmp_path, monkeypatch):
    path = tmp_path / "policy.toml"
    path.write_text(Policy(rules=[ONE_PUSH]).to_toml())
    live = Reranker("upstream", policy=path)
    live.record([event("a", -60, surface="push")])

    monkeypatch.setattr(policy_file, "_SETTLING_SECONDS", 1000)
    path.write_text("")
    assert sent(live) == ""
    monkeypatch.setattr(policy_file, "_SETTLING_SECONDS", 0)
    path.write_text("[[rule]]\nmax = 0\nper = '1d'")
    assert (sent(live), "rule 1: 'max'" in live.policy_refusal) == ("", True)
    path.unlink()
    assert (sent(live), "Cannot read" in live.policy_refusal) == ("", True)
    path.write_text("[[rule]]\nmax = 1\nper = '30d'")
    assert (sent(live), live.policy_refusal, live.state.header.retention // DAY) == ("b", None, 29)


def test_two_workers_send_one_push_count_it_and_follow_edits(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text(Policy(rules=[ONE_PUSH], reserve="10m").to_toml())
    body = {"user_id": "u", "surface": "push", "candidates": CANDIDATES[:1]}
    with Server("upstream", "--policy", path, "--store", tmp_path / "s.db", "--workers", 2) as server:

        def ask(method, route, body=None):
            return server.client().ok(method, route, body)

        with ThreadPoolExecutor(32) as pool:
            replies = list(pool.map(lambda _: ask("POST", "/rank", body), range(32)))
        assert [item for reply in replies for item in reply["items"]] == [
            {"item_id": "a", "score": 0, "rank": 1, "held_by": []}
        ]
        assert [reply["dropped"] for reply in replies].count([{"item_id": "a", "held_by": ["one"]}]) == 31
        assert b'wearout_rule_held_total{rule="one"} 31.0' in ask("GET", "/metrics")

        path.write_text("[[rule]]\nmax = 1")
        wait_until(lambda: ask("GET", "/healthz").get("new_policy_refused"))
        assert ask("POST", "/rank", body)["items"] == []
        path.write_text("")
        wait_until(lambda: ask("POST", "/rank", body)["items"])


@pytest.mark.parametrize("first, repost", ["ab", "ba"])
def test_a_reservation_holds_a_near_duplicate_that_arrives_later(first, repost):
    rule = Rule(by="similar", max=1, per="1d", action="drop")
    live = Reranker("upstream", policy=Policy(rules=[rule], reserve="10m", similar_threshold=0.9))
    offers = [{"item_id": item, "base_score": 1, "embedding": [1, 0]} for item in (first, repost)]
    assert [len(live.rank("u", [offer])) for offer in offers] == [1, 0]


@pytest.mark.parametrize("with_arms", [False, True])
def test_new_rules_get_their_columns_from_the_start_up_tables(with_arms, tmp_path):
    tables = {"items": tmp_path / "items.csv", "users": tmp_path / "users.csv"}
    tables["items"].write_text("item_id,creator,category\na,x,old\nb,y,old\nc,x,old\n")
    tables["users"].write_text("user_id,country\nu,fr\n")
    live = LiveExperiment([{"name": "only"}], **tables) if with_arms else Reranker("upstream", **tables)
    ranking_one = live.arms["only"] if with_arms else live
    live.put_items([{"item_id": "a", "category": "new"}])
    live.record([event("a", 0)])
    rule = Rule(by="creator", max=1, per="1d", where={"country": "fr"}, action="drop")
    ranking_one.use_policy(Policy(rules=[rule]))
    assert sent(live, 1, k=3) == "b"
    assert live.recent_log().optional["category"].decode().to_list() == ["new"]


def test_a_rule_on_a_numeric_feature_is_refused_before_any_rank():
    ranker = Probe(features={"price": "number"})
    with pytest.raises(InputError, match="'where' of rule 1 names 'price'"):
        Reranker(ranker, policy=Policy(rules=[Rule(max=1, per="1d", where={"price": 0})]))


def test_the_advice_for_a_missing_segment_covers_users_too():
    live = Reranker("upstream", policy=Policy(rules=[Rule(max=1, per="1d", where={"country": "fr"})]))
    assert "'country' beside user_id or with each candidate" in live.rank("u", CANDIDATES).warning


def test_a_filter_on_lists_needs_a_group_and_says_so():
    policy = Policy(rules=[Rule(max=1, per="1d", where={"tags": "y"}, action="drop")])
    offers = [{"item_id": "a", "base_score": 1, "tags": ["x", "y"]}]
    with pytest.raises(InputError, match="--group tags"):
        Reranker("upstream", policy=policy).rank("u", offers)
    live = Reranker("upstream", policy=policy, groups=["tags"], history=[event("a", 0)])
    assert len(live.rank("u", offers, timestamp=START + MINUTE)) == 0


@pytest.mark.parametrize("source", ["rows", "items"])
@pytest.mark.parametrize("wanted", ["y", "x|y"])
def test_filters_match_each_value_of_a_segment_live_and_offline(source, wanted):
    moods = {"a": "x|y", "b": "x", "c": '["z", "y"]', "d": "y,z", "e": "y", "f": "x, y"}
    scope = {"mood": [wanted]}
    policy = Policy(rules=[Rule(by="user", max=1, per="1d", where=scope, count=scope)])
    items = pl.DataFrame({"item_id": moods.keys(), "mood": moods.values()})
    rows = items.with_columns(user_id=pl.lit("u"), timestamp=START, base_score=0.5)
    rows, reading = (rows, {}) if source == "rows" else (rows.drop("mood"), {"items": items})
    history = rows.head(1).with_columns(timestamp=START - MINUTE, clicked=False)
    held = {"a", "c", "d", "e"} if wanted == "y" else {"a"}

    with Reranker("upstream", policy=policy, history=history, **reading) as live:
        ranking = live.rank("u", rows.drop("user_id", "timestamp"), timestamp=START)
    assert {item.item_id for item in ranking if item.held_by} == held
    assert (
        set(load("upstream").rank(rows, history, policy, **reading).drop_nulls("held_by")["item_id"]) == held
    )
