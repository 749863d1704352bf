"""Parsing requests, and that a row means the same in a request as in a file or a frame."""

import csv
import json
import re
from datetime import UTC, datetime
from decimal import Decimal
from itertools import permutations
from uuid import UUID

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving.probe import START, Probe, event, offline, online
from wearout import InputError, Policy, Reranker
from wearout.api.rank import rank
from wearout.data.labels import keys_of
from wearout.data.schema import SCHEMA
from wearout.io.options import ReadOptions
from wearout.serving.export import stored_frame

MOMENTS = [
    "20240314", 20240314, 20240314150926, 1710428966, "1710428966123", 1710428966.25, "2024-03-14",
    "2024-03-14T15:09:26.5+01:00", "2024-03-14 15:09:26", "14.03.2024 15:09", "3/14/2024 3:09 PM",
    "14 March 2024", "2024-03-14 08:09:26 America/Los_Angeles", "01/02/2024", "soon",
]  # fmt: skip
NULLS = [None, "", "N/A", "NULL", "\\N", "(not set)"]
TEXT = st.text("aé7 |,NA-", min_size=1, max_size=4).filter(lambda text: text.strip()[:1] != "-")
VALUES = {
    "id": st.sampled_from(["u", 42, "42", "007", "NA", " padded ", 2**60, 7.0, "NULL"]),
    "label": st.sampled_from([*NULLS, "none", 3, "e\u0301"]) | TEXT,
    "category": st.sampled_from([*NULLS, "a|b", "Food, drink", '["x", "y"]', "e\u0301", 12]) | TEXT,
    "number": st.sampled_from(
        [*NULLS, "NA", 3, 0.1, "2,5", "1 200", "1\xa0000,25", "1,234.5", "1,250", "-1e3", "top"]
    ),
    "time": st.sampled_from([*MOMENTS, *NULLS, 0, -1, "0001-01-01T00:00:00Z", "9999-12-31", "0000-00-00"]),
    "flag": st.sampled_from([0, 1, True, False, "yes", "No", "1.0", None, "NULL", 2]),
}
SPECIAL = {
    "timestamp": st.sampled_from(MOMENTS),
    "published": st.sampled_from([*MOMENTS, *NULLS, 1999]),
    "event": st.sampled_from(["view", " Click", "", None]),
    "shown": st.sampled_from([0, 1, "true"]),
}


@st.composite
def rows(draw):
    """A row with any of the schema's columns, each under any of its names."""
    row = {}
    for name, column in SCHEMA.items():
        if name != "embedding" and (column.required or name == "clicked" or draw(st.integers(0, 2)) == 0):
            own = draw(st.sampled_from([name, name.title().replace("_", ""), *column.aliases.split()]))
            row[own] = draw(SPECIAL.get(name, VALUES[column.kind]))
    return row


def stored(send):
    """The stored events as text, without empty columns; None if they were refused."""
    live = Reranker(Probe(), timezone="Europe/Paris")
    try:
        send(live)
    except InputError:
        return None
    events = stored_frame(live.store).cast(pl.String).to_dicts()
    return [{name: value for name, value in each.items() if value is not None} for each in events]


@settings(max_examples=120)
@given(rows())
def test_a_row_gives_the_same_stored_event_from_a_file_a_frame_and_a_request(tmp_path_factory, row):
    path = tmp_path_factory.getbasetemp() / "row.csv"
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([row, row.values()])
    by_request = stored(lambda live: live.take("events", json.dumps([row]).encode()))
    assert stored(lambda live: live.record(path)) == by_request
    assert stored(lambda live: live.record(pl.DataFrame([row]))) == by_request


@given(st.data(), st.sampled_from(["item_id", "gender", "category", "position", "timestamp", "clicked"]))
def test_a_row_means_the_same_in_any_batch(data, name):
    usual = {"timestamp": st.integers(10**9, 17 * 10**11), "position": st.floats(0, 9)}
    values = usual.get(name, st.integers(0, 2)) | VALUES[SCHEMA[name].kind]
    batch = [event("a", 1) | {name: value} for value in data.draw(st.lists(values, min_size=3, max_size=3))]
    parser = Reranker(Probe()).schema

    def parsed(events):
        body = {"events": [event("z", 0, **{name: 1} if name not in batch[0] else {}), *events]}
        found = parser.events(body, bare_is_click=False, clicks_so_far=False).events
        column = found.columns.get(name, [None] * len(found.time))
        return list(zip(found.time, found.click_time, column, strict=True))[1:]

    assert parsed(batch) == [each for row in batch for each in parsed([row])]


