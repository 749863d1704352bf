import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.serving.conftest import shared_places
from tests.serving.probe import START, Probe, click, event, frame, offline, online
from wearout import InputError, Reranker, simulate, train
from wearout.data.log import MINUTE
from wearout.policies.policy import Policy
from wearout.serving.export import stored_frame

SCORED = [{"item_id": item, "base_score": score} for item, score in zip("abc", (3, 2, 1), strict=True)]


def test_the_upstream_score_alone_is_capped_and_explained():
    live = Reranker("upstream", policy=Policy(cap=2))
    live.record([event("a", 1), event("a", 2), event("b", 2)])
    ranking = live.rank("u", SCORED, timestamp=START + 5 * MINUTE, explain=True)
    assert [(item.item_id, item.rank) for item in ranking] == [("b", 1), ("c", 2), ("a", 3)]
    why = ranking[2].explain
    assert (why.model_score, why.model_rank, why.reasons) == (3, 1, ["cap"])
    assert why.factors == {"views_before": 2, "clicks_before": 0, "time_since_last_view": 3}
    assert [item.item_id for item in live.rank("someone else", SCORED, k=2)] == ["a", "b"]


def test_a_policy_gives_the_same_scores_live_as_offline():
    policy = Policy(cap=2, cap_minutes=30, cooldown_minutes=3, decay=0.5)
    events = [
        event("abcdeab"[minute % 7], minute * 4, category="xy"[minute % 7 % 5 % 2]) for minute in range(20)
    ]
    live = Reranker(Probe(), policy=policy)
    live.record(events)
    assert online(live, "u", "abcde", 78) == offline(Probe(), events, "u", "abcde", 78, policy)


def test_ids_come_back_as_given_and_42_is_the_text_42():
    live = Reranker(Probe())
    live.record([event(7, 1, 42), event("007", 1, "42")])
    scores = online(live, "42", [7, "7", "007", 2**53 + 1], 5)
    assert scores[7] == scores["7"] != scores[2**53 + 1]
    assert set(stored_frame(live.store)["item_id"]) == {"7", "007"}


