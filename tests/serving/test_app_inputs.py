"""Views, segments, outcomes, many-valued groups, identities and embeddings in a store."""

import numpy as np
import polars as pl
import pytest

import wearout
from tests.serving.conftest import contents, shared_places
from tests.serving.probe import START, AppProbe, as_events, click, event, frame
from wearout import InputError, Policy, Reranker, Rule, read_log
from wearout.api.rank import rank
from wearout.data.log import HOUR, MINUTE
from wearout.io.options import ReadOptions
from wearout.io.tables import log_frame
from wearout.serving.export import export

ONCE = {
    key: Policy(rules=[Rule(by=key, max=1, per="1d", action="drop")]) for key in ("item", "similar", "tags")
}
OUTCOMES = ("revenue", "hide", "unsubscribe")


def offered(live, user, *items, minute=100):
    rows = [{"base_score": 1} | (item if isinstance(item, dict) else {"item_id": item}) for item in items]
    return "".join(sorted(item.item_id for item in live.rank(user, rows, timestamp=START + minute * MINUTE)))


@pytest.fixture(scope="module")
def app():
    feed = wearout.simulate(
        scenario="app", rows=3000, days=4, seed=2, anonymous_share=0.5, hide_rate=0.05, unsubscribe_rate=0.1
    )
    users = feed.frame.select(user_id="true_user_id", country="country").unique()
    events = as_events(feed.frame)
    now = events["timestamp"].max() + HOUR
    asked = feed.frame.select("user_id").unique().join(feed.items.select("item_id")[::9], how="cross")
    asked = asked.sort("user_id", "item_id").with_columns(timestamp=now, surface=pl.lit("home"))
    tables = {"items": feed.items, "users": users, "identities": feed.identities}
    scores = rank(AppProbe(), asked, events, Policy(), ReadOptions(**tables))["score"]
    assert len(feed.identities) and events["event"].n_unique() == 6
    return tables, events, asked.with_columns(scores)


def assert_same_scores(live, asked):
    for (user,), rows in asked.group_by("user_id", maintain_order=True):
        ranking = live.rank(user, rows["item_id"].to_list(), timestamp=rows["timestamp"][0], surface="home")
        scores = {item.item_id: item.score for item in ranking}
        assert [scores[item] for item in rows["item_id"]] == pytest.approx(rows["score"].to_list(), rel=1e-9)


@shared_places
def test_live_equals_offline_in_any_order_of_arrival(app, place, tmp_path):
    tables, events, asked = app
    rows = events.sample(fraction=1, shuffle=True, seed=0).to_dicts()
    items, links = tables["items"].to_dicts(), tables["identities"].to_dicts()
    with Reranker(AppProbe(), place) as live, Reranker(AppProbe(), place) as other_worker:
        live.put_users(tables["users"].to_dicts())
        for part in range(4):
            live.record(rows[part::4] + rows[:50])
            live.put_items(items[part::4])
            live.record_identities(links[part::4])
            other_worker.check_store()
        assert_same_scores(other_worker, asked)

        written = export(live.store, tmp_path / "events.parquet")
        reading = {"groups": ["tags"], "by": ["kind", "country"], "outcomes": OUTCOMES}
        logs = (
            read_log(tmp_path / "events.parquet", items=written.embeddings, **reading),
            read_log(events, **tables, **reading),
        )
        names = [
            "user_id",
            "item_id",
            "timestamp",
            "click_time",
            "tags",
            "similar",
            *reading["by"],
            *OUTCOMES,
        ]
        exported, original = (log_frame(log).select(names).cast(pl.String) for log in logs)
        assert exported.equals(original)
        np.testing.assert_equal(*(log.outcome_times for log in logs))


@pytest.mark.parametrize("form", ["files", "log", "frames"])
def test_a_loaded_history_equals_offline(app, form, tmp_path):
    tables, events, asked = app
    if form == "log":
        reading = {"groups": ["tags"], "by": ["kind", "country"], "outcomes": OUTCOMES}
        live = Reranker(AppProbe(), history=read_log(events, **tables, **reading))
    elif form == "frames":
        live = Reranker(AppProbe(), **tables)
        for _, part in events.sort("event").group_by("event", maintain_order=True):
            live.record(part)
    else:
        paths = {name: tmp_path / f"{name}.parquet" for name in (*tables, "history")}
        for name, table in (tables | {"history": events}).items():
            table.write_parquet(paths[name])
        Reranker(AppProbe(), tmp_path / "state.db", **paths).close()
        live = Reranker(AppProbe(), tmp_path / "state.db", **paths)
    with live:
        assert_same_scores(live, asked)


def test_a_served_row_counts_once_it_is_viewed_or_clicked():
    live = Reranker("upstream", policy=ONCE["item"])
    live.record([event(item, 0, viewed=False, impression_id="r") for item in "abc"])
    assert offered(live, "u", *"abc") == "abc"
    live.record([event("a", 5, impression_id="r"), click("b", 6)])
    assert offered(live, "u", *"abc") == "c"
    assert list(live.recent_log().time) == [START, START]


def test_an_outcome_waits_for_its_impression():
    policy = Policy(rules=[Rule(by="item", of="hide", max=1, per="1d", action="drop")])
    live = Reranker("upstream", policy=policy)
    hide = event("a", 50, clicked=None, event="Hide")
    assert live.record([hide, hide | {"event": "share"}]).unknown_events == {"share": 1}
    assert offered(live, "u", *"ab") == "ab"
    live.record([event("a", 0), event("b", 0)])
    assert (offered(live, "u", *"ab", minute=49), offered(live, "u", *"ab")) == ("ab", "b")
    with pytest.raises(InputError, match="'hide' is unknown"):
        live.rank("u", ["a"], hide=1)