@pytest.mark.parametrize(
    ("fault", "field", "reason"),
    [
        ({"timestamp": "yesterday"}, "timestamp", "'yesterday' is not a time"),
        ({"timestamp": "01/02/2024"}, "timestamp", "the day or the month"),
        ({"timestamp": None}, "timestamp", "missing"),
        ({"timestamp": "2999-01-01"}, "timestamp", "in the future"),
        ({"clicked": "perhaps"}, "clicked", "not 0/1"),
        ({"item_id": ""}, "item_id", "not an id"),
        ({"item_id": 10**300}, "item_id", "301 characters"),
        ({"item_id": "\ud800"}, "item_id", "surrogates"),
        ({"user_id": "x" * 257}, "user_id", "257 characters"),
        ({"user_id": "undefined"}, "user_id", "not an id"),
        ({"position": "top"}, "position", "'top' is not a number"),
        ({"position": 1e39}, "position", "too large"),
        ({"category": {"a": 1}}, "category", "not one id or label"),
        ({"price": [0.1, 0.2]}, "price", "not a number"),
        ({"pos": 1, "slot": 2}, "event", "position could be any of"),
    ],
)
def test_a_bad_event_is_named_and_the_rest_of_its_batch_is_stored(fault, field, reason, caplog):
    live, bad = Reranker(Probe(features={"price": "number"})), event("b", 1) | fault
    receipt = live.record([event("a", 1), bad, event("c", 1)])
    assert (receipt.accepted, receipt.ignored, receipt.rejected_count) == (2, 0, 1)
    (rejection,) = receipt.rejected
    assert (rejection.index, rejection.field) == (1, field)
    assert re.match(rf"events\[1\].*{reason}", rejection.reason) and rejection.reason in caplog.text
    assert sorted(stored_frame(live.store)["item_id"]) == ["a", "c"]
    with pytest.raises(InputError, match=reason):
        live.record([bad])


def test_a_receipt_counts_every_row_and_names_unknown_events():
    bare = {"user_id": "u", "item_id": "a", "timestamp": START}
    body = [event("a", 1), {"event": "Viewed"}, bare | {"event": "viewed"}, bare, *[7] * 1500]
    receipt = Reranker(Probe()).take("events", json.dumps(body).encode())
    assert (receipt.accepted, receipt.ignored, receipt.rejected_count) == (1, 2, 1501)
    assert (receipt.unknown_events, len(receipt.rejected)) == ({"viewed": 2}, 1000)
    assert "neither 'clicked' nor 'event'" in receipt.rejected[0].reason


def test_a_rank_request_takes_the_names_and_values_that_a_file_does():
    live = Reranker(Probe("category", "base_score", "age"))
    live.record([event("a", 1, category="x")])
    plain = live.rank("u", [{"item_id": "a", "category": "x", "base_score": 0.5}], timestamp=START + 10**9)
    candidate = {"sku": " a", "Genre": "x|y", "score": "0,5", "title": {"not": "read"}}
    body = {"userId": "u", "ts": START + 10**9, "user_age": "N/A", "candidates": [candidate]}
    assert live.answer(json.dumps(body).encode())[0].score == plain[0].score


def test_a_feature_named_like_a_time_is_not_the_time_of_a_rank_request():
    parser = Reranker(Probe(features={"day": "number"})).schema
    request = parser.rank({"user_id": "u", "day": 3, "candidates": [{"item_id": "a"}]}, START)
    assert (request.time, request.columns["day"].tolist()) == (START, [3])


@pytest.mark.parametrize("as_sent", [list, json.dumps])
def test_events_with_lists_of_items_mean_what_they_do_in_a_file(as_sent):
    def ga4(name, minute, *items):
        return {
            "user_id": "u",
            "timestamp": START + minute * 60_000_000,
            "event": name,
            "items": as_sent([{"item_id": item, "index": place} for place, item in enumerate(items, 1)]),
            "params": as_sent([{"key": "page", "value": {"string_value": "home", "int_value": None}}]),
        }

    columns = {"item_id": "items.item_id", "position": "items.index", "surface": "params.page"}
    rows = [ga4("impression", 0, *"abc"), ga4("impression", 1), ga4("click", 2, "b")]
    live = Reranker("upstream", columns=columns)
    receipt = live.record([*rows, ga4("impression", 3, *"de") | {"clicked": 1}])
    assert (receipt.accepted, receipt.ignored) == (4, 1)
    assert [(each.index, each.field) for each in receipt.rejected] == [(3, "clicked")] * 2
    from_file = Reranker("upstream", columns=columns, history=pl.DataFrame(rows))
    for each in (live, from_file):
        stored = stored_frame(each.store).select("item_id", "position", "surface", "clicked")
        assert stored.rows() == [("a", 1, "home", False), ("b", 2, "home", True), ("c", 3, "home", False)]


def test_a_dotted_name_reaches_into_an_event():
    live = Reranker(Probe(), columns={"item_id": "properties.sku"})
    live.record([{"user_id": "u", "properties": {"sku": "a"}, "timestamp": START, "clicked": 0}])
    assert stored_frame(live.store)["item_id"].to_list() == ["a"]


@pytest.mark.parametrize("known", [None, ""])
def test_an_empty_alternative_gives_way_to_the_next(known):
    live = Reranker(Probe(), columns={"user_id": "known|anonymous"})
    live.record([{"known": known, "anonymous": "v", "item_id": "a", "timestamp": START, "clicked": 0}])
    assert stored_frame(live.store)["user_id"].to_list() == ["v"]