def test_every_spelling_of_a_time_is_the_same_event():
    moment = datetime.fromtimestamp(START // 10**6, UTC)
    spellings = [
        START // 10**6,
        START // 1000,
        str(START),
        START * 1000,
        moment,
        moment.isoformat(),
        np.int64(START),
    ]
    spellings += [pd.Timestamp(moment), np.datetime64(START * 1000, "ns"), moment.replace(tzinfo=None)]
    live = Reranker(Probe())
    live.record(event("a", 0) | {"timestamp": spelling} for spelling in spellings)
    assert stored_frame(live.store)["timestamp"].to_list() == [moment]


@pytest.mark.parametrize("none", [0, -1, "", None])
def test_a_click_time_that_stands_for_none_is_no_click(none):
    live = Reranker(Probe())
    live.record([event("a", 1, clicked=None, click_time=none)])
    assert online(live, "u", "a", 9) == offline(Probe(), [event("a", 1)], "u", "a", 9)


def test_times_without_a_zone_are_in_the_one_that_files_are_read_in():
    probe, row = (
        Probe("published"),
        event("a", 0, timestamp="2024-03-01 09:00:00", published="2024-03-01 08:00"),
    )
    local, plain = Reranker(probe, timezone="Asia/Tokyo"), Reranker(probe)
    local.record(frame([row]))
    local.record([row])
    plain.record([row | {"timestamp": "2024-03-01T00:00:00Z"}])
    assert len(stored_frame(local.store)) == 1
    assert local.rank(
        "u", [{"item_id": "a", "published": row["published"]}], timestamp="2024-03-01 09:05:00"
    ) == plain.rank("u", [{"item_id": "a", "published": "2024-02-29 23:00"}], timestamp="2024-03-01 00:05:00")
    with pytest.raises(InputError, match="Europe/Paris"):
        Reranker(probe, timezone="Mars")


def test_requests_may_name_columns_and_spell_times_as_the_callers_files_do():
    names = {"user_id": "member", "item_id": "post", "timestamp": "at", "position": "slot"}
    ours, theirs = Reranker(Probe("position")), Reranker(Probe("position"), columns=names, time_format="ms")
    events = [
        {"user_id": "u", "item_id": "a", "timestamp": n, "position": n, "clicked": 0} for n in (1, 2, 3)
    ]
    ours.record(events)
    renamed = [{names.get(name, name): value for name, value in row.items()} for row in events]
    theirs.record([row | {"at": 1000 * row["at"]} for row in renamed[:2]] + [events[2] | {"timestamp": 3000}])
    assert stored_frame(theirs.store).equals(stored_frame(ours.store))
    asked = {"member": "u", "at": 90_000, "candidates": [{"post": "a"}]}
    assert theirs.answer(asked) == ours.rank("u", ["a"], timestamp=90)
    with pytest.raises(InputError, match=re.escape("events[0].user_id")):
        theirs.record([{"post": "a", "at": 1, "clicked": 0}])


@pytest.mark.parametrize("ahead", [30, 9 * 3600])
@pytest.mark.parametrize("says_now", [False, True])
def test_a_rank_for_the_present_counts_impressions_from_a_clock_that_is_ahead(ahead, says_now, small_pages):
    live, time_there = Reranker("upstream", policy=Policy(cooldown_minutes=30)), time.time() + ahead
    live.record([event(item, 0) | {"timestamp": time_there} for item in "adefghijkl"])
    assert live.rank("u", SCORED, timestamp=time.time() if says_now else None)[0].item_id == "b"
    assert live.rank("u", SCORED, timestamp=time.time() - 600)[0].item_id == "a"


def test_the_recent_log_has_the_whole_histories_of_the_most_recently_active_users(place):
    with Reranker(Probe(), place) as live:
        assert len(live.recent_log()) == 0
        live.record([event("a", minute, f"u{user}") for user in range(9) for minute in (-50, user)])
        live.put_items([{"item_id": "a", "category": "x"}])
        log = live.recent_log(7)
        assert sorted(log.user.decode()) == ["u6", "u6", "u7", "u7", "u8", "u8"]
        assert set(log.category.decode()) == {"x"}


@shared_places
def test_workers_share_small_values(place):
    with Reranker(Probe(), place) as one, Reranker(Probe(), place) as other:
        assert one.shared_value("n") is None
        for live in (one, other):
            live.update_shared_value("n", lambda value: (value or b"") + b".")
        assert one.shared_value("n") == b".."


def test_a_model_that_the_callers_check_refuses_is_not_used():
    def refuse(current, new):
        raise InputError(f"{new.name} is worse than {current.name}")

    live = Reranker(Probe())
    with pytest.raises(InputError, match="upstream is worse than probe"):
        live.use("upstream", refuse)
    assert live.ranker.name == "probe"


def test_a_user_whose_id_only_a_file_could_bring_can_be_deleted():
    live = Reranker(Probe(), history=frame([event("a", 1, "x" * 300)]))
    live.delete_user("x" * 300)
    assert stored_frame(live.store).is_empty()


def test_the_rows_of_a_csv_file_may_be_sent_as_text():
    rows = [event("a", 1, position=2, age=30.5), event("b", 2, clicked=1, position=None, age=None)]
    typed, textual = Reranker(Probe()), Reranker(Probe())
    typed.record(rows)
    textual.record(
        [{name: "" if value is None else str(value) for name, value in row.items()} for row in rows]
    )
    assert stored_frame(textual.store).equals(stored_frame(typed.store))
    candidates = [{"item_id": "a", "base_score": ""}, {"item_id": "b", "base_score": "0.5"}]
    assert Reranker("upstream").rank("u", candidates, impression_id=7, arm="b")[0].score == 0.5


def test_a_body_may_be_a_bare_list_of_rows_and_any_other_form_is_shown_the_right_one():
    live = Reranker(Probe("category"))
    assert live.take("items", b'[{"item_id": 1, "category": "x"}]').accepted == 1
    assert live.rank("u", [1]).missing == []
    with pytest.raises(InputError, match=re.escape('The form is {"items": [{"item_id"')):
        live.take("items", b'{"1": {"category": "x"}}')


def test_events_of_other_kinds_are_acknowledged_and_counted():
    live = Reranker(Probe(), click_events=["Open"])
    kinds = ["view", "open", "share"]
    receipt = live.record([event("a", minute, clicked=None, event=kind) for minute, kind in enumerate(kinds)])
    assert (receipt.accepted, receipt.ignored) == (2, 1)
    assert online(live, "u", "a", 9) == offline(Probe(), [event("a", 0), click("a", 1)], "u", "a", 9)


def test_a_trained_upstream_model_names_a_missing_score_and_the_untrained_one_refuses():
    model = train(simulate(rows=2000, ranker="personalised").log, "upstream")
    ranking = Reranker(model).rank("u", ["a", "b"])
    assert len(ranking) == 2 and ranking.missing == ["base_score"]
    with pytest.raises(InputError, match="base_score"):
        Reranker("upstream").rank("u", ["a", "b"])


def test_a_model_of_clicks_alone_takes_bare_events_as_clicks():
    probe, events = (
        Probe(clicks_only=True),
        frame([event("a", 1), event("a", 2, "v")]).drop("clicked").to_dicts(),
    )
    live = Reranker(probe)
    live.record(events)
    assert online(live, "u", "ab", 9) == offline(probe, events, "u", "ab", 9)
    assert stored_frame(live.store).columns == ["user_id", "item_id", "timestamp"]


def test_a_model_of_clicks_alone_does_not_turn_a_feeds_clicks_into_showings():
    live, events = Reranker(Probe(clicks_only=True)), [event("a", 1), click("a", 2)]
    for row in events:
        live.record([row])
    assert online(live, "u", "a", 9) == offline(Probe(), events, "u", "a", 9)


def test_exported_rows_can_be_recorded_again():
    one, other = Reranker(Probe()), Reranker(Probe())
    one.record([event("a", 1), click("a", 2), click("b", 3), event("c", 4)])
    other.record(stored_frame(one.store).to_dicts())
    assert stored_frame(other.store).equals(stored_frame(one.store))


def test_threads_that_share_a_commit_each_get_their_own_receipt(tmp_path):
    def record(number):
        fresh = event("a", 50 * 1440 + number, f"u{number % 3}", **({"position": 1} if number % 2 else {}))
        return live.record([fresh] + [event("a", 0)] * (number % 4)).ignored

    with Reranker(Probe(), tmp_path / "s.db") as live, ThreadPoolExecutor(8) as threads:
        live.record([event("b", 50 * 1440 + minute, position=2) for minute in range(20)])
        assert list(threads.map(record, range(200))) == [0, 1, 2, 3] * 50
        assert dict(stored_frame(live.store)["position"].value_counts().rows()) == {None: 100, 1: 100, 2: 20}


def test_an_input_that_nobody_gave_is_scored_as_unknown_and_the_caller_is_told_what_to_send(caplog):
    live = Reranker(Probe("category", "age", "base_score"))
    bare = [live.rank("u", ["a", "b"], timestamp=START) for _ in range(2)][-1]
    assert bare.missing == ["age", "base_score", "category"]
    assert re.search(r"'age' .*PUT /users.*'base_score' with each .*'category' .*PUT /items", bare.warning)
    assert caplog.messages == [bare.warning]
    unknown = [{"item_id": item, "category": None, "base_score": None} for item in "ab"]
    told = live.rank("u", unknown, timestamp=START, age=None)
    assert (told.items, told.missing, told.warning) == (bare.items, bare.missing, None)


def test_missing_names_an_input_that_some_item_or_this_user_lacks():
    live = Reranker(Probe("category", "age"))
    live.put_users([{"user_id": "u", "age": 30}])
    live.put_items([{"item_id": "a", "category": "x"}])
    assert live.rank("u", ["a"]).missing == []
    assert live.rank("new user", ["a", "new item"]).missing == ["age", "category"]


def test_a_stored_upstream_score_does_not_stand_in_for_the_requests():
    live = Reranker("upstream")
    live.record([event("a", 1, base_score=0.5)])
    with pytest.raises(InputError, match="base_score"):
        live.rank("u", ["a"])


def test_events_that_lack_an_input_are_kept_and_both_calls_say_so():
    live = Reranker(Probe("position"))
    assert live.record([event("a", 1)]).missing == ["position"]
    assert live.rank("u", ["a"], timestamp=START + 5 * MINUTE).missing == ["position of past events"]


def test_attributes_come_from_the_request_then_the_tables_then_the_newest_event():
    probe = Probe("category", "gender", "published")
    events = [
        event("a", 2, category="new", gender="f", published=START - MINUTE),
        event("a", 1, category="old", gender="m", published=START),
        event("b", 1, category="old", gender="m", published=START),
    ]
    live = Reranker(probe)
    for row in events:
        live.record([row])
    assert online(live, "u", "ab", 9) == offline(probe, events, "u", "ab", 9)

    items, users = frame([{"item_id": "a", "category": "old"}]), frame([{"user_id": "u", "gender": "x"}])
    live.put_items(items)
    live.put_users(users)
    assert online(live, "u", "ab", 9) == offline(probe, events, "u", "ab", 9, items=items, users=users)

    asked = live.rank("u", [{"item_id": "a", "category": "new"}], timestamp=START + 9 * MINUTE, gender="f")
    assert asked[0].score == offline(probe, events, "u", "a", 9)["a"]


def test_past_events_take_their_category_from_the_request_if_nothing_else_has_it():
    told, bare = Reranker(Probe("category")), Reranker(Probe("category"))
    told.record([event("a", 1, category="x")])
    bare.record([event("a", 1)])
    candidates = [{"item_id": item, "category": "x"} for item in "ab"]
    assert bare.rank("u", candidates, timestamp=START + 5 * MINUTE) == told.rank(
        "u", candidates, timestamp=START + 5 * MINUTE
    )


def test_features_reach_the_model_and_the_export():
    probe = Probe(features={"price": "number", "device": "label"})
    live = Reranker(probe)
    live.record([event("a", 1, price=2.5, device="tv", unnamed="dropped")])
    live.record(frame([event("b", 1, price=1.5)]))
    exported = stored_frame(live.store).sort("item_id")
    assert exported.select("price", "device").rows() == [(2.5, "tv"), (1.5, None)]
    assert "unnamed" not in exported.columns
    scores = {
        live.rank("u", [{"item_id": "a", "price": price}], timestamp=START, device=device)[0].score
        for price, device in ((1, "tv"), (2, "tv"), (1, "phone"))
    }
    assert len(scores) == 3


def test_a_table_whose_labels_all_look_like_numbers_gives_labels():
    live = Reranker(Probe(features={"size": "label"}))
    live.record(frame([event("a", 1, size="038")]))
    live.record([event("b", 2, size="XL"), event("c", 3)])
    live.put_items(frame([{"item_id": "c", "size": 40}]))
    assert stored_frame(live.store)["size"].cast(pl.String).to_list() == ["038", "XL", "40"]


def test_a_log_loaded_with_a_table_follows_a_later_table():
    probe, events = Probe("category"), [event("a", 1), event("b", 2, clicked=1), click("c", 3)]
    before, after = (
        frame([{"item_id": i, "category": c} for i, c in zip("abc", cs, strict=True)])
        for cs in ("xyz", "xxx")
    )
    live = Reranker(probe, history=frame(events), items=before)
    assert online(live, "u", "abc", 9) == offline(probe, events, "u", "abc", 9, items=before)
    live.put_items(after)
    assert online(live, "u", "abc", 9) == offline(probe, events, "u", "abc", 9, items=after)


@pytest.mark.parametrize("table", [pl.DataFrame, pd.DataFrame, lambda rows: pl.DataFrame(rows).to_arrow()])
def test_candidates_and_events_may_be_tables(table):
    live = Reranker("upstream", policy=Policy(cap=1))
    assert live.record(table([event("a", 1)])).accepted == 1
    assert [item.item_id for item in live.rank("u", table(SCORED), timestamp=START + 5 * MINUTE)] == [*"bca"]


def test_empty_calls_do_nothing_and_oversized_ones_are_refused():
    live = Reranker(Probe())
    assert (live.record([]).accepted, live.put_items([]).accepted, len(live.rank("u", []))) == (0, 0, 0)
    assert len(live.rank("u", np.arange(10_000))) == 10_000
    with pytest.raises(InputError, match="10000"):
        live.rank("u", range(10_001))
    with pytest.raises(InputError, match="timestmap"):
        live.rank("u", ["a"], timestmap=1)


def test_many_groups_and_a_time_15_hours_ahead_are_taken_but_no_later_one():
    groups = [f"g{number}" for number in range(13)]
    probe, row = Probe(*groups), event("a", 0, **{name: name for name in groups})
    live, limit = Reranker(probe, history=[row]), time.time() + 15 * 3600
    assert online(live, "u", "a", 9) == offline(probe, [row], "u", "a", 9)
    with pytest.raises(InputError, match="in the future"):
        live.record([row | {"timestamp": limit + 3000}])
    assert live.record([row | {"timestamp": limit}]).accepted == 1


def test_a_new_model_that_needs_what_no_request_gives_is_refused():
    live = Reranker(Probe())
    live.rank("u", ["a"])
    with pytest.raises(InputError, match="base_score"):
        live.use("upstream")
    live.rank("u", SCORED)
    live.use("upstream")
    assert live.rank("u", SCORED)[0].score == 3


def test_rows_may_come_alone_from_a_generator_or_after_a_bad_one():
    live = Reranker("upstream")
    assert live.put_items({"item_id": "a", "category": "news"}).accepted == 1
    assert live.put_users({"user_id": user, "age": 30} for user in "uv").accepted == 2
    assert live.record_identities({"anonymous_id": id_, "user_id": "u"} for id_ in "xy").accepted == 2
    receipt = live.record([None, event("a", 1, "x")])
    assert (receipt.accepted, receipt.rejected_count) == (1, 1)
    assert stored_frame(live.store).select("user_id", "category", "age").rows() == [("u", "news", 30)]
    with pytest.raises(InputError, match="anonymous_id"):
        live.record_identities(None)


def test_candidates_may_be_a_lazy_frame():
    assert [item.item_id for item in Reranker("upstream").rank("u", pl.LazyFrame(SCORED))] == ["a", "b", "c"]


@pytest.mark.parametrize("store", [None, Policy(cap=1)])
def test_an_argument_that_is_no_store_creates_no_file(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="A store is"):
        Reranker("upstream", store)
    assert not list(tmp_path.iterdir())