def test_every_value_of_a_group_counts_wherever_it_was_given(place):
    with Reranker("upstream", place, ONCE["tags"]) as live:
        live.put_items([{"item_id": "b", "tags": "z|y"}, {"item_id": "e", "tags": ["v"]}])
        live.record([event("a", 0, tags=["x", "y"]), event("f", 0, "other", tags="w|x")])
        assert (
            offered(
                live,
                "u",
                "b",
                {"item_id": "c", "tags": ["q", "x"]},
                {"item_id": "d", "tags": "q|r"},
                "e",
                "f",
            )
            == "de"
        )
        receipt = live.record([event("a", 1, tags=list(range(101))), event("a", 2, tags=list(range(100)))])
        assert receipt.accepted == 1 and "more than 100 values" in receipt.rejected[0].reason


def test_a_new_item_joins_its_near_duplicates_at_once(place):
    policy = Policy(rules=ONCE["similar"].rules, similar_threshold=0.9)
    with Reranker("upstream", place, policy) as live:
        assert "embedding" in live.rank("u", [{"item_id": "a", "base_score": 1}]).warning
        assert offered(live, "u", {"item_id": "a", "embedding": [1, 0]}) == "a"
        live.record([event("a", 0)])
        live.put_items([{"item_id": "b", "embedding": "[0.94, 0.34]"}, {"item_id": "z", "embedding": [0, 1]}])
        assert (
            offered(live, "u", "b", {"item_id": "c", "embedding": np.array([0.77, 0.64])}, "y", "z") == "yz"
        )
        live.put_items([{"item_id": "b", "embedding": [-1, 0]}, {"item_id": "z"}])  # `b` linked `c` to `a`.
        assert offered(live, "u", *"abcz") == "bcz"
        live.use_policy(Policy(rules=policy.rules, similar_threshold=0.5))
        assert offered(live, "u", *"abcz") == "b"
        before = contents(live.store)
        for bad in ([1, 2, 3], [1, None], "text", [[1, 2]], [1e99, 1]):
            with pytest.raises(InputError, match="embedding of item 'n'"):
                live.put_items([{"item_id": "n", "category": "x", "embedding": bad}])
        assert contents(live.store) == before


def test_without_a_threshold_the_store_chooses_the_one_that_a_log_would_get(app):
    items = app[0]["items"]
    live = Reranker("upstream", policy=ONCE["similar"], items=items)
    duplicates = read_log(frame([event(0, 0)]), items=items).embeddings.duplicates
    live.record([event(item, 0) for item in duplicates["similar"].unique()])
    ranking = live.rank("u", items.select("item_id", base_score=1), timestamp=START + HOUR)
    assert {str(item.item_id) for item in ranking.dropped} == {*duplicates["item_id"], *duplicates["similar"]}


def test_a_shared_device_is_parted_again_and_deletion_covers_every_id(place):
    with Reranker("upstream", place, ONCE["item"]) as live:
        live.record(
            [event("a", 0, "phone"), event("b", 0, "tablet"), event("c", 0, "ann"), event("d", 0, "bob")]
        )
        live.record_identities([{"anonymous_id": each, "user_id": "ann"} for each in ("phone", "tablet")])
        assert offered(live, "ann", *"abcd") == offered(live, "phone", *"abcd") == "d"
        live.take("identities", b'{"anonymousId": "tablet", "userId": "bob"}')
        assert [offered(live, each, *"abcd") for each in ("ann", "bob", "tablet")] == ["bd", "abc", "acd"]

        live.delete_user("phone")
        assert live.recent_log().user.decode().to_list() == ["bob"]
        assert not any(
            name in value for name in (b"ann", b"phone") for value in contents(live.store).values()
        )
        assert live.record([event("a", 0, each) for each in ("ann", "phone", "tablet")]).ignored == 3
        live.record([event("a", 0, "laptop")])
        live.record_identities({"anonymous_id": "laptop", "user_id": "ann"})
        assert len(live.recent_log()) == 1


def test_an_anonymous_id_stands_in_for_an_empty_user_id():
    live = Reranker("upstream", policy=ONCE["item"])
    live.record([event("a", 0, None, anonymousId="phone"), event("b", 0, "ann", anonymousId="phone")])
    request = {"anonymous_id": "phone", "timestamp": START + HOUR}
    ranking = live.answer(request | {"candidates": [{"item_id": item, "base_score": 1} for item in "ab"]})
    assert [item.item_id for item in ranking] == ["b"]


def test_a_reservation_follows_its_person():
    live = Reranker("upstream", policy=Policy(rules=ONCE["item"].rules, reserve="1h"))
    assert offered(live, "phone", "a") == "a"
    live.record_identities({"anonymous_id": "phone", "user_id": "ann"})
    assert (offered(live, "ann", "a", "b"), offered(live, "phone", *"abc")) == ("b", "c")


def test_rows_where_nothing_was_sent_are_ignored():
    live = Reranker("upstream", nothing_sent=["", "no_message"])
    receipt = live.record(
        [event(None, 0), event("no_message", 1), event("a", 2), event(None, 3, shown=False)]
    )
    assert (receipt.accepted, receipt.ignored, receipt.rejected) == (1, 3, [])