@pytest.mark.parametrize("item", [UUID(int=7 << 100), Decimal("102.000000000"), np.int64(102)])
def test_a_typed_id_is_its_text_in_a_frame_and_a_request(item):
    text = str(item) if isinstance(item, UUID) else "102"
    column = [item.bytes if isinstance(item, UUID) else item]
    moment = datetime(2024, 3, 14, tzinfo=UTC)
    history = pl.DataFrame({"user_id": "u", "item_id": column, "timestamp": moment, "clicked": 0})
    live = Reranker("upstream", policy=Policy(cap=1), history=history)
    for asked in (item, text):
        candidates = [{"item_id": asked, "base_score": 1}, {"item_id": "fresh", "base_score": 0}]
        assert live.rank("u", candidates, timestamp="2024-03-14 01:00")[0].item_id == "fresh"


def test_the_surface_is_read_by_every_road_reaches_the_ranker_and_is_exported(tmp_path):
    class Recording(Probe):
        def score(self, batch):
            self.batch = batch
            return super().score(batch)

    pl.DataFrame([event("a", 1, surface="home")]).write_csv(tmp_path / "log.csv")
    live = Reranker(ranker := Recording(), history=tmp_path / "log.csv")
    live.record(pl.DataFrame([event("b", 2, Surface="related")]))
    live.take("events", json.dumps([event("c", 3, surface_id="push")]).encode())
    assert stored_frame(live.store)["surface"].to_list() == ["home", "related", "push"]

    live.rank("u", ["a", {"item_id": "b", "surface": "home"}], surface="push", timestamp=START + 10**9)
    assert ranker.batch.candidates.column("surface").tolist() == keys_of(["push", "home"]).tolist()
    assert ranker.batch.past.column("surface").tolist() == keys_of(["home", "related", "push"]).tolist()


@pytest.mark.parametrize("kind", ["number", "label", "group"])
def test_a_feature_or_group_may_still_be_called_surface(kind):
    probe = Probe("surface") if kind == "group" else Probe(features={"surface": kind})
    events = [event("a", 1, surface=1), event("b", 2, surface=2)]
    asked = [event("a", 9, surface=2)]
    expected = rank(probe, pl.DataFrame(asked).drop("clicked"), pl.DataFrame(events), Policy(), ReadOptions())
    live = Reranker(probe, history=pl.DataFrame(events[:1]))
    live.record(events[1:])
    assert live.rank("u", ["a"], surface=2, timestamp=asked[0]["timestamp"])[0].score == expected["score"][0]
    assert stored_frame(live.store)["surface"].cast(pl.Int64).to_list() == [1, 2]


def test_a_double_fired_impression_counts_once_live_in_any_order():
    events = [event("a", 1 + seconds / 60, impression_id="r") for seconds in (0, 1.5, 3)]
    for order in permutations(events):
        live = Reranker(Probe())
        for row in order:
            live.record([row])
        assert online(live, "u", "a", 9) == offline(Probe(), events[:1], "u", "a", 9)


def test_time_zero_is_a_placeholder_even_in_an_empty_store_unless_all_times_are_small():
    def at(*times):
        return [{"user_id": "u", "item_id": "a", "timestamp": time, "clicked": 0} for time in times]

    with Reranker(Probe()) as live:
        receipts = [live.record(at(*times)) for times in ([0], [0, START], [-1])]
        assert [(each.accepted, each.ignored) for each in receipts] == [(0, 1), (1, 1), (0, 1)]
        assert live.recent_log().time.tolist() == [START]
    with Reranker(Probe()) as live:
        assert [live.record(at(*times)).accepted for times in ([0, 60], [0])] == [2, 1]


def test_batches_that_are_stored_together_each_get_their_own_reply():
    with Reranker(Probe()) as live:
        live.delete_user("gone")
        batches = [[event("a", 1)], [{"user_id": "u"}], [], [event("b", 1, "gone"), event("b", 2)]]
        first, bad, empty, last = live.take_events([{"events": batch} for batch in batches])
        assert [(each.accepted, each.ignored) for each in (first, empty, last)] == [(1, 0), (0, 0), (1, 1)]
        assert isinstance(bad, InputError) and len(live.recent_log()) == 2


@pytest.mark.parametrize(
    "last",
    [
        [event("c", 3, "gone", position=1), event("d", 3, position=2)],
        [event("c", 3)],
        [event(["c", "d"], 3, position=[1, 2])],
        [event("c", 3, position="high"), event("d", 3, position=2)],
        [event("c", 3, position=1) | {"timestamp": "2023-11-14T22:20:00Z"}],
    ],
)
def test_batches_mean_the_same_together_as_one_by_one(last):
    bodies = [{"events": batch} for batch in ([event("a", 1, position=1)], last)]
    with Reranker(Probe("position")) as together, Reranker(Probe("position")) as apart:
        for live in (together, apart):
            live.delete_user("gone")
        assert together.take_events(bodies) == [apart.take("events", body) for body in bodies]
        assert stored_frame(together.store).equals(stored_frame(apart.store))
